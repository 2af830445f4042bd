package cpu

import (
	"unsafe"

	"lockstep/device"
)

// An FP8 cache has the panels of its input type, with a byte for each number. So a step
// holds one E4M3 number for each output if that type is F32, and two if it is BF16.

// fp8Shrink is how many times too small the numbers of an FP8 cache are once the kernels have widened them.
const fp8Shrink = 256

// fp8Func sets each row of dst to that of x divided by scale, rounded as device.Narrow rounds to E4M3.
type fp8Func func(dst *byte, ldd int, x *float32, ldx, rows, n int, scale float32)

// widenFunc converts a piece of an FP8 cache to 16-bit numbers that are fp8Shrink times too small. It prefetches the piece ahead.
type widenFunc func(dst, piece, ahead *byte)

// pieceNumbers is how many numbers a piece holds.
const pieceNumbers = panelCols * pageSize

// widens reports whether so many queries share a block of an FP8 cache that to widen it once for all
// is faster than to widen it in each product. Both give the same bits.
func (c *cache) widens(k *kernels, queries int) bool { return c.spec.FP8 && queries > 2*k.rows }

// wideType holds the numbers of an FP8 cache exactly, and has the same steps.
func (c *cache) wideType() device.DType {
	if c.input == device.BF16 {
		return device.BF16
	}
	return device.F16
}

// wideBlockBytes is the size of a head's keys and values in one block, once they are widened.
func (c *cache) wideBlockBytes() int {
	return 2 * blockPositions / pageSize * c.pieces * pieceNumbers * c.wideType().Size()
}

// widen replaces the first count pieces of a list by widened copies in memory.
func (c *cache) widen(k *kernels, memory []byte, list []*byte, count int) {
	t := c.wideType()
	for i := range count {
		wide := &memory[i*pieceNumbers*t.Size()]
		k.widenFP8[t](wide, list[i], list[i+c.lookAhead])
		list[i] = wide
	}
}

// storeFP8 is the kernel fp8Rows for any n.
func (k *kernels) storeFP8(dst, x operand, rows, n int, scale float32) {
	body := n &^ (group - 1)
	if body > 0 {
		k.fp8Rows(&dst.data[0], dst.stride, &x.row(0, n)[0], x.stride, rows, body, scale)
	}
	for r := 0; body < n && r < rows; r++ {
		for i, v := range x.row(r, n)[body:] {
			dst.at(r, body).data[i] = toFP8(v, scale)
		}
	}
}

func toFP8(v, scale float32) byte {
	var code [1]byte
	device.Narrow(code[:], []float32{v / scale}, device.E4M3)
	return code[0]
}

// storeFP8Keys is storeKeys for an FP8 cache.
func (c *cache) storeFP8Keys(w *worker, panel []byte, slot int, keys operand, count int, scale float32) {
	dim, depth := c.spec.Heads.Dim, stepDepth(c.input)
	codes := operand{device.Raw(w.floats(count * dim)), dim}
	w.storeFP8(codes, keys, count, dim, scale)
	for r := range count {
		setColumnOf(depth, panel[(slot+r)*depth:], codes.at(r, 0).data[:dim])
	}
}

// storeFP8Values is storeValues for an FP8 cache.
func (c *cache) storeFP8Values(w *worker, pieces []byte, slot int, values operand, count int, scale float32) {
	step := panelCols * stepDepth(c.input)
	for i := range c.pieces {
		piece, part := operand{pieces[i*c.piece:], step}, values.at(0, 4*i*panelCols)
		n := min(panelCols, c.spec.Heads.Dim-i*panelCols)
		if c.input != device.BF16 {
			w.storeFP8(piece.at(slot, 0), part, count, n, scale)
			continue
		}
		for half, store := range w.fp8Pairs {
			if r := (slot + half) % 2; r < count {
				store(&piece.at((slot+r)/2, 0).data[0], step, &part.row(r, n)[0], 2*part.stride, (count-r+1)/2, n, scale)
			}
		}
	}
}

func referenceWidenFP8(t device.DType) widenFunc {
	return func(dst, piece, _ *byte) {
		var numbers [pieceNumbers]float32
		device.Widen(numbers[:], unsafe.Slice(piece, pieceNumbers), device.E4M3)
		for i := range numbers {
			numbers[i] /= fp8Shrink
		}
		device.Narrow(unsafe.Slice(dst, pieceNumbers*t.Size()), numbers[:], t)
	}
}

// referenceFP8Rows writes the given input of steps that have depth inputs, and clears those after it.
func referenceFP8Rows(input, depth int) fp8Func {
	return func(dst *byte, ldd int, x *float32, ldx, rows, n int, scale float32) {
		for r := range rows {
			codes := unsafe.Slice(rowAt(dst, ldd, r), n*depth)
			for i, v := range unsafe.Slice(rowAt(x, ldx, r), n) {
				clear(codes[i*depth+input : (i+1)*depth])
				codes[i*depth+input] = toFP8(v, scale)
			}
		}
	}
}
