package lightx2v

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	"github.com/minio/minio-go/v7"

	"lockstep/internal/blob"
	"lockstep/internal/excerpt"
	"lockstep/internal/retry"
	"lockstep/source/feed"
)

// Data is where the server keeps its files.
type Data struct {
	folder string
	bucket *blob.S3
}

// ParseData reads a data_url: a folder, or the JSON that describes a bucket. No error quotes it, since it may hold keys.
func ParseData(text string) (Data, error) {
	if !strings.HasPrefix(strings.TrimSpace(text), "{") {
		if !strings.HasPrefix(text, "/") {
			return Data{}, errors.New("want the absolute path of the server's data folder, its S3 settings as JSON, or @FILE that holds them")
		}
		return Data{folder: text}, nil
	}
	// The server shares the text, so it has other keys too.
	var settings map[string]any
	if err := json.Unmarshal([]byte(text), &settings); err != nil {
		if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
			return Data{}, fmt.Errorf("the S3 settings are not valid JSON, at byte %d", syntax.ByteOffset)
		}
		return Data{}, errors.New("the S3 settings are not valid JSON")
	}
	s := &blob.S3{Create: true}
	for _, field := range []struct {
		name     string
		value    *string
		required bool
	}{
		{"bucket_name", &s.Bucket, true}, {"aws_access_key_id", &s.AccessKey, true}, {"aws_secret_access_key", &s.SecretKey, true},
		{"endpoint_url", &s.Endpoint, true}, {"base_path", &s.Prefix, true}, {"addressing_style", &s.Addressing, false},
	} {
		var ok bool
		if *field.value, ok = settings[field.name].(string); !ok && (field.required || settings[field.name] != nil) {
			return Data{}, fmt.Errorf("the S3 settings need %q, as a string", field.name)
		}
	}
	if strings.HasPrefix(s.Prefix, "/") {
		return Data{}, errors.New(`"base_path" starts with a slash, which would be part of every key; remove it, for the server too`)
	}
	return Data{bucket: s}, nil
}

// store is the data, with patience for a bucket that is away.
type store struct {
	blobs blob.Store
	retry retry.Policy
}

func (d Data) open(ctx context.Context, policy retry.Policy) (*store, error) {
	s := &store{retry: policy}
	err := s.patiently(ctx, "open the data", func() (err error) {
		if d.bucket != nil {
			s.blobs, err = blob.OpenS3(ctx, *d.bucket)
		} else if _, err = os.Stat(d.folder); errors.Is(err, fs.ErrNotExist) {
			// In a new folder, outputs would be reported as stored where the server never looks.
			err = fmt.Errorf("%s does not exist; it must be the server's own folder, so check the path and that it is mounted", d.folder)
		} else {
			s.blobs, err = blob.OpenFolder(d.folder, 0o777) // the server may be another user
		}
		return err
	})
	if err != nil && ctx.Err() == nil {
		err = feed.Fatal(!passing(err), fmt.Errorf("--data_url: %w", err))
	}
	return s, err
}

func (s *store) patiently(ctx context.Context, what string, try func() error) error {
	return s.retry.Do(ctx, what, func() error {
		err := try()
		if !passing(err) {
			return retry.Final(err)
		}
		return err
	})
}

// passing says whether an error is a bucket's outage.
func passing(err error) bool {
	if response, ok := errors.AsType[minio.ErrorResponse](err); ok {
		return response.StatusCode >= http.StatusInternalServerError
	}
	return errors.As(err, new(*net.OpError)) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF)
}

func (s *store) download(ctx context.Context, key, path string) error {
	return s.patiently(ctx, "read "+excerpt.Quote(key), func() error {
		from, _, err := s.blobs.Get(ctx, key)
		if err != nil {
			return err
		}
		defer from.Close()
		defer context.AfterFunc(ctx, func() { from.Close() })()
		to, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if err != nil {
			return err
		}
		_, err = io.Copy(to, from)
		return errors.Join(err, to.Close())
	})
}

func (s *store) upload(ctx context.Context, key, path string, fence func(context.Context) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return s.put(ctx, key, file, info.Size(), fence)
}

// put makes each try only if fence allows it.
func (s *store) put(ctx context.Context, key string, r io.ReaderAt, size int64, fence func(context.Context) error) error {
	return s.patiently(ctx, "store "+excerpt.Quote(key), func() error {
		if err := fence(ctx); err != nil {
			return retry.Final(err)
		}
		_, err := s.blobs.Put(ctx, key, io.NewSectionReader(r, 0, size), size)
		return err
	})
}
