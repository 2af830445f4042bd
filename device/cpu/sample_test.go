package cpu

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
)

// BenchmarkSample times one draw from a vocabulary of Qwen's size.
func BenchmarkSample(b *testing.B) {
	const vocab = 151_936
	rng := rand.New(rand.NewPCG(1, 1))
	logits := make([]float32, vocab)
	for i := range logits {
		logits[i] = 3 * float32(rng.NormFloat64())
	}
	var adjustments []device.LogitAdjustment
	for _, token := range rng.Perm(vocab)[:2000] {
		adjustments = append(adjustments, device.LogitAdjustment{Token: int32(token), Count: 1})
	}
	none := int32(device.NoLogprobs)
	for name, draw := range map[string]device.Draw{
		"greedy":     {Sampling: device.Sampling{TopP: 1, Logprobs: none}},
		"top-p":      {Sampling: device.Sampling{Temperature: 0.7, TopP: 0.9, Logprobs: none}},
		"min-p":      {Sampling: device.Sampling{Temperature: 1, TopP: 1, MinP: 0.05, Logprobs: none}},
		"top-1000":   {Sampling: device.Sampling{Temperature: 1, TopP: 1, TopK: 1000, Logprobs: none}},
		"penalties":  {Sampling: device.Sampling{Temperature: 0.7, TopP: 0.8, TopK: 20, Repetition: 1.1, Logprobs: none}, Adjustments: adjustments},
		"open mask":  {Sampling: device.Sampling{Temperature: 1, TopP: 1, Logprobs: none}, Mask: slices.Repeat([]uint64{^uint64(5)}, vocab/64)},
		"tight mask": {Sampling: device.Sampling{Temperature: 1, TopP: 1, Logprobs: none}, Mask: []uint64{5}},
		"score":      {Sampling: device.Sampling{TopP: 1, Logprobs: 1}, Given: true},
	} {
		b.Run(name, func(b *testing.B) {
			d, err := New(Options{})
			if err != nil {
				b.Fatal(err)
			}
			defer d.Close()
			row := device.HostTensor(device.Dense(device.F32, 1, vocab), device.Raw(logits))
			picks := device.HostTensor(device.PickShape(1), make([]byte, device.PickShape(1).Bytes()))
			batch := device.Batch{Tokens: []int32{0}, Draws: []device.Draw{draw}}
			for d.Stage(&batch); b.Loop(); batch.Draws[0].Position++ {
				d.Sample(picks, row, 0)
			}
		})
	}
}
