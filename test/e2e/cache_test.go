package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"lockstep/test/fixture"
)

// dependOnSources keeps go test from replaying a pass after the product has changed. These tests build the
// command and do not import it, so go test knows its sources only if a running test lists their folders.
var dependOnSources = sync.OnceValue(func() error {
	os.Getenv("LOCKSTEP_TEST_BINARY") // go test notes this read too
	return filepath.WalkDir(fixture.Root(), func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || entry.Name() == ".cache") {
			return fs.SkipDir
		}
		return err
	})
})

func TestAPassDependsOnTheSources(t *testing.T) {
	if os.Getenv("E2E_INNER") != "" {
		start(t, nil, "version").expect(0)
		return
	}
	// go test has a test binary write this log, and takes its cache's key from the files in it.
	log := filepath.Join(t.TempDir(), "log")
	startProgram(t, []string{"E2E_INNER=1", "LOCKSTEP_TEST_BINARY=" + binary}, os.Args[0], "-test.run=^"+t.Name()+"$", "-test.testlogfile="+log).expect(0)
	used, err := os.ReadFile(log)
	fixture.Must(t, err)
	for _, dir := range []string{"cmd/lockstep", "runner/generate", "python/lockstep_handler"} {
		if !strings.Contains(string(used), "open "+filepath.Join(fixture.Root(), dir)+"\n") {
			t.Errorf("a change in %s would leave a cached pass standing", dir)
		}
	}
}
