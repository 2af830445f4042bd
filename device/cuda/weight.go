//go:build cuda

package cuda

import (
	"cmp"
	"fmt"
	"runtime"
	"sync"

	"lockstep/device"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

const (
	// weightAlign, in elements, keeps every row at a multiple of 16 bytes, which cuBLAS's fast kernels need.
	weightAlign = 8
	// sumRows is the most rows of a GEMM that wait in float32 for their bias and activation.
	sumRows = 2048

	// One thread reads a mapped checkpoint several times slower than the link takes it.
	copyThreads = 8
	copyGrain   = 256 << 10 // bytes, the least that is worth a thread
)

// weight is a row-major matrix. A gated one holds all its gates and then all its
// ups. That of an MoE layer holds such a matrix for each expert in turn.
type weight struct {
	device.Tensor               // of a quantised weight, only its extent and the type of its inputs
	quantized     *quantized    // or nil
	fp8           *fp8Weight    // or nil, if it takes no FP8 products
	reader        device.Weight // the Linear's
	bias          device.Tensor // or the zero Tensor
	activation    device.Activation
	outputs       int
	experts       int // 0 outside an MoE layer
}

func (w *weight) Bytes() int {
	bytes := w.Tensor.Bytes() + w.bias.Cols*device.F32.Size()
	if q := w.quantized; q != nil {
		bytes += q.codes.Bytes() + q.scaling.Bytes()
	}
	if w.fp8 != nil {
		bytes += w.fp8.scales.Bytes()
	}
	return bytes
}

// shape is that of w's product for so many rows, with a result of a type.
func (w *weight) shape(rows int, result device.DType) tuning.Shape {
	format := device.Format{Type: w.Type}
	if w.quantized != nil {
		format = w.quantized.format
	}
	return tuning.Shape{
		Op: tuning.Product, Size: rows, Format: format, Activation: w.activation, Bias: w.bias.Mem != nil,
		Result: result, OneScale: w.fp8 != nil && w.fp8.factor != 0, Outputs: w.outputs, Inputs: w.Cols, Experts: w.experts,
	}
}

func (w *weight) onlyMultiplies() bool { return w.bias.Mem == nil && w.activation == device.Identity }

// Load implements device.Device.
func (d *Device) Load(l device.Linear) (_ device.Weight, err error) {
	w := &weight{activation: l.Activation, outputs: l.Outputs(), reader: l.Reader}
	gated := l.Activation.Gated()
	must(!gated || len(l.Parts) == 2 && l.Parts[0].Rows == w.outputs, "Load")
	if err = d.loadMatrix(w, l.Input, l.Parts); err != nil {
		return nil, err
	}
	if err = d.loadBias(w, l.Bias); err != nil {
		return nil, err
	}
	if w.quantized != nil {
		if err = d.reserveScratch(w); err != nil {
			return nil, err
		}
		if err = d.prepareFP8(w, l.Parts); err != nil {
			return nil, err
		}
	}
	// Other sums wait in the GEMM's own destination, which is float32.
	if gated || w.Type != device.F32 && !w.onlyMultiplies() {
		err = d.reserveSums(w)
	}
	return w, cmp.Or(err, d.equipLanes())
}

// sumsFor views the sums for so many rows of w's product. Those of a gated one are rounded if its result is BF16.
func (d *Device) sumsFor(dst device.Tensor, w *weight, rows int) device.Tensor {
	sums := d.sums.RowRange(0, rows).ColRange(0, w.Rows)
	if dst.Type == device.BF16 && w.activation.Gated() {
		sums.Type = device.BF16
	}
	return sums
}

// reserveSums makes the sums wide enough for w.
func (d *Device) reserveSums(w *weight) (err error) {
	if w.Rows > d.sums.Cols {
		rows := intmath.RoundUp(min(d.options.MaxRows, sumRows), rowAlign)
		d.sums, err = d.reserve(device.Dense(device.F32, rows, intmath.RoundUp(w.Rows, weightAlign)))
	}
	return err
}

// LoadExperts implements device.Device.
func (d *Device) LoadExperts(experts []device.Linear) (device.Weight, error) {
	w := &weight{activation: experts[0].Activation, outputs: experts[0].Outputs(), experts: len(experts)}
	var parts []device.Matrix
	var biases []float32
	for _, l := range experts {
		must(l.Outputs() == w.outputs && l.Activation == w.activation && w.finishesInTile(), "LoadExperts")
		parts, biases = append(parts, l.Parts...), append(biases, l.Bias...)
	}
	if len(biases) > 0 || w.activation.Gated() && w.activation != device.GatedSiLU {
		if err := d.checkFeature(opcheck.ExpertsFeature(cmp.Or(experts[0].Input, d.InputType(parts[0].Format.Type)))); err != nil {
			return nil, err
		}
	}
	if err := d.loadMatrix(w, experts[0].Input, parts); err != nil {
		return nil, err
	}
	return w, cmp.Or(d.loadBias(w, biases), d.reserveSlots(w))
}

// loadBias gives w a bias for each row of its matrix, unless there are none.
func (d *Device) loadBias(w *weight, biases []float32) (err error) {
	if len(biases) > 0 {
		must(len(biases) == w.Rows, "Load")
		w.bias, err = d.floats(biases)
	}
	return err
}

// loadMatrix gives w the matrix that the parts make. input is the type of the x that a quantised one will meet.
func (d *Device) loadMatrix(w *weight, input device.DType, parts []device.Matrix) (err error) {
	first := parts[0]
	for _, part := range parts {
		if part.Cols != first.Cols {
			return fmt.Errorf("cannot join a matrix of %d columns with one of %d", first.Cols, part.Cols)
		}
		if part.Format != first.Format && (part.Format.Quantized() || first.Format.Quantized()) {
			return fmt.Errorf("cannot join a matrix of %s with one of %s", first.Format, part.Format)
		}
	}
	if !first.Format.Quantized() {
		w.Tensor, err = d.stack(parts...)
		return err
	}
	input = cmp.Or(input, device.F32)
	if err := d.checkFeature(opcheck.WeightFeature(first.Format.Code, input)); err != nil {
		return err
	}
	if w.quantized, err = d.stackQuantized(parts); err == nil {
		w.Shape = device.Shape{Type: input, Rows: w.quantized.codes.Rows, Cols: first.Cols}
	}
	return err
}

// floats copies values to a row on the GPU.
func (d *Device) floats(values []float32) (device.Tensor, error) {
	t, err := d.reserve(device.Dense(device.F32, 1, len(values)))
	if err == nil {
		d.Write(t, device.Raw(values))
	}
	return t, err
}

// stack copies dense parts into one matrix on the GPU.
func (d *Device) stack(parts ...device.Matrix) (device.Tensor, error) {
	first := parts[0]
	s := device.Shape{Type: d.WeightType(first.Format.Type), Cols: first.Cols, Stride: intmath.RoundUp(first.Cols, weightAlign)}
	for _, part := range parts {
		if d.WeightType(part.Format.Type) != s.Type {
			return device.Tensor{}, mixedTypes(first.Format.Type, part.Format.Type)
		}
		s.Rows += part.Rows
	}
	t, err := d.reserve(s)
	if err != nil {
		return t, err
	}
	row := 0
	for _, src := range parts {
		if rows := t.RowRange(row, row+src.Rows); src.Overlapping.Type == t.Type {
			d.copyOverlapping(rows, src.Overlapping)
		} else {
			d.inParts(rows, func(dst device.Tensor, r, c int, pinned []byte) {
				pack(pinned, dst.Type, src.RowRange(r, r+dst.Rows).ColRange(c, c+dst.Cols))
				d.send(dst, pinned)
			})
		}
		row += src.Rows
	}
	return t, d.err
}

func mixedTypes(a, b device.DType) error {
	return fmt.Errorf("the checkpoint's matrices are not all of one type, and a GPU cannot multiply %s with %s; use --dtype float32, or save it in one type", a, b)
}

// pack copies a host matrix into dst without gaps. t is src's type, or F32 to widen it.
func pack(dst []byte, t device.DType, src device.Matrix) {
	width := src.Cols * t.Size()
	inThreads(src.Rows, len(dst), func(lo, hi int) {
		for r := lo; r < hi; r++ {
			if row := dst[r*width:][:width]; t == src.Format.Type {
				copy(row, src.Data.Row(r))
			} else {
				src.RowRange(r, r+1).Dequantize(device.View[float32](row))
			}
		}
	})
}

// inThreads shares the copying of some rows, of so many bytes in all, among threads.
func inThreads(rows, bytes int, copyRange func(lo, hi int)) {
	each := intmath.CeilDiv(rows, min(runtime.GOMAXPROCS(0), copyThreads, intmath.CeilDiv(bytes, copyGrain)))
	var threads sync.WaitGroup
	for first := 0; first < rows; first += each {
		threads.Go(func() { copyRange(first, min(first+each, rows)) })
	}
	threads.Wait()
}
