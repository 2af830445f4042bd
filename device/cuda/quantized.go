//go:build cuda

package cuda

import (
	"cmp"
	"fmt"
	"math"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

const (
	// codeAlign, in bytes, is what the kernels load at once, and what cuBLASLt needs of a row of FP8.
	codeAlign = 16
	// bandRows is how many rows a thread reads from a checkpoint at a time.
	bandRows = 64
	// factorBytes is the size of the floats that start a line of scaling.
	factorBytes = kernels.RowFactors * 4
)

// quantized is a quantised matrix at its stored width, as kernels/quantized.cuh describes it.
type quantized struct {
	format  device.Format
	codes   device.Tensor // of bytes; for FP8 it is the matrix of levels
	scaling device.Tensor // of bytes, with a line for each row
	zerosAt int           // in a line of scaling, or 0
}

// byteRows is the shape of rows of bytes that each start at a multiple of align.
func byteRows(rows, bytes, align int) device.Shape {
	return device.Shape{Type: device.E4M3, Rows: rows, Cols: bytes, Stride: intmath.RoundUp(bytes, align)}
}

// withPadding widens a view of whole rows to their stride.
func withPadding(t device.Tensor) device.Tensor {
	t.Cols = t.Stride
	return t
}

// stackQuantized copies parts of one format and width into one matrix on the GPU.
func (d *Device) stackQuantized(parts []device.Matrix) (_ *quantized, err error) {
	f, cols, rows := parts[0].Format, parts[0].Cols, 0
	for _, part := range parts {
		rows += part.Rows
	}
	q := &quantized{format: f}
	line := factorBytes + f.Groups(cols)*f.Scale.Size()
	if f.Zeros {
		q.zerosAt = line
		line += f.Groups(cols)
	}
	if q.codes, err = d.reserve(byteRows(rows, f.Code.Bytes(cols), codeAlign)); err != nil {
		return nil, err
	}
	if q.scaling, err = d.reserve(byteRows(rows, line, 4)); err != nil {
		return nil, err
	}
	each := slotBytes / (q.codes.Stride + q.scaling.Stride)
	if each == 0 {
		return nil, fmt.Errorf("a quantised matrix of %d columns is too wide for a GPU; use --device cpu", cols)
	}
	row := 0
	for _, part := range parts {
		if part.Overlapping.Rows > 0 && q.codes.Cols == q.codes.Stride {
			d.makeQuantized(q, row, part)
		} else {
			for r := 0; r < part.Rows && d.err == nil; r += each {
				d.sendQuantized(q, row+r, part.RowRange(r, min(r+each, part.Rows)))
			}
		}
		row += part.Rows
	}
	return q, d.err
}

// sendQuantized copies src, which fits a slot of pinned memory, to q's rows from row on.
func (d *Device) sendQuantized(q *quantized, row int, src device.Matrix) {
	pinned := d.pinned(src.Rows * (q.codes.Stride + q.scaling.Stride))
	if d.err != nil {
		return
	}
	codes, scaling := pinned[:src.Rows*q.codes.Stride], pinned[src.Rows*q.codes.Stride:]
	inThreads(src.Rows, len(pinned), func(lo, hi int) {
		var band device.Band
		for first := lo; first < hi; first += bandRows {
			src.RowRange(first, min(first+bandRows, hi)).Read(&band)
			for r := range band.Rows {
				ofRow, scales, zeros := band.Row(r)
				q.packCodes(codes[(first+r)*q.codes.Stride:][:q.codes.Stride], ofRow)
				q.packScaling(scaling[(first+r)*q.scaling.Stride:][:q.scaling.Stride], scales, zeros, cmp.Or(src.Global, 1))
			}
		}
	})
	if len(codes) > 0 {
		d.send(withPadding(q.codes.RowRange(row, row+src.Rows)), codes)
	}
	d.send(withPadding(q.scaling.RowRange(row, row+src.Rows)), scaling)
}

func (q *quantized) packCodes(dst, codes []byte) {
	clear(dst[copy(dst, codes):])
	if q.format.Code.Bits() != 4 {
		return
	}
	words := device.View[uint32](dst)
	for i, word := range words {
		// Two swaps take the even nibbles to the low half: the middle nibbles of each half, then the middle bytes.
		differ := (word ^ word>>4) & 0x00f0_00f0
		word ^= differ | differ<<4
		differ = (word ^ word>>8) & 0x0000_ff00
		words[i] = word ^ (differ | differ<<8)
	}
}

func (q *quantized) packScaling(dst []byte, scales []float32, zeros []byte, global float32) {
	clear(dst)
	factors := device.View[float32](dst)
	factors[kernels.RowGlobal] = global
	factors[kernels.RowNormalizer] = normalizer(scales)
	factors[kernels.RowFactor] = global / factors[kernels.RowNormalizer]
	device.Narrow(dst[factorBytes:], scales, q.format.Scale)
	copy(dst[q.zerosAt:], zeros)
}

// normalizer takes a row's scales to at most 1 in size. It takes a lone one to 1, which no type rounds.
// For several it is a power of 2, so that those which a 16-bit type holds stay exact.
func normalizer(scales []float32) float32 {
	largest := 0x1p-100 // which keeps the result finite
	for _, scale := range scales {
		largest = max(largest, math.Abs(float64(scale)))
	}
	if len(scales) == 1 {
		return float32(1 / largest)
	}
	_, exponent := math.Frexp(largest)
	return float32(math.Ldexp(1, -exponent))
}

// args describes the weight, from one of its rows on, to a kernel.
func (w *weight) args(row int) kernels.QuantizedArgs {
	q := w.quantized
	return kernels.QuantizedArgs{
		Codes: address(q.codes.RowRange(row, w.Rows)), CodePitch: int32(q.codes.Stride),
		Scaling: address(q.scaling.RowRange(row, w.Rows)), ScalingPitch: int32(q.scaling.Stride), ZerosAt: int32(q.zerosAt),
		Code: int32(q.format.Code), ScaleType: int32(q.format.Scale), Group: int32(w.group()),
		Inputs: int32(w.Cols), Outputs: int32(w.outputs), Bias: address(w.bias), Activation: int32(w.activation),
	}
}

// group is the number of a quantised weight's columns that share a scale. If all do, it is a power of 2 beyond them.
func (w *weight) group() int {
	if f := w.quantized.format; f.Groups(w.Cols) > 1 {
		return f.Group
	}
	return 1 << 30
}

func (d *Device) embedQuantized(g grid, e kernels.EmbedArgs, table *weight) {
	t := table.args(0)
	launch(d, kernels.EmbedQuantized, g, kernels.EmbedQuantizedArgs{
		Dst: e.Dst, DstStride: e.DstStride,
		Codes: t.Codes, CodePitch: t.CodePitch, Scaling: t.Scaling, ScalingPitch: t.ScalingPitch, ZerosAt: t.ZerosAt,
		Code: t.Code, ScaleType: t.ScaleType, Group: t.Group,
		First: e.First, Count: e.Count, Cols: e.Cols, Rows: e.Rows, Picks: e.Picks, PickStride: e.PickStride,
		Scale: e.Scale, Positions: e.Positions, PositionStride: e.PositionStride,
	})
}
