package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

func TestSavingReplacesNoOtherFile(t *testing.T) {
	folder := t.TempDir()
	fixture.Must(t, os.WriteFile(filepath.Join(folder, "1-mine"), []byte("the user's"), 0o600))
	for range 2 {
		fixture.Must(t, saveFile(folder, "1-new", strings.NewReader("the task's")))
	}
	if err := saveFile(folder, "1-mine", strings.NewReader("the task's")); err == nil || !strings.Contains(err.Error(), "1-mine exists") {
		t.Errorf("saving over another file: %v", err)
	}
	for name, want := range map[string]string{"1-mine": "the user's", "1-new": "the task's"} {
		if got, err := os.ReadFile(filepath.Join(folder, name)); string(got) != want {
			t.Errorf("%s holds %q, %v", name, got, err)
		}
	}
	if left, _ := os.ReadDir(folder); len(left) != 2 {
		t.Errorf("the folder holds %v", left)
	}
}

func TestPrintedJSONHoldsNoControls(t *testing.T) {
	var printed strings.Builder
	fixture.Must(t, writeJSONLine(&printed, []string{"é\x1b\u009b\u202e\x7f<"}))
	if want := `["é\u001b\u009b\u202e\u007f<"]` + "\n"; printed.String() != want {
		t.Errorf("got %q, want %q", printed.String(), want)
	}
}
