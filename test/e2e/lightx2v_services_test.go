//go:build services

package e2e

import (
	"crypto/rand"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"lockstep/test/fixture"
)

func TestServicesLightX2VKeepsItsLayoutInS3(t *testing.T) {
	endpoint, access, key := os.Getenv("AWS_ENDPOINT_URL"), os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY")
	if os.Getenv("LOCKSTEP_TEST_BUCKET") == "" {
		t.Fatal("run this test with scripts/test-services")
	}
	client, err := minio.New(strings.TrimPrefix(endpoint, "http://"), &minio.Options{Creds: credentials.NewStaticV4(access, key, "")})
	fixture.Must(t, err)
	bucket := "made-" + strings.ToLower(rand.Text()) // by the worker
	settings := func(key string) string {
		text, err := json.MarshalIndent(map[string]any{
			"bucket_name": bucket, "aws_access_key_id": access, "aws_secret_access_key": key, "endpoint_url": endpoint,
			"base_path": "video/data", "addressing_style": "path", "connect_timeout": 60, "cdn_url": nil,
		}, "", " ")
		fixture.Must(t, err)
		return string(text)
	}
	file := filepath.Join(t.TempDir(), "s3.json")
	fixture.Must(t, os.WriteFile(file, []byte("\ufeff"+strings.ReplaceAll(settings(key), "\n", "\r\n")), 0o600))
	env := []string{"WORKER_SECRET_KEY=" + deployKey, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY="}

	for id, data := range map[string]string{"inline": settings(key), "file": "@" + file} {
		d := newDeploy(t)
		p := d.start(env, d.args(stageHandler, "--nproc-per-node=2", "--data_url", data)...)
		d.await("a fetch", func() bool { return len(d.polls) > 0 })
		files, want := withFiles(id, func(name, text string) {
			_, err := client.PutObject(t.Context(), bucket, "video/data/"+name, strings.NewReader(text), int64(len(text)), minio.PutObjectOptions{})
			fixture.Must(t, err)
		})
		d.expect(d.submit(id, files), "SUCCEED")
		for name, want := range map[string]string{"-result": `{"loss": NaN, "parts": ["` + id + `-result-parts-0.pt"]}`, "-result-parts-0.pt": want} {
			object, err := client.GetObject(t.Context(), bucket, "video/data/"+id+name, minio.GetObjectOptions{})
			fixture.Must(t, err)
			if got, err := io.ReadAll(object); err != nil || string(got) != want {
				t.Errorf("%s holds %q (%v), want %q", id+name, got, err, want)
			}
		}
		d.expect(d.submit("lack", func(task *deployTask) { task.inputs["text"] = "absent" }), `FAILED input "text" could not be fetched`)
		d.expectHidden(key)
		fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
		p.expect(75)
	}

	d := newDeploy(t)
	d.start(append(env, "LIGHTX2V_DATA_URL="+settings("another")), d.args(stageHandler, "--data_url=")...).expect(2, "--data_url", "signature")
}
