package cpu

import (
	"math"

	"lockstep/device"
)

// scaledStepBytes is the size of a step of a quantised panel: four bytes of codes for each output.
const scaledStepBytes = 4 * panelCols

// arithmetic is the type in which quantised weights meet their inputs.
type arithmetic uint8

const (
	inFloat32 arithmetic = iota
	inBF16
	inInt8 // with inputs that a roundFunc has made
)

// packing is a kind of code, and the arithmetic for which a step lays it out.
type packing struct {
	code device.Code
	in   arithmetic
}

// scaledFunc is a gemmFunc for quantised weights. It sums the products of each groupSteps steps from zero,
// multiplies that by the group's scale, and adds it to a total. It then adds the total, times the column's factor, to
// the sums. A group's panelCols scales, of the DType scaleType, and its zero points lie a pitch after those of the
// one before. With a scaleType of 0 there are no scales, and inputs that are not rounded are one group.
// table is the packing's, and scratch has panelCols numbers for each row and one more.
// For each 32 bytes of w it prefetches ahead, and moves that on by hop.
type scaledFunc func(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[panelCols]float32, ahead uintptr, hop int,
	groupSteps int, factors *[panelCols]float32, scales *byte, scaleType, scalePitch int, zeros *byte, zeroPitch int, table *[64]byte, scratch *float32)

// scaledKernel is a scaledFunc, and the most rows that it takes.
type scaledKernel struct {
	run  scaledFunc
	rows int
}

// scaledKernels is the kernels of one arithmetic.
type scaledKernels struct{ int8, fp8, nibbles scaledKernel }

// ofHeight is three kernels that take equally many rows.
func ofHeight(rows int, int8s, fp8s, nibbles scaledFunc) scaledKernels {
	return scaledKernels{scaledKernel{int8s, rows}, scaledKernel{fp8s, rows}, scaledKernel{nibbles, rows}}
}

func (k *scaledKernels) of(code device.Code) scaledKernel {
	switch code {
	case device.Int8:
		return k.int8
	case device.FP8:
		return k.fp8
	}
	return k.nibbles
}

// depth is the number of inputs that one step covers.
func (p packing) depth() int { return 32 / p.code.Bits() }

// together is how many bytes of an output follow each other in a step. They meet one word of the inputs, unless they are nibbles.
func (p packing) together() int {
	if p.code.Bits() == 4 {
		return 4
	}
	return [...]int{inFloat32: 1, inBF16: 2, inInt8: 4}[p.in]
}

// nibbleOrder is where in its word the nibble of each input lies. One shift and mask must give a word's worth of inputs.
var nibbleOrder = [...][8]int{
	inFloat32: {0, 1, 2, 3, 4, 5, 6, 7},
	inBF16:    {0, 4, 1, 5, 2, 6, 3, 7},
	inInt8:    {0, 2, 4, 6, 1, 3, 5, 7},
}

// arrange turns a row of a device.Band, of whole words, into the codes that a panel holds.
func (p packing) arrange(words []uint32) {
	swap := func(w, mask uint32, distance int) uint32 {
		differing := (w>>distance ^ w) & mask
		return w ^ differing ^ differing<<distance
	}
	switch nibbles := p.code.Bits() == 4; {
	case nibbles && p.in == inBF16:
		for i, w := range words {
			words[i] = swap(swap(w, 0x00f000f0, 4), 0x0000ff00, 8)
		}
	case nibbles && p.in == inInt8:
		for i, w := range words {
			words[i] = swap(swap(w, 0x0000ff00, 8), 0x00f000f0, 4)
		}
	case p.in == inInt8:
		for i := range words {
			words[i] ^= 0x80808080 // adds the offset
		}
	}
}

// offset is what integer kernels add to each level, since one side of their products must be unsigned.
func (p packing) offset() int {
	if p.code == device.Int8 {
		return 128
	}
	return 16
}

// codeAt is the device.Band's code for input k of an output in a step.
func (p packing) codeAt(step []byte, col, k int) byte {
	if p.code.Bits() == 4 {
		return byte(device.View[uint32](step)[col] >> (4 * nibbleOrder[p.in][k]) & 0xf)
	}
	n := p.together()
	code := step[(k/n*panelCols+col)*n+k%n]
	if p.in == inInt8 {
		code ^= 0x80
	}
	return code
}

// gain is how many times a code's level the kernels unpack it to. It is a power of two, so the factors undo it exactly.
func (p packing) gain() float32 {
	gain := float32(1)
	if p.code == device.FP4 {
		gain = 2 // makes its levels whole numbers
	}
	switch {
	case p.code == device.FP8:
		return 0x1p-8
	case p.code == device.Int8 && p.in == inBF16:
		return 0x1p16
	case p.code.Bits() == 4 && p.in == inFloat32:
		return gain * 0x1p24
	}
	return gain
}

// scaleGain is the same for a type of scale.
func scaleGain(t device.DType) float32 {
	if t == device.E4M3 {
		return 0x1p-8
	}
	return 1
}

// table is where kernels look a nibble's level up. For bf16 the index is the nibble less its zero point, in five bits.
// Otherwise the index is the nibble, each 16 bytes repeat the levels, and the zero point is subtracted afterwards.
func (p packing) table() *[64]byte {
	level := func(i int) int {
		if p.code == device.FP4 {
			return int(2 * device.FP4.Level(byte(i%16), 0))
		}
		return i - i/16*32
	}
	var table [64]byte
	for i := range table {
		switch p.in {
		case inFloat32:
			table[i] = byte(level(i % 16))
		case inBF16:
			table[i] = byte(math.Float32bits(float32(level(i/2))) >> (16 + i%2*8))
		case inInt8:
			table[i] = byte(level(i%16) + p.offset())
		}
	}
	return &table
}

// inputBytes is how much of a row of inputs the first steps of a panel read.
func (p packing) inputBytes(steps, groupSteps int) int {
	inputs := steps * p.depth()
	switch p.in {
	case inFloat32:
		return 4 * inputs
	case inBF16:
		return 2 * inputs
	}
	return inputs + (steps+groupSteps-1)/groupSteps*roundedExtra
}
