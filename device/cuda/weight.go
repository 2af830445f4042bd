//go:build cuda

package cuda

import (
	"fmt"
	"runtime"
	"sync"

	"lockstep/device"
	"lockstep/device/internal/intmath"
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
	device.Tensor
	bias       device.Tensor // or the zero Tensor
	activation device.Activation
	outputs    int
	experts    int // 0 outside an MoE layer
}

func (w *weight) Bytes() int { return w.Tensor.Bytes() + w.bias.Cols*device.F32.Size() }

func (w *weight) onlyMultiplies() bool { return w.bias.Mem == nil && w.activation == device.Identity }

// Load implements device.Device.
func (d *Device) Load(l device.Linear) (_ device.Weight, err error) {
	w := &weight{activation: l.Activation, outputs: l.Outputs()}
	gated := l.Activation.Gated()
	must(!gated || len(l.Parts) == 2 && l.Parts[0].Rows == w.outputs, "Load")
	if w.Tensor, err = d.stack(l.Parts...); err != nil {
		return nil, err
	}
	if len(l.Bias) > 0 {
		must(len(l.Bias) == w.Rows, "Load")
		if w.bias, err = d.floats(l.Bias); err != nil {
			return nil, err
		}
	}
	// Other sums wait in the GEMM's own destination, which is float32.
	if (gated || w.Type != device.F32 && !w.onlyMultiplies()) && w.Rows > d.sums.Cols {
		// A narrower one stays allocated, since a recorded pass may use it.
		d.sums, err = d.reserve(device.Dense(device.F32, min(d.options.MaxRows, sumRows), intmath.RoundUp(w.Rows, weightAlign)))
	}
	return w, err
}

// LoadExperts implements device.Device.
func (d *Device) LoadExperts(experts []device.Linear) (_ device.Weight, err error) {
	w := &weight{activation: experts[0].Activation, outputs: experts[0].Outputs(), experts: len(experts)}
	var parts []device.Matrix
	for _, l := range experts {
		must(len(l.Bias) == 0 && l.Outputs() == w.outputs && l.Activation == w.activation &&
			(l.Activation == device.Identity || l.Activation == device.GatedSiLU), "LoadExperts")
		parts = append(parts, l.Parts...)
	}
	w.Tensor, err = d.stack(parts...)
	return w, err
}

// floats copies values to a row on the GPU.
func (d *Device) floats(values []float32) (device.Tensor, error) {
	t, err := d.reserve(device.Dense(device.F32, 1, len(values)))
	if err == nil {
		d.Write(t, device.Raw(values))
	}
	return t, err
}

// stack copies the parts into one matrix on the GPU, which is dense.
func (d *Device) stack(parts ...device.Matrix) (device.Tensor, error) {
	first := parts[0]
	s := device.Shape{Type: d.WeightType(first.Format.Type), Cols: first.Cols, Stride: intmath.RoundUp(first.Cols, weightAlign)}
	for _, part := range parts {
		if part.Cols != first.Cols {
			return device.Tensor{}, fmt.Errorf("cannot join a matrix of %d columns with one of %d", first.Cols, part.Cols)
		}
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
		d.inParts(t.RowRange(row, row+src.Rows), func(dst device.Tensor, r, c int, pinned []byte) {
			pack(pinned, dst.Type, src.RowRange(r, r+dst.Rows).ColRange(c, c+dst.Cols))
			d.send(dst, pinned)
		})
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
	each := intmath.CeilDiv(src.Rows, min(runtime.GOMAXPROCS(0), copyThreads, intmath.CeilDiv(len(dst), copyGrain)))
	var threads sync.WaitGroup
	for first := 0; first < src.Rows; first += each {
		threads.Go(func() {
			for r := first; r < min(first+each, src.Rows); r++ {
				if row := dst[r*width:][:width]; t == src.Format.Type {
					copy(row, src.Data.Row(r))
				} else {
					src.RowRange(r, r+1).Dequantize(device.View[float32](row))
				}
			}
		})
	}
	threads.Wait()
}
