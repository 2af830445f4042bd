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

// fakeNCCL makes a library that has only a version and some empty functions, and returns its path.
func fakeNCCL(t *testing.T, version Version, functions ...string) string {
	source := fmt.Sprintf("int ncclGetVersion(int *v) { *v = %d; return 0; }", version)
	for _, f := range functions {
		source += "void " + f + "(void) {}"
	}
	path := filepath.Join(t.TempDir(), "libnccl.so.2")
	cc := exec.Command("cc", "-shared", "-fPIC", "-o", path, "-xc", "-")
	cc.Stdin = strings.NewReader(source)
	if out, err := cc.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

func TestAnUnfitLibraryIsRefused(t *testing.T) {
	for version, want := range map[Version]string{
		2708:  "is NCCL 2.7.8, and Lockstep needs 2.21.5 or later",
		22005: "is NCCL 2.20.5, and Lockstep needs 2.21.5 or later",
		22105: "has no ncclGetUniqueId",
	} {
		path := fakeNCCL(t, version)
		t.Setenv("LD_LIBRARY_PATH", filepath.Dir(path))
		var verdict error
		_, _ = libs.NCCL(13000, func(file *libs.Library) error { // stops at the first copy, whatever else the host has
			_, verdict = bind(file, Oldest)
			return nil
		})
		if got := fmt.Sprint(verdict); got != path+" "+want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestALibraryThatIsSafeWithGraphsIsPreferred(t *testing.T) {
	functions := strings.Fields(`ncclGetUniqueId ncclCommInitRankConfig ncclCommGetAsyncError ncclCommAbort
		ncclGetErrorString ncclGetLastError ncclAllReduce ncclBroadcast ncclAllGather ncclGroupStart ncclGroupEnd ncclSend ncclRecv`)
	older, newer := fakeNCCL(t, 22602, functions...), fakeNCCL(t, 22705, functions...)
	t.Setenv("LD_LIBRARY_PATH", filepath.Dir(older)+":"+filepath.Dir(newer))
	if l, err := find(13000); err != nil || l.Path != newer {
		t.Errorf("got %+v, %v; want %s", l, err, newer)
	}
}
