//go:build cuda

package e2e

// These tests have the stand-in imitate hosts that are set up unlike the one on which Lockstep has run.

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

// onImitatedHost starts the job on two CUDA ranks, each with the variables that a shell makes of settings.
func (j *job) onImitatedHost(settings string, flags ...string) *process {
	if os.Getenv("LOCKSTEP_STANDIN") == "" {
		j.t.Skip("only the stand-in can imitate a host")
	}
	return start(j.t, nil, slices.Concat(
		[]string{"launch", "--nproc-per-node=2", "--no-python", "sh", "-c", settings + ` exec "$@"`, "sh", binary, "run"},
		j.flags("--device=cuda", "--kv-cache-memory-bytes=8MB", "--max-num-batched-tokens=256", "--tensor-parallel-size=2"), flags)...)
}

func TestStandinHiddenGPUsAreExplained(t *testing.T) {
	const confined = "LOCKSTEP_STANDIN_CONFINED=1 CUDA_VISIBLE_DEVICES=$LOCAL_RANK"
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 2)...)
	j.onImitatedHost(confined).expect(1, "invalid device ordinal", "--gpu-bind=none")
	j.onImitatedHost(confined, "--tensor-parallel-size=1").expect(0, "replicas=2")
}

func TestStandinOtherHostsAndSwitchesMatchTransformers(t *testing.T) {
	ref := fixture.Of(t, "llama-bf16")
	for name, c := range map[string]struct{ settings, flags, warning string }{
		"the NCCL of PyTorch 2.9, and a dead GPU": {settings: "LOCKSTEP_STANDIN_NCCL_VERSION=22705 LOCKSTEP_STANDIN_LOST=1 CUDA_VISIBLE_DEVICES=0,2"},
		"an older NCCL, and unlike cuBLAS": {
			settings: "LOCKSTEP_STANDIN_NCCL_VERSION=22105 LOCKSTEP_STANDIN_CUBLAS_VERSION=12090$RANK NCCL_GRAPH_REGISTER=1", // under which a capture fails
			warning:  "NCCL 2.21.5 is not safe with CUDA graphs",
		},
		"a GPU that records no graphs": {settings: "LOCKSTEP_STANDIN_NO_GRAPHS=0", warning: "a CUDA graph could not be recorded"},
		"the switches":                 {settings: "NCCL_GRAPH_REGISTER=1", flags: "--enforce-eager --gpu-kernels=plain"},
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t, fixture.Dir("llama-bf16"), referenceLines(ref)...)
			if log := j.onImitatedHost(c.settings, strings.Fields(c.flags)...).expect(0, c.warning).log(); c.warning == "" && strings.Contains(log, "not safe") {
				t.Error(log)
			}
			_, err := ref.MatchBF16(j.answers())
			fixture.Must(t, err)
		})
	}
}

func TestStandinExpertsNeedRanksThatRoundAlike(t *testing.T) {
	j := newJob(t, withTokenizer(t, "mixtral"), fixture.Line("a", map[string]any{"prompt": []int{5, 6}, "max_tokens": 2}))
	j.onImitatedHost("LOCKSTEP_STANDIN_CUBLAS_VERSION=12090$RANK").expect(2, "the same GPU and cuBLAS", "12.9.0", "12.9.1")
	j.onImitatedHost("").expect(0)
}

func TestCUDAPlainKernelsLeaveOutTheTensorCores(t *testing.T) {
	report := start(t, nil, "doctor", "--device=cuda", "--nproc-per-node=1", "--gpu-kernels=plain").expect(0).stdout.String()
	if !strings.Contains(report, "attend_plain") || strings.Contains(report, "attend_decode") {
		t.Error(report)
	}
}

func TestStandinEachRankTakesAMIGInstance(t *testing.T) {
	runOn(t, []string{"LOCKSTEP_STANDIN_MIG=1", "LOCKSTEP_STANDIN_GPUS=2"}).expect(0, "replicas=2 tensor_parallel_size=1")
	runOn(t, []string{"LOCKSTEP_STANDIN_MIG=1"}, "--tensor-parallel-size=2").expect(2, "NCCL does not join MIG instances")
	start(t, []string{"LOCKSTEP_STANDIN_MIG=1"}, "bench", "model", fixture.Dir(tiny), "--load=1:2:2").expect(0, "ranks=1")
	const rest = "57a4d1-0001-4002-8003-040506070809"
	runOn(t, []string{"LOCKSTEP_STANDIN_MIG=1", "CUDA_VISIBLE_DEVICES=MIG-a3" + rest + ",MIG-a1" + rest}).expect(0, "replicas=2 tensor_parallel_size=1")
}

func TestStandinARankWithOneCPUIsWarned(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
	j.onImitatedHost(`set -- taskset -c "$(grep Cpus_allowed_list /proc/self/status | grep -o '[0-9]*$')" "$@";`).expect(0, "a rank has one CPU", "--cpus-per-task 2")
}

// The trial is frozen, so the lead waits for it without work, for longer than the other rank would wait for a collective.
func TestStandinAHungTrialLeavesTheProvenKernels(t *testing.T) {
	standin(t)
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	j := newJob(t, fixture.Dir("llama-bf16"), sampledLines(fixture.Of(t, tiny), 2)...)
	p := j.onGPUs(2, "--gpu-candidates=cublaslt", "--gpu-trial-timeout=5s", "--collective-timeout=2s", "--max-restarts=0")
	waitFor(t, "the trial", func() bool { return strings.Contains(p.log(), "trying a GPU candidate") })
	waitFor(t, "its process", func() bool {
		for pid := range p.family() {
			if command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.Contains(string(command), "\x00gpu-trial\x00") {
				return syscall.Kill(pid, syscall.SIGSTOP) == nil
			}
		}
		return false
	})
	p.expect(0, "did not end within 5s", "cublaslt=0")
}
