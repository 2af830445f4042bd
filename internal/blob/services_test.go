//go:build services

package blob

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"

	"lockstep/test/fixture"
	"lockstep/test/fixture/services"
)

func TestServicesS3(t *testing.T) { suite(t, services.Bucket) }

// uploads lists the keys, without the prefix, that have unfinished uploads.
func uploads(t *testing.T, b *bucket) (names []string) {
	t.Helper()
	for upload := range b.client.ListIncompleteUploads(t.Context(), b.name, b.prefix, true) {
		fixture.Must(t, upload.Err)
		names = append(names, strings.TrimPrefix(upload.Key, b.prefix+"/"))
	}
	return names
}

// onRead ends with its first read, which it tells of.
type onRead func()

func (f onRead) Read([]byte) (int, error) {
	f()
	return 0, io.EOF
}

func TestServicesCutUploadsAreAborted(t *testing.T) {
	s, err := Open(t.Context(), services.Bucket(t))
	fixture.Must(t, err)
	b := s.(*bucket)
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	var during []string
	cut := onRead(func() {
		during = uploads(t, b)
		leave()
	})
	_, err = s.Put(ctx, "cut", io.MultiReader(bytes.NewReader(make([]byte, partSize+1)), cut, strings.NewReader("more")), -1)
	if after := uploads(t, b); !errors.Is(err, context.Canceled) || len(during) != 1 || after != nil {
		t.Errorf("got %v, with the uploads %q and then %q", err, during, after)
	}

	for _, name := range []string{"tasks/1", "tasks/1/a", "tasks/10/a"} { // as a crash leaves them
		_, err := minio.Core{Client: b.client}.NewMultipartUpload(t.Context(), b.name, b.key(name), minio.PutObjectOptions{})
		fixture.Must(t, err)
	}
	fixture.Must(t, s.Delete(t.Context(), "tasks/1"))
	if left := uploads(t, b); !slices.Equal(left, []string{"tasks/10/a"}) {
		t.Errorf("a delete left the uploads %q", left)
	}
}

func TestServicesExplicitSettings(t *testing.T) {
	good, err := standardSettings(strings.TrimPrefix(services.Bucket(t), "s3://"))
	fixture.Must(t, err)
	good.Bucket, good.Region, good.Addressing = "made"+strings.ToLower(rand.Text()), "", "path"
	if _, err := OpenS3(t.Context(), good); err == nil || !strings.Contains(err.Error(), "does not exist") {
		t.Errorf("a missing bucket gave %v", err)
	}
	good.Create = true
	for range 2 {
		s, err := OpenS3(t.Context(), good)
		fixture.Must(t, err)
		put(t, s, "a", []byte("x"), 1)
	}
	bad := good
	bad.SecretKey = "hunter2"
	if _, err := OpenS3(t.Context(), bad); err == nil || !strings.Contains(err.Error(), "signature") || strings.Contains(err.Error(), "hunter2") {
		t.Errorf("a wrong key gave %v", err)
	}
}
