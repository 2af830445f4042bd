package cpu

import (
	"math/bits"

	"lockstep/device"
)

// adjustLogits sets dst to the logits after a draw's mask, bias and penalties.
// pending, unless it is negative, is the token that the draw's Adjustments lack.
func adjustLogits(dst, logits []float32, draw *device.Draw, pending int32) {
	if len(draw.Mask) == 0 {
		copy(dst, logits)
	} else {
		copyAllowed(dst, logits, draw.Mask)
	}
	adjust := func(e device.LogitAdjustment) {
		if dst[e.Token] != device.Banned {
			dst[e.Token] = draw.Adjust(logits[e.Token], e)
		}
	}
	for _, e := range draw.Adjustments {
		if e.Token == pending {
			e, pending = e.Again(), -1
		}
		adjust(e)
	}
	if pending >= 0 {
		adjust(device.LogitAdjustment{Token: pending, Count: 1})
	}
}

// copyAllowed copies the logits that a mask allows, and drops the others. Most words of
// a mask are nearly full or nearly empty, so it copies or fills each, and visits the exceptions.
func copyAllowed(dst, logits []float32, mask []uint64) {
	var dropped [64]float32
	for i := range dropped {
		dropped[i] = device.Banned
	}
	for first := 0; first < len(logits); first += 64 {
		var allowed uint64
		if first/64 < len(mask) {
			allowed = mask[first/64]
		}
		out := dst[first:min(first+64, len(logits))]
		most, few, exceptions := dropped[:], logits[first:], allowed
		if bits.OnesCount64(allowed) > 32 {
			most, few, exceptions = few, most, ^allowed
		}
		copy(out, most)
		for exceptions &= 1<<len(out) - 1; exceptions != 0; exceptions &= exceptions - 1 {
			i := bits.TrailingZeros64(exceptions)
			out[i] = few[i]
		}
	}
}
