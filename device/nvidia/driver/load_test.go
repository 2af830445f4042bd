//go:build cuda

package driver

import (
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"gorgonia.org/cu"
)

const childVar = "DRIVER_TEST_CHILD"

// TestLoad gives each of several drivers to a process of its own, since a process loads one only once.
func TestLoad(t *testing.T) {
	if os.Getenv(childVar) != "" {
		_, err := cu.NumDevices()
		fmt.Printf("before: %v; ", Wrap("count", err))
		fmt.Printf("load: %v; ", Load())
		n, _ := cu.NumDevices()
		fmt.Printf("missing: %v; devices: %d; sync: %v\n", errors.Is(Load(), ErrMissing), n, errors.Is(Wrap("sync", cu.Synchronize()), cu.NotSupported))
		return
	}
	const working = `
		#include <unistd.h>
		int cuInit(unsigned f) { write(1, "<init>", 6); return RESULT; }
		int cuDriverGetVersion(int *v) { *v = VERSION; return 0; }
		int cuDeviceGetCount(int *n) { *n = 3; return 0; }
		int cuGetErrorName(int r, const char **s) { *s = "NAME"; return 0; }
		int cuGetErrorString(int r, const char **s) { *s = "meaning"; return 0; }`
	for _, c := range []struct{ name, source, want string }{
		{"sound", "#define RESULT 0\n#define VERSION 12040" + working, "<init>load: <nil>; missing: false; devices: 3; sync: true"},
		{"old", "#define RESULT 0\n#define VERSION 11080" + working, "supports CUDA 11.8, and Lockstep needs 12.0"},
		{"no device", "#define RESULT 100\n#define VERSION 13000" + working, "cuInit: NAME (meaning); check CUDA_VISIBLE_DEVICES"},
		{"stub", "#define RESULT 34\n#define VERSION 13000" + working, "stubs folder"},
		{"not a driver", "", "--gpus all); missing: true"},
	} {
		t.Run(c.name, func(t *testing.T) {
			dir := t.TempDir()
			cc := exec.Command("cc", "-shared", "-fPIC", "-o", filepath.Join(dir, "libcuda.so.1"), "-xc", "-")
			cc.Stdin = strings.NewReader(c.source)
			if out, err := cc.CombinedOutput(); err != nil {
				t.Fatalf("%v: %s", err, out)
			}
			child := exec.Command(os.Args[0], "-test.run=^TestLoad$")
			child.Env = append(os.Environ(), childVar+"=1", "LD_LIBRARY_PATH="+dir)
			out, err := child.CombinedOutput()
			if err != nil || !strings.HasPrefix(string(out), "before: count: CUDA_ERROR_NOT_INITIALIZED; ") ||
				!strings.Contains(string(out), c.want) || strings.Count(string(out), "<init>") > 1 {
				t.Errorf("got %q, %v; want the driver untouched until Load, and then %q", out, err, c.want)
			}
		})
	}
}

func TestTheBinaryNeitherImportsNorExportsTheDriver(t *testing.T) {
	f, err := elf.Open("/proc/self/exe")
	if err != nil {
		t.Fatal(err)
	}
	defer f.Close()
	symbols, err := f.DynamicSymbols()
	if err != nil {
		t.Fatal(err)
	}
	for _, s := range symbols {
		if strings.HasPrefix(s.Name, "cu") {
			t.Errorf("%s is a dynamic symbol", s.Name)
		}
	}
}
