//go:build real

package chat

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

func TestRealModelMatchesTransformers(t *testing.T) {
	model := requireEnv(t, "LOCKSTEP_TEST_MODEL")
	cases := readList[renderCase](t, runScript(t, "--model", model, "--count", "10000"))
	if len(cases) != 10000 {
		t.Fatalf("got %d conversations", len(cases))
	}
	checkCases(t, load(t, model), cases)
}

func TestRealStylesMatchTransformers(t *testing.T) {
	checkSuites(t, runScript(t, "--count", "1000"))
}

func requireEnv(t *testing.T, name string) string {
	t.Helper()
	value := os.Getenv(name)
	if value == "" {
		t.Fatalf("%s is not set; the real tests need LOCKSTEP_TEST_MODEL (a model folder) and LOCKSTEP_TEST_PYTHON (a Python with transformers)", name)
	}
	return value
}

// runScript returns the file that the script wrote.
func runScript(t *testing.T, args ...string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "cases.json")
	args = append([]string{"-B", "../../scripts/reference/chat_cases.py", path}, args...)
	if out, err := exec.CommandContext(t.Context(), requireEnv(t, "LOCKSTEP_TEST_PYTHON"), args...).CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", args, err, out)
	}
	return path
}
