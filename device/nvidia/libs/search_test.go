//go:build cuda

package libs

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// emptyHost clears the variables that lead to libraries, and returns a folder for the test's own.
func emptyHost(t *testing.T) string {
	for _, name := range []string{"LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV"} {
		t.Setenv(name, "")
	}
	return t.TempDir()
}

// compile makes a shared library of source at path.
func compile(t *testing.T, path, source string, flags ...string) string {
	t.Helper()
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("cc", append([]string{"-shared", "-fPIC", "-o", path, "-xc", "-", "-xnone"}, flags...)...)
	cmd.Stdin = strings.NewReader(source)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

const marked = "void ours(void) {}"

// ours passes over any NCCL that the host really has.
func ours(l *Library) error {
	_, err := l.Symbol("ours")
	return err
}

func TestEachPlaceIsSearched(t *testing.T) {
	const pip = "lib/python3.12/site-packages/nvidia/"
	for _, c := range []struct{ variable, value, dir string }{
		{"LD_LIBRARY_PATH", "x", "x"},
		{"CUDA_HOME", ".", "lib64"},
		{"CUDA_PATH", ".", "lib"},
		{"CONDA_PREFIX", ".", "lib"},
		{"CONDA_PREFIX", ".", pip + "nccl/lib"},
		{"VIRTUAL_ENV", ".", pip + "nccl/lib"},
		{"VIRTUAL_ENV", ".", pip + "cu13/lib"},
		{"PATH", "bin", pip + "nccl/lib"},
		{"PATH", "bin", "local/lib/python3.11/dist-packages/nvidia/nccl/lib"},
		{"PATH", "shims", "versions/3.12.1/" + pip + "nccl/lib"},
	} {
		t.Run(c.variable, func(t *testing.T) {
			root := emptyHost(t)
			want := compile(t, filepath.Join(root, c.dir, "libnccl.so.2"), marked)
			value := filepath.Join(root, c.value)
			if c.variable == "PATH" { // a python3 that cannot run
				if err := errors.Join(os.Mkdir(value, 0o700), os.WriteFile(filepath.Join(value, "python3"), nil, 0o700)); err != nil {
					t.Fatal(err)
				}
			}
			t.Setenv(c.variable, value)
			l, err := NCCL(12090, ours)
			if err != nil || l.Path != want {
				t.Fatalf("got %+v, %v; want %s", l, err, want)
			}
		})
	}
}

func TestTheErrorSaysWhyEachCopyWasPassedOver(t *testing.T) {
	root := emptyHost(t)
	refused := compile(t, filepath.Join(root, "refused/libnccl.so.2"), "")
	broken := compile(t, filepath.Join(root, "broken/libnccl.so.2"), "void absent(void); void ours(void) { absent(); }")
	site := filepath.Join(root, "lib/python3.12/site-packages")
	tooNew := compile(t, filepath.Join(site, "nvidia/nccl/lib/libnccl.so.2"), marked+`const char version[] = "NCCL version 2.28.9+cuda13.0";`)
	t.Setenv("LD_LIBRARY_PATH", fmt.Sprintf("%s:%s:%s/none", filepath.Dir(refused), filepath.Dir(broken), root))
	t.Setenv("VIRTUAL_ENV", root)

	_, err := NCCL(12090, ours)
	for _, want := range []string{
		refused + " has no ours", "undefined symbol: absent", root + "/none", systemLoader, "/usr/local/cuda/lib64",
		"is for CUDA 13, and the driver supports only 12", "nvidia-nccl-cu12",
	} {
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("no %q in: %v", want, err)
		}
	}
	if l, err := NCCL(13000, ours); err != nil || l.Path != tooNew {
		t.Errorf("with a newer driver got %+v, %v; want %s", l, err, tooNew)
	}
}

func TestCUBLASSuitsTheDriverAndBringsItsCompanion(t *testing.T) {
	dir := emptyHost(t)
	for _, major := range []string{"12", "13"} {
		// Only the soname of a library already open can satisfy this dependency.
		lt := compile(t, filepath.Join(dir, "libcublasLt.so."+major), marked, "-Wl,-soname,libonly-beside.so."+major)
		compile(t, filepath.Join(dir, "libcublas.so."+major), "void ours(void); void gemm(void) { ours(); }", lt)
	}
	t.Setenv("LD_LIBRARY_PATH", dir)
	for version, want := range map[int]string{12040: "libcublas.so.12", 13000: "libcublas.so.13", 14000: "libcublas.so.13"} {
		l, err := CUBLAS(version, func(*Library) error { return nil })
		if err != nil || l.Path != filepath.Join(dir, want) {
			t.Fatalf("driver %d: got %+v, %v; want %s", version, l, err, want)
		}
		if _, err := l.Symbol("gemm"); err != nil {
			t.Error(err)
		}
	}
}
