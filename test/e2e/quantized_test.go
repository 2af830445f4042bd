package e2e

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// quantized copies a checkpoint of testdata/quantized, and lends it a tokenizer.
func quantized(t *testing.T, name string) string {
	return withTokenizer(t, filepath.Join("..", "quantized", name))
}

// scoringJob asks for the logprobs of the sequences in a model's reference.json.
func scoringJob(t *testing.T, model string) (j *job, reference gjson.Result) {
	data, err := os.ReadFile(filepath.Join(model, "reference.json"))
	fixture.Must(t, err)
	reference = gjson.ParseBytes(data)
	var lines [][]byte
	for i, tokens := range reference.Get("tokens").Array() {
		lines = append(lines, fixture.Line(fmt.Sprint(i), map[string]any{"prompt": tokens.Value(), "echo": true, "logprobs": 1, "max_tokens": 0}))
	}
	return newJob(t, model, lines...), reference
}

// worstLogprob is how far a scoringJob's answers are from Transformers', which are of each sequence's last tokens.
func (j *job) worstLogprob(reference gjson.Result) (worst float64) {
	answers := j.answers()
	for i, want := range reference.Get("logprobs.values").Array() {
		got := answers[fmt.Sprint(i)].Logprobs
		for k, value := range want.Array() {
			worst = max(worst, math.Abs(got[len(got)-len(want.Array())+k]-value.Float()))
		}
	}
	return worst
}

func TestQuantizedCheckpointsMatchTransformers(t *testing.T) {
	for name, method := range map[string]string{"ct-w4a16": "compressed-tensors", "fp8-block-qwen3-moe": "fp8", "awq": "awq_marlin"} {
		dir := quantized(t, name)
		one, reference := scoringJob(t, dir)
		three, _ := scoringJob(t, dir)
		one.start(1, "--dtype=float32").expect(0, "quantization=")
		three.start(3, "--dtype=float32", "--quantization", method).expect(0)
		three.equals(one)
		if worst := one.worstLogprob(reference); worst > 1e-4 {
			t.Errorf("%s: a logprob is %.2g from Transformers'", name, worst)
		}
		// The checkpoint's own method is no part of the job.
		three.start(1, "--dtype=float32").expect(0, "4 kept")
	}
}

func TestQuantizedModelsAreServedAsTheyRun(t *testing.T) {
	run, _ := scoringJob(t, quantized(t, "ct-w8a8"))
	run.start(3, "--kv-cache-dtype=fp8").expect(0)
	s := startServer(t, "--model", run.model, "--kv-cache-dtype=fp8_e4m3")
	sameChoices(t, s.batchOutput(s.createBatch(run.in, "/v1/completions")), run)
}

func TestQuantizationFlagsChangeAnswersAndTheJob(t *testing.T) {
	j, reference := scoringJob(t, withTokenizer(t, "qwen3"))
	j.start(1, "--dtype=float32").expect(0)
	distances := []float64{j.worstLogprob(reference)}
	for _, c := range []struct{ flags, refusal, logged string }{
		{"-q int8", `quantization was unset and is now "int8"`, `quantization="int8 at load"`},
		{"--quantization fp8", `quantization was "int8" and is now "fp8"`, `quantization="fp8 at load"`},
		{"--kv-cache-dtype fp8", `kv-cache-dtype was unset and is now "fp8", quantization was "fp8" and is now unset`, "kv_cache_dtype=fp8"},
	} {
		flags := strings.Fields("--dtype=float32 " + c.flags)
		j.start(1, flags...).expect(2, c.refusal)
		j.start(2, append(flags, "--overwrite")...).expect(0, c.logged)
		worst := j.worstLogprob(reference)
		if worst < 1e-4 || worst > 1 || slices.Contains(distances, worst) {
			t.Errorf("%s moves a logprob by %.2g, and the settings before it by %.2g", c.flags, worst, distances)
		}
		distances = append(distances, worst)
	}
	j.start(1, "--dtype=float32", "--kv-cache-dtype=fp8_e4m3").expect(0, "4 kept")
}

