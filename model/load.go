package model

import (
	"slices"

	"lockstep/device"
	"lockstep/internal/permanent"
	"lockstep/model/quant"
)

// load copies parts, stacked by their outputs, to the device as one weight.
func (b *builder) load(a device.Activation, parts ...linear) device.Weight {
	return b.loadFor(nil, a, parts...)
}

// loadFor is load for a layer whose result reader multiplies next.
func (b *builder) loadFor(reader device.Weight, a device.Activation, parts ...linear) device.Weight {
	return b.loadAs(device.LinearShape{Activation: a, Count: 1}, reader, parts...)
}

// loadAs is loadFor with what the parts do not say of the layer's shape. A Count of 0 says that nothing multiplies by it.
func (b *builder) loadAs(shape device.LinearShape, reader device.Weight, parts ...linear) (w device.Weight) {
	ready := b.unify(parts)
	if b.noteShape(shape, ready); b.loading() {
		b.resetScratch(ready)
		layer := b.join(shape.Activation, ready)
		layer.Reader = reader
		w, b.err = b.d.Load(layer)
		b.loaded(w, parts...)
	}
	return w
}

// stacked is a weight that gives outputs lo to hi-1 of a wider result.
type stacked struct {
	weight device.Weight
	lo, hi int
}

// loadStacked is load for parts that each keep their own format. Neighbours share a weight where they can.
func (b *builder) loadStacked(parts ...linear) (weights []stacked) {
	for lo := 0; len(parts) > 0; {
		n, hi := 1, lo+parts[0].outputCount()
		for ; n < len(parts) && parts[n].stacksOn(parts[0]); n++ {
			hi += parts[n].outputCount()
		}
		weights = append(weights, stacked{b.load(device.Identity, parts[:n]...), lo, hi})
		parts, lo = parts[n:], hi
	}
	return weights
}

// loadExperts is load for each expert's parts, into one weight. Without a router's spec, every row meets them all.
func (b *builder) loadExperts(a device.Activation, routing device.RouterSpec, experts [][]linear) (w device.Weight) {
	parts := slices.Concat(experts...)
	ready := b.unify(parts)
	if routing.Chosen > 0 && len(experts) > 0 {
		b.noteShape(device.LinearShape{Activation: a, Experts: len(experts), Chosen: routing.Chosen, Among: routing.Experts, Count: 1}, ready[:len(experts[0])])
	}
	if b.loading() {
		b.resetScratch(ready)
		var layers []device.Linear
		for expert := range slices.Chunk(ready, len(experts[0])) {
			layers = append(layers, b.join(a, expert))
		}
		w, b.err = b.d.LoadExperts(layers)
		b.loaded(w, parts...)
	}
	return w
}

// unify counts the parts of one weight, and makes them ready to be read. If they differ, all get a format that holds each
// exactly. That is float32 for dense ones, and otherwise at worst the input's type, to which a device may round a quantised weight anyway.
func (b *builder) unify(parts []linear) []linear {
	if b.err != nil {
		return parts
	}
	format, dense, someQuantized := parts[0].matrix.Format, device.F32, slices.ContainsFunc(parts, linear.quantized)
	if someQuantized {
		dense = b.input
	}
	for _, part := range parts {
		format = quant.Common(format, part.matrix.Format, dense)
	}
	ready := slices.Clone(parts)
	for i, part := range parts {
		if !someQuantized && part.matrix.Format == format {
			b.held.weights += part.outputCount() * part.inputCount()
			continue
		}
		bytes := format.Bytes(part.outputCount(), part.inputCount())
		b.found.add(part.matrix, -1)
		b.found.quantized += bytes
		b.held.quantized += bytes
		if !b.loading() || b.ckpt.Assumed() {
			ready[i].matrix.Format = format
		} else {
			prepared, err := quant.Prepare(part.matrix)
			b.refuse(err)
			ready[i].matrix = quant.Convert(prepared, format)
		}
	}
	return ready
}

