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

func (t *rotary) row(r int) (cos, sin []float32) {
	pairs := len(t.spec.InvFreq)
	both := t.angles[2*r*pairs:]
	return both[:pairs], both[pairs : 2*pairs]
}

// fill works out the angles of row r.
func (t *rotary) fill(r, position int) {
	cos, sin := t.row(r)
	scale := cmp.Or(t.spec.Scale, 1)
	for i, freq := range t.spec.InvFreq {
		// The angle is rounded to float32, as it was in training.
		s, c := math.Sincos(float64(float32(position) * freq))
		cos[i], sin[i] = float32(c)*scale, float32(s)*scale
	}
}

// rotate turns each head of dim numbers in heads by the angles of row r.
func (t *rotary) rotate(w *worker, heads []float32, dim, r int) {
	cos, sin := t.row(r)
	pairs := len(cos)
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
