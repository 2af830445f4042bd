//go:build cuda

package e2e

// These tests set up hosts that only the stand-in can play.

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

func standin(t *testing.T) string {
	dir := os.Getenv("LOCKSTEP_STANDIN")
	if dir == "" {
		t.Fatal("LOCKSTEP_STANDIN is not set; source scripts/standin-env")
	}
	return dir
}

// runOn runs a small job with the default flags, on a host that env describes.
func runOn(t *testing.T, env []string, flags ...string) *process {
	standin(t)
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 2)...)
	return start(t, env, append([]string{"run", "--model", j.model, "-i", j.in, "-o", j.out, "--log-level=debug"}, flags...)...)
}

func TestStandinDefaultsUseTheVisibleGPUs(t *testing.T) {
	runOn(t, []string{"CUDA_VISIBLE_DEVICES=3,1"}).expect(0, "cuda:0", "cuda:1", "2 of 2 requests")
	runOn(t, []string{"CUDA_VISIBLE_DEVICES=0,1,2"}, "--nproc-per-node=1").expect(0, "2 of the 3 GPUs")
	runOn(t, []string{"CUDA_VISIBLE_DEVICES="}).expect(0, "cpu/")
}

func TestStandinAModelThatDoesNotFitIsRefused(t *testing.T) {
	runOn(t, []string{"LOCKSTEP_STANDIN_MEMORY_MIB=1024"}, "--device=cuda", "--nproc-per-node=1").expect(1, "does not fit", "ranks would hold them")
}

func TestStandinWithoutADriver(t *testing.T) {
	bare := []string{"LD_LIBRARY_PATH="}
	runOn(t, bare, "--device=cpu").expect(0, "cpu/")
	runOn(t, bare, "--device=cuda").expect(2, "libcuda.so.1")
}

func TestStandinAMissingLibraryIsNamed(t *testing.T) {
	for _, missing := range []string{"libcuda.", "libcublas", "libnccl"} {
		dir := t.TempDir()
		libraries, err := filepath.Glob(filepath.Join(standin(t), "lib*.so*"))
		fixture.Must(t, err)
		for _, library := range libraries {
			if name := filepath.Base(library); !strings.HasPrefix(name, missing) {
				data, err := os.ReadFile(library)
				fixture.Must(t, err)
				fixture.Must(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
			}
		}
		path := strings.Replace(os.Getenv("LD_LIBRARY_PATH"), standin(t), dir, 1)
		env := []string{"LD_LIBRARY_PATH=" + path, "CUDA_VISIBLE_DEVICES=0,1", "CUDA_HOME=" + dir, "PATH=", "VIRTUAL_ENV=", "CONDA_PREFIX=", "HOME=" + dir}
		p := runOn(t, env, "--tensor-parallel-size=2").expect(1, missing)
		if missing != "libcuda." && !strings.Contains(p.log(), dir) {
			t.Errorf("the places tried are not listed\n%s", p.log())
		}
	}
}
