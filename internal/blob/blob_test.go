package blob

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"lockstep/test/fixture"
)

func put(t *testing.T, s Store, name string, data []byte, size int64) {
	t.Helper()
	if n, err := s.Put(t.Context(), name, bytes.NewReader(data), size); err != nil || n != int64(len(data)) {
		t.Errorf("Put(%q) wrote %d of %d bytes: %v", name, n, len(data), err)
	}
}

// get returns nil if there is no such name.
func get(t *testing.T, s Store, name string) []byte {
	t.Helper()
	r, size, err := s.Get(t.Context(), name)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	fixture.Must(t, err)
	defer r.Close()
	data, err := io.ReadAll(r)
	if err != nil || size != int64(len(data)) {
		t.Fatalf("Get(%q) gave %d of %d bytes: %v", name, len(data), size, err)
	}
	return data
}

// suite is what every store must pass.
func suite(t *testing.T, location func(testing.TB) string) {
	run := func(name string, test func(*testing.T, Store)) {
		t.Run(name, func(t *testing.T) {
			s, err := Open(t.Context(), location(t))
			fixture.Must(t, err)
			test(t, s)
		})
	}
	large := make([]byte, partSize+12345)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)

	run("round trip", func(t *testing.T, s Store) {
		for _, name := range []string{"a", "x/y/z.png", "odd name+%2F?#&é🙂"} {
			for _, n := range []int{1000, 0, 1} {
				for _, size := range []int64{int64(n), -1} {
					if put(t, s, name, large[:n], size); !bytes.Equal(get(t, s, name), large[:n]) || get(t, s, name) == nil {
						t.Errorf("%q with %d bytes came back different", name, n)
					}
				}
			}
		}
		for _, name := range []string{"b", "x", "a/b"} {
			if get(t, s, name) != nil {
				t.Errorf("%q exists", name)
			}
		}
	})
	run("large, and a range", func(t *testing.T, s Store) {
		for _, data := range [][]byte{large[:partSize], large} {
			if put(t, s, "big", data, -1); !bytes.Equal(get(t, s, "big"), data) {
				t.Errorf("%d bytes came back different", len(data))
			}
		}
		r, _, err := s.Get(t.Context(), "big")
		fixture.Must(t, err)
		defer r.Close()
		_, err = r.Seek(-100, io.SeekEnd)
		fixture.Must(t, err)
		if tail, err := io.ReadAll(r); err != nil || !bytes.Equal(tail, large[len(large)-100:]) {
			t.Errorf("the last %d bytes differ: %v", len(tail), err)
		}
	})
	run("a failed put changes nothing", func(t *testing.T, s Store) {
		put(t, s, "a", []byte("old"), 3)
		cancelled, cancel := context.WithCancel(t.Context())
		cancel()
		if _, err := s.Put(cancelled, "a", strings.NewReader("new"), 3); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled put gave %v", err)
		}
		for _, data := range [][]byte{large[:10], large} {
			cut := io.MultiReader(bytes.NewReader(data), iotest.ErrReader(io.ErrUnexpectedEOF))
			if _, err := s.Put(t.Context(), "a", cut, -1); !errors.Is(err, io.ErrUnexpectedEOF) {
				t.Errorf("an upload cut at %d bytes gave %v", len(data), err)
			}
			for _, size := range []int{len(data) - 1, len(data) + 1} {
				if _, err := s.Put(t.Context(), "a", bytes.NewReader(data), int64(size)); err == nil {
					t.Errorf("%d bytes passed for %d", len(data), size)
				}
			}
		}
		if got := get(t, s, "a"); string(got) != "old" {
			t.Errorf("a now has %d bytes", len(got))
		}
	})
	run("racing puts", func(t *testing.T, s Store) {
		var group sync.WaitGroup
		for i := range 6 {
			group.Go(func() { put(t, s, "new/folder/a", bytes.Repeat([]byte{byte(i)}, 100_000), -1) })
		}
		group.Wait()
		if got := get(t, s, "new/folder/a"); len(got) == 0 || bytes.Count(got, got[:1]) != 100_000 {
			t.Error("the data is not that of one put")
		}
	})
	run("delete", func(t *testing.T, s Store) {
		kept := map[string]bool{"tasks/1/0/a": false, "tasks/1/b": false, "tasks/10/a": true, "files/a": false, "files/ab": true}
		for name := range kept {
			put(t, s, name, []byte("x"), 1)
		}
		for _, name := range []string{"tasks/1", "tasks/1", "files/a", "never/there"} {
			fixture.Must(t, s.Delete(t.Context(), name))
		}
		for name, want := range kept {
			if got := get(t, s, name) != nil; got != want {
				t.Errorf("%s exists: %v", name, got)
			}
		}
	})
	run("names stay inside", func(t *testing.T, s Store) {
		for _, name := range []string{"", ".", "..", "../a", "a/../../b", "/a", "a//b", "a/", ".drafts/a", "a\x00b", "\xff"} {
			_, putErr := s.Put(t.Context(), name, strings.NewReader(""), 0)
			_, _, getErr := s.Get(t.Context(), name)
			for _, err := range []error{putErr, getErr, s.Delete(t.Context(), name)} {
				if !errors.Is(err, ErrName) {
					t.Errorf("%q gave %v", name, err)
				}
			}
		}
	})
}

