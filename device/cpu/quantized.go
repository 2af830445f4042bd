package cpu

import (
	"cmp"
	"math"
	"slices"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

const (
	// roundedGroup is how many inputs share a step when they are rounded for weights that have one scale for each output.
	// A step for the whole row would be set by a few huge activations, and cost far more accuracy.
	roundedGroup = 64
	// largestRoundedGroup is the most that do beside weights in groups.
	largestRoundedGroup = 128
	// largestGroup keeps a group within a slice. A larger one is cut, and repeats its scale.
	largestGroup = 256
)

// quantized is what a weight of codes has beside a dense one's fields. Each slice of a panel
// starts with a head: a factor for each column, then each group's scales, then their zero points.
type quantized struct {
	packing
	format     device.Format // with the group and the type of scale that the heads have
	groupSteps int           // after which the kernels scale their sums
	inputScale float32       // of all rounded inputs, or 0 if each group finds its own
	table      *[64]byte

	scalePitch, zeroPitch int // 0 if all groups have the same
	zerosAt               int // in a head
}

// scalesAt is where the scales start in a head.
const scalesAt = 4 * panelCols

// midpoints is the zero points of Int4 in a format without any, and noPoints those of other codes.
var midpoints, noPoints = slices.Repeat([]byte{device.Midpoint}, panelCols), make([]byte, panelCols)

// suitsKernels reports whether a format's groups are whole steps. Only a shard of a tiny model may have others.
func suitsKernels(f device.Format) bool { return f.Group%8 == 0 }

// layOutQuantized chooses the kernels for layers of a quantised format, and sets w's sizes to suit them.
func (d *Device) layOutQuantized(w *weight, layers []device.Linear) {
	f := layers[0].Parts[0].Format
	q := &quantized{packing: packing{f.Code, inFloat32}}
	limit := largestGroup
	if d.roundsInputs(f) {
		q.in, limit = inInt8, largestRoundedGroup
	} else if layers[0].Input == device.BF16 {
		q.in = inBF16
	}
	if f.Group > limit {
		f.Group = intmath.GCD(f.Group, limit)
	}
	if f.Group == 0 {
		f.Scale = 0 // the factors hold it
	} else if f.Code.Bits() == 8 && f.Scale.Size() == 1 {
		f.Scale = device.F32
	}
	q.format, q.table = f, q.packing.table()

	w.quantized = q
	// Rounding takes whole vectors, which a Padded row has. Its zeros move neither a step nor a sum.
	w.steps, w.stepBytes = intmath.RoundUp(w.inputs, group)/q.depth(), scaledStepBytes
	q.groupSteps = cmp.Or(f.Group, roundedGroup) / q.depth()
	w.sliceSteps = intmath.RoundUp(evenSlice(w.steps, q.inputBytes(w.steps, q.groupSteps)), q.groupSteps)
	groups := 1
	if f.Group > 0 {
		groups, q.scalePitch = w.sliceSteps/q.groupSteps, panelCols*f.Scale.Size()
	} else if q.in != inInt8 {
		q.groupSteps = w.sliceSteps
	}
	q.zerosAt = scalesAt + groups*q.scalePitch
	w.headBytes = q.zerosAt
	if f.Zeros {
		q.zeroPitch, w.headBytes = min(q.scalePitch, panelCols), q.zerosAt+groups*panelCols
	}
	w.headBytes = intmath.RoundUp(w.headBytes, 64)

	// Experts round their inputs together, and one expert's stored step can be far too coarse for another.
	if f.Inputs == device.Int8 && len(layers) == 1 {
		for _, part := range layers[0].Parts {
			q.inputScale = max(q.inputScale, part.InputScale)
		}
	}
}

// roundsInputs reports whether a format multiplies in integers. No processor gains by FP8 inputs, and bytes are finer than FP4.
func (d *Device) roundsInputs(f device.Format) bool {
	return !d.float32 && f.Inputs != 0 && f.Inputs != device.FP8 && f.Code != device.FP8 && f.Group%group == 0
}

// scaleSize is the bytes of a scale in a head. A weight with one scale for each output has it in its factor.
func (q *quantized) scaleSize() int { return q.scalePitch / panelCols }

// head is what a slice of a quantised panel starts with.
type head struct {
	factors       *[panelCols]float32
	scales, zeros []byte
}

func (q *quantized) head(slice []byte) head {
	h := head{(*[panelCols]float32)(device.View[float32](slice[:scalesAt])), slice[scalesAt:], noPoints}
	if q.format.Zeros {
		h.zeros = slice[q.zerosAt:]
	} else if q.code == device.Int4 {
		h.zeros = midpoints
	}
	return h
}

// quantizedPackOp fills a quantised weight, one panel in each task.
type quantizedPackOp struct {
	w      *weight
	layers []device.Linear
}

// packedColumn is one output of a panel, on its way there.
type packedColumn struct {
	codes  []byte // whole steps; nil for padding
	scales []byte
	zeros  []byte
	factor float32
}

// packer is a thread's memory for packing quantised panels.
type packer struct {
	band    device.Band
	columns [panelCols]packedColumn
	memory  [panelCols][]byte // that the columns view
}

func (o *quantizedPackOp) run(wk *worker, panel int) {
	w, q := o.w, o.w.quantized
	p := &wk.packer
	clear(p.columns[:])
	// Neighbouring columns are read together, since some checkpoints store them so.
	for col := 0; col < panelCols; {
		part, ok := w.rowsFor(o.layers, panel, col)
		if !ok {
			col++
			continue
		}
		p.read(part, col, w)
		col += part.Rows
	}

	for step := 0; step < w.steps; step += w.sliceSteps {
		slice, steps := w.data[w.offset(0, panel, step):], min(w.sliceSteps, w.steps-step)
		h := q.head(slice)
		first, end := q.format.GroupOf(step*q.depth()), q.format.Groups(min((step+steps)*q.depth(), w.inputs))
		var codes [panelCols][]byte
		for j, c := range p.columns {
			if c.codes == nil {
				continue
			}
			h.factors[j], codes[j] = c.factor, c.codes[4*step:4*(step+steps)]
			if size := q.scaleSize(); size > 0 {
				setColumnOf(size, h.scales[j*size:], c.scales[first*size:end*size])
			}
			if q.format.Zeros {
				setColumnOf(1, h.zeros[j:], c.zeros[first:end])
			}
		}
		wk.setColumns(slice[w.headBytes:], codes[:], q.together())
	}
}

// read makes a matrix's rows the columns from col on.
func (p *packer) read(m device.Matrix, col int, w *weight) {
	q := w.quantized
	m.Format.Group = q.format.Group
	m.Read(&p.band)
	for r := range m.Rows {
		codes, scales, zeros := p.band.Row(r)
		scalesAt, zerosAt := 4*w.steps, 4*w.steps+len(scales)*q.scaleSize()
		memory := slices.Grow(p.memory[col+r][:0], zerosAt+len(zeros))[:zerosAt+len(zeros)]
		c := packedColumn{memory[:scalesAt], memory[scalesAt:zerosAt], memory[zerosAt:], cmp.Or(m.Global, 1) / q.gain() / scaleGain(q.format.Scale)}
		clear(c.codes[copy(c.codes, codes):])
		q.arrange(device.View[uint32](c.codes))
		if q.format.Group == 0 {
			c.factor *= scales[0]
		} else {
			device.Narrow(c.scales, scales, q.format.Scale)
		}
		copy(c.zeros, zeros)
		// The kernels do not know the NaN of a scale of one byte.
		if slices.ContainsFunc(scales, func(s float32) bool { return math.IsNaN(float64(s)) }) {
			c.factor = float32(math.NaN())
		}
		p.memory[col+r], p.columns[col+r] = memory, c
	}
}

// dequantize sets dst to the numbers of one output of a quantised weight.
func (w *weight) dequantize(dst []float32, output int) {
	q, col := w.quantized, output%panelCols
	depth, size := q.depth(), q.scaleSize()
	for step := 0; step < w.steps; step += q.groupSteps {
		first := step - step%w.sliceSteps
		slice, g := w.data[w.offset(0, output/panelCols, first):], (step-first)/q.groupSteps
		h := q.head(slice)
		scale := [1]float32{1}
		device.Widen(scale[:], h.scales[g*q.scalePitch+col*size:][:size], q.format.Scale)
		by, zero := scale[0]*(h.factors[col]*q.gain()*scaleGain(q.format.Scale)), h.zeros[g*q.zeroPitch+col]
		for s := step; s < step+q.groupSteps && s*depth < w.inputs; s++ {
			codes := slice[w.headBytes+(s-first)*scaledStepBytes:]
			for k := range min(depth, w.inputs-s*depth) {
				dst[s*depth+k] = q.code.Level(q.codeAt(codes, col, k), zero) * by
			}
		}
	}
}

// dequantized is layers with dense matrices of their input's type.
func dequantized(layers []device.Linear) []device.Linear {
	layers = slices.Clone(layers)
	for i := range layers {
		l := &layers[i]
		l.Parts = slices.Clone(l.Parts)
		for j, part := range l.Parts {
			numbers, shape := make([]float32, part.Rows*part.Cols), device.Dense(l.Input, part.Rows, part.Cols)
			part.Dequantize(numbers)
			data := make([]byte, shape.Bytes())
			device.Narrow(data, numbers, l.Input)
			l.Parts[j] = device.DenseMatrix(device.HostTensor(shape, data))
		}
	}
	return layers
}
