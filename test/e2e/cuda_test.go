//go:build cuda

package e2e

// These tests run on the stand-in and, unchanged, on a host with one GPU or more.

import (
	"fmt"
	"maps"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/device/nvidia/inventory"
	"lockstep/test/fixture"
)

func init() { buildFlags = append(buildFlags, "-tags=cuda") }

func gpuCount(t *testing.T) int {
	gpus, err := inventory.List()
	fixture.Must(t, err)
	return len(gpus)
}

// onGPUs starts the job on CUDA ranks, which share GPUs if there are too few.
func (j *job) onGPUs(ranks int, flags ...string) *process {
	j.t.Helper()
	return j.start(ranks, append([]string{
		"--device=cuda", "--kv-cache-memory-bytes=8MB", "--max-num-batched-tokens=256", fmt.Sprint("--share-gpus=", ranks > gpuCount(j.t)),
		fmt.Sprint("--tensor-parallel-size=", ranks),
	}, flags...)...)
}

func TestCUDAMatchesTransformers(t *testing.T) {
	for _, c := range []struct {
		model, dtype string
		ranks        int
	}{
		{"llama-bf16", "auto", 1}, {"llama-bf16", "auto", 2}, {"llama-bf16", "auto", 3},
		{"llama-f16", "auto", 2}, {"llama-f32", "auto", 3}, {"llama-bf16", "float32", 2},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			ref := fixture.Of(t, c.model)
			j := newJob(t, fixture.Dir(c.model), referenceLines(ref)...)
			if log := j.onGPUs(c.ranks, "--dtype", c.dtype).expect(0, "device=").log(); strings.Contains(log, "gives wrong answers") || strings.Contains(log, "cpu/") {
				t.Errorf("something fell back\n%s", log)
			}
			match := ref.MatchBF16
			if c.dtype == "float32" || c.model == "llama-f32" {
				match = ref.MatchFloat32
			}
			accuracy, err := match(j.answers())
			fixture.Must(t, err)
			t.Logf("%+v; Transformers' bfloat16: %+v", accuracy, ref.BF16Error)
		})
	}
}

// In float32 rounding is too small to change a sampled token, so the GPU must draw what the CPU draws.
func TestCUDASamplesAsTheCPUDoes(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 12)
	schema := map[string]any{"type": "array", "items": map[string]any{"enum": []any{"yes", "no", 12}}, "minItems": 3}
	for i, settings := range []map[string]any{
		{"min_p": 0.3, "n": 2}, {"repetition_penalty": 1.6}, {"frequency_penalty": 1.5, "presence_penalty": -0.5, "top_k": 8},
		{"logit_bias": map[string]any{"40": 4, "41": -100}, "min_tokens": 10, "stop_token_ids": []int{40}},
		{"echo": true, "max_tokens": 0}, {"echo": true},
		{"response_format": map[string]any{"type": "json_schema", "json_schema": map[string]any{"name": "votes", "schema": schema}}},
	} {
		body := map[string]any{"prompt": "the cat and the dog", "seed": i, "temperature": 1, "max_tokens": 24, "logprobs": 2, "return_token_ids": true}
		maps.Copy(body, settings)
		lines = append(lines, fixture.Line(fmt.Sprint(settings), body))
	}
	onCPU, onGPU := newJob(t, fixture.Dir(tiny), lines...), newJob(t, fixture.Dir(tiny), lines...)
	onCPU.start(1, "--device=cpu", "--dtype=float32").expect(0)
	onGPU.onGPUs(2, "--dtype=float32").expect(0)
	wantSameAnswers(t, onGPU, onCPU)
}

// The sequences outgrow Gemma's window, so replayed passes read two page tables, one of which has lost pages.
func TestCUDAWindowedCachesAnswerAsTheCPUDoes(t *testing.T) {
	var lines [][]byte
	for _, length := range []int{70, 3, 41} {
		lines = append(lines, fixture.Line(fmt.Sprint("prompt of ", length), map[string]any{
			"prompt": slices.Repeat([]int{5, 9, 33}, length)[:length], "max_tokens": 50, "temperature": 0,
			"ignore_eos": true, "logprobs": 1, "return_token_ids": true,
		}))
	}
	dir := withTokenizer(t, "gemma3")
	onCPU, onGPU := newJob(t, dir, lines...), newJob(t, dir, lines...)
	onCPU.start(1, "--device=cpu", "--dtype=float32").expect(0)
	onGPU.onGPUs(2, "--dtype=float32").expect(0)
	wantSameAnswers(t, onGPU, onCPU)
}

func wantSameAnswers(t *testing.T, onGPU, onCPU *job) {
	t.Helper()
	got := onGPU.answers()
	for id, want := range onCPU.answers() {
		near := slices.EqualFunc(got[id].Logprobs, want.Logprobs, func(a, b float64) bool { return math.Abs(a-b) < 1e-3 })
		if got[id].Text != want.Text || !near {
			t.Errorf("%s: got %v at %v, want %v at %v", id, got[id].TokenIDs, got[id].Logprobs, want.TokenIDs, want.Logprobs)
		}
	}
}