func TestFolder(t *testing.T) { suite(t, testing.TB.TempDir) }

func TestFolderIsPrivateAndTidy(t *testing.T) {
	dir, outside := filepath.Join(t.TempDir(), "data"), t.TempDir()
	s, err := Open(t.Context(), dir)
	fixture.Must(t, err)
	put(t, s, "a/b", nil, 0)
	for _, name := range []string{"", "a", "a/b"} {
		if info, err := os.Stat(filepath.Join(dir, name)); err != nil || info.Mode()&0o077 != 0 {
			t.Errorf("%q: %v, %v", name, info, err)
		}
	}

	fixture.Must(t, errors.Join(os.Symlink(outside, filepath.Join(dir, "link")), os.WriteFile(filepath.Join(outside, "kept"), nil, 0o600)))
	_, putErr := s.Put(t.Context(), "link/new", strings.NewReader(""), 0)
	_, _, getErr := s.Get(t.Context(), "link/kept")
	deleteErr := s.Delete(t.Context(), "link/kept")
	if left, _ := os.ReadDir(outside); putErr == nil || getErr == nil || deleteErr == nil || len(left) != 1 {
		t.Errorf("a link led outside: %v, %v, %v, %v", putErr, getErr, deleteErr, left)
	}

	old, young, past := strings.Repeat("A", 26), strings.Repeat("B", 26), time.Now().Add(-2*draftLife)
	for name, written := range map[string]time.Time{old: past, young: time.Now(), "my novel.txt": past} {
		path := filepath.Join(dir, drafts, name)
		fixture.Must(t, errors.Join(os.WriteFile(path, nil, 0o600), os.Chtimes(path, written, written)))
	}
	s.Tidy()
	if left, _ := os.ReadDir(filepath.Join(dir, drafts)); len(left) != 2 || left[0].Name() != young {
		t.Errorf("the drafts are %v", left)
	}

	fixture.Must(t, os.RemoveAll(filepath.Join(dir, drafts)))
	put(t, s, "c", nil, 0)
	fixture.Must(t, os.Rename(dir, dir+".old"))
	if _, err := s.Put(t.Context(), "d", strings.NewReader(""), 0); err == nil || !strings.Contains(err.Error(), "removed or replaced") {
		t.Errorf("a put in a folder that has been moved gave %v", err)
	}
}

// TestStandardSettings reads settings, and connects to nothing.
func TestStandardSettings(t *testing.T) {
	home := forgetAWS(t)
	check := func(want S3, words string) {
		t.Helper()
		want.Bucket, want.Prefix = "b", "p/q"
		got, err := standardSettings("b/p/q")
		if words == "" && (err != nil || got != want) || words != "" && (err == nil || !strings.Contains(err.Error(), words)) {
			t.Errorf("got %+v, %v", got, err)
		}
	}
	check(S3{}, "needs both AWS_ACCESS_KEY_ID")

	fixture.Must(t, errors.Join(os.Mkdir(filepath.Join(home, ".aws"), 0o700),
		os.WriteFile(filepath.Join(home, ".aws/credentials"), []byte("\ufeff[default]\r\naws_access_key_id = id\r\naws_secret_access_key = se#cret\r\n"), 0o600),
		os.WriteFile(filepath.Join(home, ".aws/config"), []byte(`[default]
region = r1
[profile lab]
aws_access_key_id = lab
aws_secret_access_key = key
services = local
s3 =
  addressing_style = path
[services local]
s3 =
  endpoint_url = http://lab.invalid
[profile program]
credential_process = never run
`), 0o600)))
	check(S3{Region: "r1", AccessKey: "id", SecretKey: "se#cret"}, "")
	t.Setenv("AWS_PROFILE", "program")
	check(S3{}, "credential_process in an AWS profile is not supported")
	t.Setenv("AWS_PROFILE", "misspelt")
	check(S3{}, `AWS_PROFILE names "misspelt"`)
	t.Setenv("AWS_PROFILE", "lab")
	check(S3{Endpoint: "http://lab.invalid", Addressing: "path", AccessKey: "lab", SecretKey: "key"}, "")
	t.Setenv("AWS_ACCESS_KEY_ID", "env")
	check(S3{}, "needs both")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "s")
	t.Setenv("AWS_ENDPOINT_URL", "http://env.invalid")
	check(S3{Endpoint: "http://env.invalid", Addressing: "path", AccessKey: "env", SecretKey: "s"}, "")

	for _, location := range []string{"gs://me:hunter2@b", "s3://me:hunter2@b/p", "s3://"} {
		if _, err := Open(t.Context(), location); err == nil || !strings.Contains(err.Error(), "s3://BUCKET/PREFIX") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s gave %v", location, err)
		}
	}
}
