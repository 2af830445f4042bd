//go:build cuda

package cuda

import (
	"fmt"
	"testing"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

// BenchmarkQuantizedMatMul is BenchmarkMatMul for weight-only products, on both sides of each change of kernel.
// It cycles through more copies of the matrix than the L2 cache holds.
func BenchmarkQuantizedMatMul(b *testing.B) {
	const hidden, width, copies = 4096, 14336, 4
	for _, f := range []device.Format{
		{Code: device.Int8, Scale: device.BF16}, {Code: device.FP8, Group: 128, Scale: device.F32},
		int4Groups, {Code: device.FP4, Group: 16, Scale: device.E4M3},
	} {
		half := opcheck.RandomMatrix(f, width, hidden, 1)
		for _, rows := range []int{1, kernels.GemvRows, kernels.GemvRows + 1, kernels.GemmRows, gemmMostRows, gemmMostRows + 1, 8192} {
			b.Run(fmt.Sprintf("%s/rows=%d", f.Code, rows), func(b *testing.B) {
				d := open(b, benchLimits)
				var weights [copies]device.Weight
				for i := range weights {
					w, err := d.Load(device.Linear{Parts: []device.Matrix{half, half}, Activation: device.GatedSiLU, Input: device.BF16})
					noError(b, err)
					weights[i] = w
				}
				dst, x := alloc(b, d, device.Padded(device.BF16, rows, width)), normal(b, d, device.BF16, rows, hidden, 1)
				b.SetBytes(int64(weights[0].Bytes()))
				repeat(b, d, func(i int) { d.MatMul(dst, x, weights[i%copies]) })
				b.ReportMetric(4*float64(rows)*width*hidden*float64(b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
			})
		}
	}
}
