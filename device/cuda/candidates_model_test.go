//go:build cuda

package cuda

import (
	"math"
	"os"
	"path/filepath"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cuda/tuning"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/test/fixture"
)

// onGPU is a group of one whose tensors are on a device.
type onGPU struct {
	collective.Group
	d *Device
}

func (g onGPU) Alloc(s device.Shape, _ collective.Use) (device.Tensor, error) { return g.d.Alloc(s) }

// decodeTogether reads a prefix, and then decodes sequences that start with it, for long enough that a pass is replayed.
// It returns the logprobs of some tokens.
func decodeTogether(t *testing.T, d *Device, dir string, weights *checkpoint.Checkpoint, prefix int) (logprobs []float32) {
	const sequences, steps = 19, 4
	c, err := model.ReadConfig(dir)
	noError(t, err)
	stored, err := model.Find(c, weights)
	noError(t, err)
	m, err := model.Load(stored, d, onGPU{collective.Single(), d}, model.Options{MaxRows: 160, MaxDraws: 24, LogitRows: 24, Split: model.ByInput})
	noError(t, err)
	noError(t, m.AllocStates(sequences))
	var caches []device.Cache
	for _, spec := range m.CacheSpecs() {
		cache, err := d.NewCache(spec, sequences*(prefix/d.PageSize()+1))
		noError(t, err)
		caches = append(caches, cache)
	}
	for step := -min(prefix, 1); step < steps; step++ {
		b := new(trial).batchOf(sequences, 1, prefix+step+1, prefix)
		if step < 0 {
			b = &device.Batch{Tokens: make([]int32, prefix), Spans: b.Spans[:1]}
			b.Spans[0].Count, b.Spans[0].Position = prefix, 0
		}
		for i := range b.Tokens {
			b.Tokens[i] = int32(7*i+3*step+3) % 60
		}
		for i := range b.Spans {
			s := &b.Spans[i]
			s.Pages[1], s.State = s.Pages[0], device.Slots{From: int32(i), To: int32(i)}
		}
		for i := range b.Draws {
			b.Draws[i].Given, b.Draws[i].Target, b.Draws[i].TopP = true, int32(i), 1
		}
		for _, pick := range device.Picks(download(t, d, m.Forward(b, caches))) {
			logprobs = append(logprobs, pick.Logprob)
		}
	}
	return logprobs
}

func wantNearTheProven(t *testing.T, c tuning.Candidate, dir string, weights *checkpoint.Checkpoint, prefix int, slack float64) {
	d := open(t, Options{Choices: tuning.Choice{Candidate: c, Variant: 1}})
	got := decodeTogether(t, d, dir, weights, prefix)
	if d.candidateOps == 0 && d.hasWgmma() {
		t.Errorf("%s never ran", c)
	}
	d.options.Choices = nil
	var mean float64
	for i, want := range decodeTogether(t, d, dir, weights, prefix) {
		mean += math.Abs(float64(got[i]-want)) / float64(len(got))
	}
	if !(mean <= slack) {
		t.Errorf("with %s the logprobs move by %.2g on average", c, mean)
	}
}

func TestCandidatesInAModel(t *testing.T) {
	dir := t.TempDir()
	noError(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(`{"model_type": "llama", "vocab_size": 64, "hidden_size": 256,
		"intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}`), 0o600))
	for _, c := range tuning.All {
		t.Run(string(c), func(t *testing.T) { wantNearTheProven(t, c, dir, checkpoint.Assume(dir), 144, 0.003) })
	}
}

// These have ops that join the lanes, between those that run in halves.
func TestHalfBatchesInEachKindOfLayer(t *testing.T) {
	for _, name := range []string{"families/gemma4-small", "families/qwen3-5", "families/glm4-moe", "families/olmo2", "quantized/gptq"} {
		t.Run(name, func(t *testing.T) {
			weights, err := checkpoint.Open(fixture.Dir(name))
			noError(t, err)
			defer weights.Close()
			wantNearTheProven(t, tuning.HalfBatches, fixture.Dir(name), weights, 0, 0.003)
		})
	}
}
