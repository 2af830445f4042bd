//go:build cluster

package e2e

import (
	"os"
	"slices"
	"testing"
)

func pythonWithTorch(t *testing.T) string {
	python := os.Getenv("LOCKSTEP_TEST_PYTHON")
	if python == "" {
		t.Fatal("LOCKSTEP_TEST_PYTHON is not set; run scripts/test-cluster")
	}
	return python
}

func TestClusterOtherLaunchersStartOurRanks(t *testing.T) {
	t.Parallel()
	mpirun := []string{"mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", "3"}
	torchrun := []string{pythonWithTorch(t), "-m", "torch.distributed.run", "--nproc-per-node=3", "--no-python"}
	for name, c := range map[string]struct{ launcher, flags []string }{
		"mpirun":                  {mpirun, nil},
		"mpirun with an endpoint": {mpirun, []string{"--rdzv-endpoint=127.0.0.1:29555"}},
		"torchrun":                {torchrun, nil},
	} {
		t.Run(name, func(t *testing.T) {
			j, unbroken := twinJobs(t, 20)
			// Open MPI names its folder after the host and a pid, which other namespaces repeat.
			env := []string{"TMPDIR=" + t.TempDir()}
			newHost(t, "localhost").start(env, slices.Concat(c.launcher, []string{binary, "run"}, j.flags(c.flags...))...).expect(0, "ranks=3")
			j.equals(unbroken)
		})
	}
}
