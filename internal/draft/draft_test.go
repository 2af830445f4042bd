package draft

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func TestATargetIsWholeAndNoDraftIsLeft(t *testing.T) {
	target := filepath.Join(t.TempDir(), "file")
	for _, step := range []struct {
		write   func(io.Writer) error
		publish func(File) error
		err     error
		want    string
	}{
		{Bytes([]byte("a")), File.Create, nil, "a"},
		{Bytes([]byte("b")), File.Create, fs.ErrExist, "a"},
		{Bytes([]byte("c")), File.Replace, nil, "c"},
		{func(io.Writer) error { return io.ErrShortWrite }, File.Replace, io.ErrShortWrite, "c"},
	} {
		d, err := Write(target, 0o600, step.write)
		if err == nil {
			err = step.publish(d)
		}
		got, _ := os.ReadFile(target)
		files, _ := os.ReadDir(filepath.Dir(target))
		if !errors.Is(err, step.err) || string(got) != step.want || len(files) != 1 {
			t.Errorf("got %q among %v with the error %v, want %q with %v", got, files, err, step.want, step.err)
		}
	}
}
