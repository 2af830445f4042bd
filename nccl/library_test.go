//go:build cuda

package nccl

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/device/nvidia/libs"
)

func TestAnUnfitLibraryIsRefused(t *testing.T) {
	for version, want := range map[int]string{
		2708:  "is NCCL 2.7.8, and Lockstep needs 2.28.0 or later",
		22707: "is NCCL 2.27.7, and Lockstep needs 2.28.0 or later",
		22809: "has no ncclGetUniqueId",
	} {
		path := filepath.Join(t.TempDir(), "libnccl.so.2")
		cc := exec.Command("cc", "-shared", "-fPIC", "-o", path, "-xc", "-")
		cc.Stdin = strings.NewReader(fmt.Sprintf("int ncclGetVersion(int *v) { *v = %d; return 0; }", version))
		if out, err := cc.CombinedOutput(); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
		t.Setenv("LD_LIBRARY_PATH", filepath.Dir(path))
		var verdict error
		_, _ = libs.NCCL(13000, func(file *libs.Library) error { // stops at the first copy, whatever else the host has
			_, verdict = bind(file)
			return nil
		})
		if got := fmt.Sprint(verdict); got != path+" "+want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
