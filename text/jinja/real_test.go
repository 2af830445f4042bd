//go:build real

package jinja

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

func TestRealRandomTemplatesMatchJinja2(t *testing.T) {
	python := os.Getenv("LOCKSTEP_TEST_PYTHON")
	if python == "" {
		t.Fatal("LOCKSTEP_TEST_PYTHON is not set; it must name a Python with transformers")
	}
	path := filepath.Join(t.TempDir(), "cases.json")
	script := exec.CommandContext(t.Context(), python, "-B", "../../scripts/reference/jinja_cases.py", path, "--seed", "1", "--count", "12000")
	if out, err := script.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	checkRecording(t, path)
}
