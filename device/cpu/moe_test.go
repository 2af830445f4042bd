package cpu

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/opcheck"
)

// BenchmarkExperts runs a layer as wide as Qwen3.5-35B-A3B's, with half its experts. Its bytes are
// those of the experts that some row chose. One row of BenchmarkMatMul shows what memory can give.
func BenchmarkExperts(b *testing.B) {
	const experts, chosen, hidden, width, mostRows = 128, 8, 2048, 512, 512
	for name, f := range map[string]device.Format{
		"bf16":  {Type: device.BF16},
		"int8":  {Code: device.Int8, Scale: device.F32, Inputs: device.Int8},
		"mxfp4": {Code: device.FP4, Group: 32, Scale: device.E8M0},
	} {
		b.Run(name, func(b *testing.B) {
			d, _ := New(Options{Threads: 2})
			defer d.Close()
			input := d.InputType(device.BF16)
			load := func(a device.Activation, parts, outputs, inputs int) device.Weight {
				s := device.Dense(device.BF16, outputs, inputs)
				m := device.DenseMatrix(device.HostTensor(s, make([]byte, s.Bytes())))
				if f.Quantized() {
					m = opcheck.RandomMatrix(f, outputs, inputs, 1)
				}
				expert := device.Linear{Parts: slices.Repeat([]device.Matrix{m}, parts), Activation: a, Input: input}
				w, _ := d.LoadExperts(slices.Repeat([]device.Linear{expert}, experts))
				return w
			}
			up, down := load(device.GatedSiLU, 2, width, hidden), load(device.Identity, 1, hidden, width)
			alloc := func(t device.DType, rows, cols int) device.Tensor {
				tensor, _ := d.Alloc(device.Padded(t, rows, cols))
				d.Write(tensor, make([]byte, tensor.Bytes()))
				return tensor
			}
			x, inner := alloc(input, mostRows, hidden), alloc(input, mostRows*chosen, width)
			slots, sums := alloc(device.F32, mostRows*chosen, hidden), alloc(device.F32, mostRows, hidden)
			logits, values, rng := alloc(device.F32, 2*mostRows, experts), make([]float32, 2*mostRows*experts), rand.New(rand.NewPCG(1, 2))
			for i := range values {
				values[i] = rng.Float32()
			}
			d.Write(logits, device.Raw(values))
			r, _ := d.NewRouter(device.RouterSpec{Experts: experts, Chosen: chosen, MaxRows: mostRows})

			for _, rows := range []int{1, 32, 64, 128, 256, mostRows} {
				b.Run(fmt.Sprint(rows), func(b *testing.B) {
					read := 0
					for first := 0; b.Loop(); first = (first + rows) % (mostRows + 1) {
						d.Route(r, logits.RowRange(first, first+rows), device.PerExpert{})
						d.MatMulExperts(inner.RowRange(0, rows*chosen), x.RowRange(0, rows), up, r)
						d.MatMulExperts(slots.RowRange(0, rows*chosen), inner.RowRange(0, rows*chosen), down, r)
						d.Combine(sums.RowRange(0, rows), slots.RowRange(0, rows*chosen), r)
						read += len(r.(*router).blocks) * (up.Bytes() + down.Bytes()) / experts
					}
					b.ReportMetric(float64(read)/float64(b.Elapsed()), "GB/s")
					b.ReportMetric(6*float64(rows*chosen*hidden*width)*float64(b.N)/float64(b.Elapsed()), "GFLOP/s")
				})
			}
		})
	}
}