func TestFP8CacheMatchesTransformers(t *testing.T) {
	for _, dir := range modeltest.FP8CacheCheckpoints() {
		j, reference := scoringJob(t, withTokenizer(t, filepath.Join("..", "fp8-cache", filepath.Base(dir))))
		j.start(2, "--dtype=float32", "--kv-cache-dtype=fp8").expect(0)
		if worst := j.worstLogprob(reference); worst > 1e-4 {
			t.Errorf("%s: a logprob is %.2g from Transformers'", dir, worst)
		}
	}
}

// logged is the number that the log first gives a name.
func (p *process) logged(t *testing.T, name string) int {
	t.Helper()
	found := regexp.MustCompile(name + `=(\d+)`).FindStringSubmatch(p.log())
	if found == nil {
		t.Fatalf("the log lacks %s\n%s", name, p.log())
	}
	n, err := strconv.Atoi(found[1])
	fixture.Must(t, err)
	return n
}

func TestFP8CacheHoldsTwiceTheTokens(t *testing.T) {
	tokens := func(dtype string) int {
		j := newJob(t, fixture.Dir(tiny), fixture.Line("a", map[string]any{"prompt": []int{5}, "max_tokens": 1}))
		return j.start(1, "--kv-cache-memory-bytes=1536KiB", "--kv-cache-dtype", dtype).expect(0).logged(t, "kv_tokens")
	}
	if wide, narrow := tokens("auto"), tokens("fp8"); narrow < 2*wide {
		t.Errorf("the same memory holds %d tokens in FP8, and %d in 16 bits", narrow, wide)
	}
}

func TestFP8CacheGivesTheSameBitsWithPrefixHits(t *testing.T) {
	prefix := slices.Repeat([]int{5, 9, 33, 17, 2}, 20)
	var lines [][]byte
	for i, length := range []int{100, 70, 97} {
		lines = append(lines, fixture.Line(fmt.Sprint(i), map[string]any{
			"prompt": append(prefix[:length:length], 40+i), "max_tokens": 8, "temperature": 0, "ignore_eos": true, "logprobs": 1,
		}))
	}
	dir := withTokenizer(t, filepath.Join("..", "fp8-cache", "scaled-groups"))
	for _, dtype := range []string{"auto", "float32"} {
		flags := []string{"--kv-cache-dtype=fp8", "--dtype", dtype, "--max-num-seqs=1", "--log-level=debug"}
		together := newJob(t, dir, lines...)
		if p := together.start(1, flags...).expect(0); p.logged(t, "cached_tokens") < 2*64 {
			t.Fatalf("the prompts did not share their prefix\n%s", p.log())
		}
		for _, line := range lines {
			alone := newJob(t, dir, line)
			alone.start(1, flags...).expect(0)
			for id, want := range alone.answers() {
				if got := together.answers()[id]; got.Choices != want.Choices {
					t.Errorf("%s: request %s got %s, and alone %s", dtype, id, got.Choices, want.Choices)
				}
			}
		}
	}
}

func TestADryRunRefusesGGUFAndWarnsOfMissingWeights(t *testing.T) {
	j, _ := scoringJob(t, withTokenizer(t, "qwen3"))
	fixture.Must(t, os.Rename(filepath.Join(j.model, "model.safetensors"), filepath.Join(j.model, "model.gguf")))
	j.start(1, "--dry-run").expect(2, "GGUF weights are not supported")
	fixture.Must(t, os.Remove(filepath.Join(j.model, "model.gguf")))
	j.start(1, "--dry-run").expect(0, "weights were not checked", "model.safetensors")
}

func TestQuantizedJobKeepsItsBitsThroughAKill(t *testing.T) {
	flags := []string{"--quantization=int8", "--kv-cache-dtype=fp8", "--max-num-seqs=3", "--max-restarts=0"}
	j := newOpenEnded(t)
	p := j.start(3, flags...)
	p.expectBlame(1, j.disturb(p, 1, syscall.SIGKILL))
	unbroken := j.shorten(flags...)
	j.start(2, flags...).expect(0, " kept")
	j.equals(unbroken)
}