func TestCUDAKilledRankIsNamedAndTheJobResumes(t *testing.T) {
	const copies = 4
	ref := fixture.Of(t, tiny)
	var lines [][]byte
	all := fixture.Reference{BF16Error: ref.BF16Error}
	for i := range copies {
		for _, c := range ref.Cases {
			c.Name += fmt.Sprint("-", i)
			all.Cases, lines = append(all.Cases, c), append(lines, fixture.Line(c.Name, c.Body(nil)))
		}
	}
	// A GPU is through the real requests in milliseconds. These keep it in mid-step until the kill.
	var filler [][]byte
	for i := range 2000 {
		filler = append(filler, fixture.Line(fmt.Sprint("filler", i), map[string]any{"prompt": "the", "max_tokens": 3 + i%200, "ignore_eos": true}))
	}

	j := newJob(t, fixture.Dir(tiny), append(lines, filler...)...)
	for victim := range 2 {
		p := j.onGPUs(2, "--max-num-seqs=4", "--max-restarts=0")
		p.expectBlame(victim, j.disturb(p, victim, syscall.SIGKILL))
	}
	p := j.onGPUs(2, "--max-num-seqs=4")
	j.awaitResults(p, len(successes(j.partial()))+1)
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)

	j.write(lines...) // the filler would take the stand-in minutes
	j.onGPUs(2, "--redo-changed").expect(0, fmt.Sprintf("%d of %[1]d", len(lines)), "kept from earlier")
	_, err := all.MatchBF16(j.answers())
	fixture.Must(t, err)
}

func TestCUDARefusesMoreRanksThanGPUs(t *testing.T) {
	n := gpuCount(t)
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
	j.start(n+1, "--device=cuda").expect(2, fmt.Sprint(n+1, " ranks"), fmt.Sprint(n, " GPU"))
	start(t, []string{"CUDA_VISIBLE_DEVICES="}, "doctor", "--device=cuda").expect(2, "CUDA_VISIBLE_DEVICES")
}

func TestCUDADoctor(t *testing.T) {
	p := start(t, nil, "doctor", "--device=cuda", "--nproc-per-node=2", fmt.Sprint("--share-gpus=", gpuCount(t) < 2)).expect(0)
	if !regexp.MustCompile(`(?s)rank 0\n.*cuBLAS.*attend.*FP8Cache.*NCCL.*rank 1\n.*ready to run on 2 ranks`).Match(p.stdout.Bytes()) {
		t.Errorf("got %s", &p.stdout)
	}
}

func TestCUDAReplicasOutliveAKill(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 8)
	onCPU := newJob(t, fixture.Dir(tiny), lines...)
	onCPU.start(1, "--device=cpu", "--dtype=float32").expect(0)
	// These keep both replicas at work until the end of the test.
	for i := range 50_000 {
		lines = append(lines, fixture.Line(fmt.Sprint("filler", i), map[string]any{"prompt": "the", "max_tokens": 1}))
	}
	j := newJob(t, fixture.Dir(tiny), lines...)
	p := j.onGPUs(4, "--tensor-parallel-size=2", "--dtype=float32", "--max-num-seqs=16")
	j.disturb(p, 0, syscall.SIGKILL)
	p.awaitLoads(3)
	want, got := onCPU.answers(), map[string]fixture.Answer{}
	waitFor(t, "the real requests", func() bool {
		for _, r := range successes(j.partial()) {
			if _, ok := want[r.ID]; ok {
				got[r.ID] = fixture.ReadAnswer(t, r.Response.Body)
			}
		}
		return len(got) == len(want) || p.ended()
	})
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75).expectStarts(1)
	for id := range want {
		if got[id].Text != want[id].Text {
			t.Errorf("%s: got %v, want %v", id, got[id].TokenIDs, want[id].TokenIDs)
		}
	}
}

func TestCUDAUsesEveryGPUOrSaysSo(t *testing.T) {
	n := gpuCount(t)
	run := func(flags ...string) *process {
		j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 4)...)
		return start(t, nil, append([]string{"run", "--kv-cache-memory-bytes=8MB", "--max-num-batched-tokens=256"}, j.flags(flags...)...)...)
	}
	if p := run().expect(0, fmt.Sprintf("replicas=%d tensor_parallel_size=1", n)); strings.Contains(p.log(), "idle") {
		t.Error(p.log())
	}
	run("--device=cpu").expect(0, "GPUs stay idle")
	if n > 2 {
		run(fmt.Sprint("--tensor-parallel-size=", n-1)).expect(0, fmt.Sprintf("1 of the %d GPUs", n), "replicas=1")
	}
}

func TestCUDAReplicasAreAsSmallAsMemoryAllows(t *testing.T) {
	if os.Getenv("LOCKSTEP_STANDIN") == "" {
		t.Skip("only the stand-in's memory can be set")
	}
	// One request of this context has a KV cache that two GPUs hold beside their headroom, and one does not.
	model := fixture.Copy(t, tiny, "config.json", map[string]any{"max_position_embeddings": 1 << 19})
	j := newJob(t, model, sampledLines(fixture.Of(t, tiny), 2)...)
	start(t, []string{"LOCKSTEP_STANDIN_GPUS=4", "LOCKSTEP_STANDIN_MEMORY_MIB=1250"}, append([]string{"run"}, j.flags("--max-num-batched-tokens=256")...)...).
		expect(0, "replicas=2 tensor_parallel_size=2")
}
