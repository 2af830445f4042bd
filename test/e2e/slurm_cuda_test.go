//go:build cluster && cuda

package e2e

import (
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// Slurm hands out the stand-in's four GPUs through CUDA_VISIBLE_DEVICES.
func TestClusterCUDAUnderSlurm(t *testing.T) {
	s := newSlurm(t)
	lines := sampledLines(fixture.Of(t, tiny), 8)
	onCPU := newJob(t, fixture.Dir(tiny), lines...)
	onCPU.start(1, "--device=cpu", "--dtype=float32").expect(0)

	for name, c := range map[string]struct {
		options, flags string
		phrases        []string
	}{
		"gres":                   {"--nodes=1 --ntasks=2 --gres=gpu:2", "--tensor-parallel-size=2", []string{"ranks=2"}},
		"gpus-per-task":          {"--nodes=1 --ntasks=2 --gpus-per-task=1", "--tensor-parallel-size=2", []string{"ranks=2"}},
		"a replica on each node": {"--nodes=2 --ntasks-per-node=2 --gpus-per-task=1", "--tensor-parallel-size=2", []string{"replicas=2"}},
		"a replica on each GPU":  {"--nodes=1 --ntasks=3 --gres=gpu:3", "", []string{"replicas=3"}},
		"an idle GPU":            {"--nodes=1 --ntasks=2 --gres=gpu:3", "", []string{"idle"}},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t, onCPU.model, lines...)
			flags := j.flags(strings.Fields(c.flags + " --dtype=float32 --kv-cache-memory-bytes=8MB --max-num-batched-tokens=256")...)
			log := s.in(t).srun(c.options, append([]string{"run"}, flags...)...).expect(0, c.phrases...).log()
			if strings.Contains(log, "cpu/") || strings.Contains(log, "idle") != (name == "an idle GPU") {
				t.Errorf("the GPUs were not used as given\n%s", log)
			}
			got := j.answers()
			for id, want := range onCPU.answers() {
				if got[id].Text != want.Text {
					t.Errorf("%s: got %v, want %v", id, got[id].TokenIDs, want.TokenIDs)
				}
			}
		})
	}

	t.Run("more tasks than GPUs", func(t *testing.T) {
		j := newJob(t, onCPU.model, lines...)
		s.in(t).srun("--nodes=1 --ntasks=3 --gres=gpu:2", append([]string{"run"}, j.flags()...)...).expect(2, "GPU")
	})
}

// in is the cluster as a subtest uses it, which must leave it running.
func (s *slurm) in(t *testing.T) *slurm {
	return &slurm{&host{t: t, pid: s.pid, env: s.env, kill: func() {}}, s.dir}
}
