//go:build cuda

package cuda

import (
	"cmp"
	"math/bits"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// sampling holds the logit adjustments and masks of the staged draws. Each list has a fixed
// place on the GPU, so a recorded pass serves draws with any of them or none.
type sampling struct {
	adjustments []device.LogitAdjustment
	masks       []uint64
	starts      map[maskID]int32 // of the masks so far, which draws may share

	onGPU       struct{ adjustments, originals, masks device.Tensor }
	vocabNeeded int
}

type maskID struct {
	first *uint64
	words int
}

func (d *Device) openSampling() error {
	s := &d.batch.sampling
	s.starts = map[maskID]int32{}
	var failures [3]error
	s.onGPU.adjustments, failures[0] = d.reserve(records[kernels.LogitAdjustment](device.MaxAdjustments))
	s.onGPU.originals, failures[1] = d.reserve(records[float32](device.MaxAdjustments))
	s.onGPU.masks, failures[2] = d.reserve(records[uint64](device.MaxMaskWords))
	return cmp.Or(failures[:]...)
}

func (s *sampling) reset() {
	s.adjustments = s.adjustments[:0]
	s.masks = s.masks[:0]
	s.vocabNeeded = 1
	clear(s.starts)
}

// add translates a draw of a batch with these tokens.
func (s *sampling) add(from *device.Draw, tokens []int32) kernels.Draw {
	w := kernels.Draw{
		Row: int32(from.Row), Position: int32(from.Position), SeedLow: uint32(from.Seed), SeedHigh: uint32(from.Seed >> 32),
		Temperature: from.Temperature, TopP: from.TopP, MinP: from.MinP, TopK: from.TopK, Logprobs: from.Logprobs,
		Repetition: from.Repetition, Frequency: from.Frequency, Presence: from.Presence,
	}
	if from.Given {
		w.Given = 1
		w.Target = s.need(from.Target)
		return w
	}
	if from.Penalizes() && from.Row < len(tokens) && tokens[from.Row] < 0 {
		w.Pending = 1
	}
	w.Adjustments = int32(len(s.adjustments))
	w.AdjustmentCount = int32(len(from.Adjustments))
	s.adjustments = append(s.adjustments, from.Adjustments...)
	for _, e := range from.Adjustments {
		s.need(e.Token)
	}
	if len(from.Mask) > 0 {
		id := maskID{&from.Mask[0], len(from.Mask)}
		start, staged := s.starts[id]
		if !staged {
			start = int32(len(s.masks))
			s.starts[id] = start
			s.masks = append(s.masks, from.Mask...)
		}
		// The kernel reads words of 32 bits.
		w.Mask = 2 * start
		w.MaskWords = 2 * int32(len(from.Mask))
	}
	return w
}

// need notes that the logits must have this token. A negative one is beyond any vocabulary.
func (s *sampling) need(token int32) int32 {
	s.vocabNeeded = max(s.vocabNeeded, int(uint32(token))+1)
	return token
}

// sendSampling copies nothing for the usual batch, which has neither adjustments nor masks.
func (d *Device) sendSampling() {
	s := &d.batch.sampling
	d.Write(s.onGPU.adjustments.RowRange(0, len(s.adjustments)), raw(s.adjustments))
	d.Write(s.onGPU.masks.RowRange(0, len(s.masks)), raw(s.masks))
}

// Sample implements device.Device.
func (d *Device) Sample(picks, logits device.Tensor, first int) {
	b, s := &d.batch, &d.batch.sampling
	must(picks.Rows == logits.Rows && picks.Cols == device.PickShape(1).Cols &&
		first+logits.Rows <= len(b.draws) && logits.Cols >= s.vocabNeeded && logits.Cols <= kernels.TokenMask+1, "Sample")
	// The order of the sums follows from the vocabulary alone, so a pick does not depend on the other rows.
	threads := min(max(1<<bits.Len(uint(logits.Cols/32)), kernels.Warp), maxThreads)
	launch(d, kernels.Sample, grid{x: logits.Rows, y: 1, threads: threads}, kernels.SampleArgs{
		Picks: address(picks), PickStride: int64(picks.Stride),
		AllLogits: address(logits), LogitStride: int64(logits.Stride), Vocab: int32(logits.Cols),
		Draws: b.at.draws.Plus(first), Rows: b.at.rows,
		Adjustments: pointer[kernels.LogitAdjustment](s.onGPU.adjustments),
		Originals:   address(s.onGPU.originals),
		Masks:       address(s.onGPU.masks),
	})
}
