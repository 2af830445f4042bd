package cpu

import (
	"cmp"
	"math"
	"slices"

	"lockstep/device"
)

// rotary holds the cosines and sines of the staged batch's rows, which all layers that use it share.
type rotary struct {
	spec   device.RotarySpec
	batch  uint64    // the Device.staged for which angles was filled
	angles []float32 // for each row, cosines and then sines
}

func (t *rotary) Spec() device.RotarySpec { return t.spec }

// NewRotary implements device.Device.
func (d *Device) NewRotary(spec device.RotarySpec) (device.Rotary, error) {
	spec.InvFreq = slices.Clone(spec.InvFreq)
	return &rotary{spec: spec}, nil
}

// claim makes room for the rows of a batch, and reports whether they have yet to be filled.
func (t *rotary) claim(batch uint64, rows int) (stale bool) {
	if t.batch == batch {
		return false
	}
	t.batch = batch
	if n := rows * t.spec.Width(); n > len(t.angles) {
		t.angles = make([]float32, 2*n)
	}
	return true
}

// row is the angles of a row of the batch.
func (t *rotary) row(r int) []float32 { return t.angles[r*t.spec.Width():][:t.spec.Width()] }

// fill sets angles to the cosines and then the sines of a position.
func (t *rotary) fill(angles []float32, position int) {
	scale := cmp.Or(t.spec.Scale, 1)
	for i, freq := range t.spec.InvFreq {
		// The angle is rounded to float32, as it was in training.
		sin, cos := math.Sincos(float64(float32(position) * freq))
		angles[i], angles[len(angles)/2+i] = float32(cos)*scale, float32(sin)*scale
	}
}

// rotate turns each head of dim numbers in heads by angles.
func (t *rotary) rotate(w *worker, heads []float32, dim int, angles []float32) {
	pairs := len(angles) / 2
	cos, sin := angles[:pairs], angles[pairs:]
	body := pairs &^ (group - 1)
	for ; len(heads) > 0; heads = heads[dim:] {
		head := heads[:dim:dim]
		if t.spec.Interleaved {
			rotateInterleaved(head, cos, sin)
			continue
		}
		re, im := head[:pairs], head[pairs:2*pairs]
		if body > 0 {
			w.rotate(&re[0], &im[0], &cos[0], &sin[0], body)
		}
		rotateScalar(re[body:], im[body:], cos[body:], sin[body:])
	}
}

func rotateInterleaved(head, cos, sin []float32) {
	for i := range cos {
		re, im := head[2*i], head[2*i+1]
		head[2*i] = re*cos[i] - im*sin[i]
		head[2*i+1] = im*cos[i] + re*sin[i]
	}
}