// refuse records that the checkpoint's values are unusable, which no restart can mend.
func (b *builder) refuse(err error) {
	if err != nil && b.err == nil {
		b.err = permanent.Usage(err)
	}
}

// loadFloats copies values to a new tensor on the device.
func (b *builder) loadFloats(rows int, values []float32) (t device.Tensor) {
	if b.loading() {
		t, b.err = b.d.Alloc(device.Padded(device.F32, rows, len(values)/rows))
	}
	if b.loading() {
		b.d.Write(t, device.Raw(values))
		b.weightBytes += t.Bytes()
	}
	return t
}

// loaded counts a weight, and releases the parts that it came from.
func (b *builder) loaded(w device.Weight, parts ...linear) {
	if b.err == nil {
		b.weightBytes += w.Bytes()
	}
	b.release(parts...)
}

// release refuses parts if reading them met a fault, and gives back their pages of the checkpoint.
func (b *builder) release(parts ...linear) {
	for _, part := range parts {
		if b.ckpt.Assumed() {
			break
		}
		b.refuse(quant.Fault(part.matrix))
		for _, t := range quant.Memory(part.matrix) {
			b.ckpt.Release(t)
		}
	}
}

// resetScratch empties the scratch memory, and makes room in it for those of the parts that are transposed.
func (b *builder) resetScratch(parts []linear) {
	bytes := 0
	for _, part := range parts {
		if part.transposed {
			bytes += part.matrix.Format.Bytes(part.outputCount(), part.matrix.Rows)
		}
	}
	b.scratch = slices.Grow(b.scratch[:0], bytes)
}

// join stacks parts into one layer. If they are transposed, it is valid until resetScratch.
func (b *builder) join(a device.Activation, parts []linear) device.Linear {
	joined := device.Linear{Activation: a, Input: b.input}
	for _, part := range parts {
		if b.ckpt.Assumed() {
			joined.Parts = append(joined.Parts, b.noise(part))
			joined.Bias = append(joined.Bias, make([]float32, part.bias.Cols)...)
			continue
		}
		matrix := part.matrix
		if part.transposed {
			matrix = device.DenseMatrix(b.transposed(part))
		}
		joined.Parts = append(joined.Parts, matrix)
		joined.Bias = append(joined.Bias, b.widen(part.bias)...)
	}
	return joined
}

// transposed appends a transposed layer's matrix to the scratch memory, with a row for each output.
func (b *builder) transposed(l linear) device.Tensor {
	src, step := l.matrix.Data, 1
	if l.spaced {
		step = 2
	}
	shape := device.Dense(src.Type, l.outputCount(), src.Rows)
	start := len(b.scratch)
	b.scratch = b.scratch[:start+shape.Bytes()]
	dst := device.HostTensor(shape, b.scratch[start:])
	if shape.Type == device.F32 {
		transpose[uint32](dst, src, step)
	} else {
		transpose[uint16](dst, src, step)
	}
	return dst
}

// transpose takes every step-th column of src. It reads a few rows at a time, so that it writes whole cache lines.
func transpose[T uint16 | uint32](dst, src device.Tensor, step int) {
	out := device.View[T](dst.Mem.(device.HostMemory))
	var rows [16][]T
	for first := 0; first < src.Rows; first += len(rows) {
		band := rows[:min(len(rows), src.Rows-first)]
		for i := range band {
			band[i] = device.View[T](src.Row(first + i))
		}
		for col := range dst.Rows {
			line := out[col*dst.Stride+first:][:len(band)]
			for i, row := range band {
				line[i] = row[col*step]
			}
		}
	}
}

// widen returns a host tensor's elements. The zero Tensor has none, and those of an assumed checkpoint are ones.
func (b *builder) widen(t device.Tensor) []float32 {
	if b.ckpt.Assumed() {
		return slices.Repeat([]float32{1}, t.Rows*t.Cols)
	}
	values := make([]float32, t.Rows*t.Cols)
	for r := range t.Rows {
		device.Widen(values[r*t.Cols:], t.Row(r), t.Type)
	}
	return values
}
