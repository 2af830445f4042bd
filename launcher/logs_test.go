package launcher

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"
)

func logJob(dir string) Config {
	cfg := shell(1, "echo a prompt; echo another >&2")
	cfg.Logs = &Logs{Dir: dir, Tee: map[int]Streams{0: Stdout | Stderr}, Filters: map[Streams][]string{Stdout: {"prompt"}}}
	return cfg
}

func TestLogsArePrivate(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "logs")
	must(t, Run(t.Context(), logJob(dir)))
	must(t, WriteErrorFile(filepath.Join(dir, "error.json"), fs.ErrInvalid))
	files := 0
	must(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		must(t, err)
		if info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		if !info.IsDir() {
			files++
		}
		return nil
	}))
	if files != 4 {
		t.Errorf("there are %d files", files)
	}
}

func TestAUsersLogFolderKeepsWhatItHeld(t *testing.T) {
	dir := t.TempDir()
	empty, log := filepath.Join(dir, "attempt_0"), filepath.Join(dir, "stdout.log")
	must(t, os.Mkdir(empty, 0o700))
	must(t, os.WriteFile(log, []byte("mine"), 0o600))
	must(t, Run(t.Context(), logJob(dir)))
	text, _ := os.ReadFile(log)
	if _, err := os.Stat(empty); err != nil || string(text) != "mine" {
		t.Errorf("the file holds %q, and for the folder: %v", text, err)
	}
}
