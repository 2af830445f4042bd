//go:build cuda

package e2e

import (
	"encoding/json"
	"fmt"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// sharingLines are requests with a long start in common, which the prefix cache has for some of them.
func sharingLines() (lines [][]byte) {
	for i := range 18 {
		prompt := append(slices.Repeat([]int{5, 9, 33, 7}, 36), 10+i)
		lines = append(lines, fixture.Line(fmt.Sprint("request", i), map[string]any{
			"prompt": prompt, "max_tokens": 4, "temperature": 1, "seed": i, "ignore_eos": true, "logprobs": 1, "return_token_ids": true,
		}))
	}
	return lines
}

func TestCUDACandidatesAreTriedOnceAndMatchTransformers(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	ref := fixture.Of(t, "llama-bf16")
	flags := []string{"--gpu-candidates=cublaslt,wgmma-attention", "--force-gpu-candidates", "--max-num-batched-tokens=32", "--max-model-len=256"}
	for _, tries := range []int{2, 0} {
		j := newJob(t, fixture.Dir("llama-bf16"), referenceLines(ref)...)
		log := j.onGPUs(2, flags...).expect(0, "wgmma-attention=0").log()
		if strings.Count(log, "trying a GPU candidate") != tries || strings.Contains(log, "failed its trial") || !regexp.MustCompile(`cublaslt=[1-9]`).MatchString(log) {
			t.Errorf("want %d trials that pass\n%s", tries, log)
		}
		_, err := ref.MatchBF16(j.answers())
		fixture.Must(t, err)
	}
}

func TestCUDADeterministicAnswersAreTheSameAtAnySplit(t *testing.T) {
	want := newJob(t, fixture.Dir("llama-bf16"), sharingLines()...)
	want.onGPUs(1, "--deterministic").expect(0)
	got := newJob(t, fixture.Dir("llama-bf16"), sharingLines()...)
	got.onGPUs(3, "--deterministic", "--max-num-seqs=5", "--max-num-batched-tokens=23").expect(0)
	if !reflect.DeepEqual(got.answers(), want.answers()) {
		t.Errorf("got %v, want %v", got.answers(), want.answers())
	}
	got.write(append(sharingLines(), fixture.Line("more", map[string]any{"prompt": "the", "max_tokens": 1}))...)
	got.onGPUs(1).expect(2, "deterministic")
}

func TestCUDABenchModel(t *testing.T) {
	p := start(t, nil, "bench", "model", fixture.Dir("llama-bf16"), "--device=cuda", "--nproc-per-node=2", fmt.Sprint("--share-gpus=", gpuCount(t) < 2),
		"--kv-cache-memory-bytes=8MB", "--max-num-batched-tokens=64", "-q", "fp8", "--load=5:20:4:16", "--json").expect(0, "copies=", "ranks=2")
	var got map[string]float64
	fixture.Must(t, json.Unmarshal(p.stdout.Bytes(), &got))
	if share := got["share_of_roofline"]; got["requests"] != 5 || share <= 0 || got["output_tokens_per_second"] != 20/got["seconds"] {
		t.Errorf("got %v", got)
	}
}
