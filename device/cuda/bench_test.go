//go:build cuda

package cuda

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
)

// These benchmarks mean something only on a GPU. All but that of experts have the shape of Llama 3.1 8B.
var (
	benchHeads  = device.Heads{Count: 32, Group: 4, Dim: 128}
	benchLimits = Options{MaxRows: 8192, MaxDraws: 256, MaxContext: 32768}
)

// random is a host matrix of normally distributed values.
func random(t device.DType, rows, cols int, deviation float32) device.Tensor {
	values := make([]float32, rows*cols)
	for i := range values {
		values[i] = deviation * float32(rand.NormFloat64())
	}
	s := device.Dense(t, rows, cols)
	data := make([]byte, s.Bytes())
	device.Narrow(data, values, t)
	return device.HostTensor(s, data)
}

// normal is such a matrix on the GPU.
func normal(b *testing.B, d *Device, t device.DType, rows, cols int, deviation float32) device.Tensor {
	tensor := alloc(b, d, device.Padded(t, rows, cols))
	d.Write(tensor, random(t, rows, cols, deviation).Mem.(device.HostMemory))
	return tensor
}

func randomLinear(outputs, inputs int, a device.Activation) device.Linear {
	l := device.DenseLinear(random(device.BF16, outputs, inputs, 1))
	l.Activation = a
	if a.Gated() {
		l.Parts = append(l.Parts, device.DenseMatrix(random(device.BF16, outputs, inputs, 1)))
	}
	return l
}

// repeat times b.N ops, up to the end of the last on the GPU.
func repeat(b *testing.B, d *Device, op func(i int)) {
	noError(b, device.Sync(d))
	b.ResetTimer()
	for i := range b.N {
		op(i)
	}
	noError(b, device.Sync(d))
	b.StopTimer()
}

func BenchmarkAttention(b *testing.B) { benchmarkAttention(b, false) }

func BenchmarkAttentionFP8(b *testing.B) { benchmarkAttention(b, true) }

// benchmarkAttention times one layer. Its bytes are those of the keys and values.
// It cycles through more layers than the L2 cache holds, as a model does.
func benchmarkAttention(b *testing.B, fp8 bool) {
	for _, c := range []struct{ seqs, rows, context int }{
		{1, 1, 1500}, {1, 1, 32768}, {32, 1, 1500}, {256, 1, 1500}, {8, 1000, 1000}, {1, 8192, 8192},
	} {
		b.Run(fmt.Sprintf("seqs=%d/rows=%d/context=%d", c.seqs, c.rows, c.context), func(b *testing.B) {
			d, each := open(b, benchLimits), intmath.CeilDiv(c.context, kernels.Page)
			spec := device.CacheSpec{Layers: 1, Heads: benchHeads, FP8: fp8}
			layerBytes := c.seqs * each * d.PageBytes(spec)
			spec.Layers = intmath.CeilDiv(256<<20, layerBytes)
			kv, err := d.NewCache(spec, c.seqs*each)
			noError(b, err)
			d.fill(kv.(*cache).data.Mem.(*memory), 0x35)

			batch, pages := &device.Batch{Tokens: make([]int32, c.seqs*c.rows)}, make([]int32, c.seqs*each)
			for i, page := range rand.Perm(len(pages)) {
				pages[i] = int32(page)
			}
			for i := range c.seqs {
				batch.Spans = append(batch.Spans, device.Span{Row: i * c.rows, Count: c.rows, Position: c.context - c.rows, Pages: device.PageTable{pages[i*each:]}})
			}
			qkv := normal(b, d, device.F32, len(batch.Tokens), benchHeads.QKVCols(), 1)
			dst := alloc(b, d, device.Padded(device.BF16, qkv.Rows, benchHeads.Count*benchHeads.Dim))
			d.Stage(batch)
			b.SetBytes(int64(layerBytes))
			repeat(b, d, func(i int) { d.Attention(dst, qkv, kv, i%spec.Layers, device.Scoring{}) })
			pairs := float64(qkv.Rows) * (float64(c.context) - float64(c.rows-1)/2)
			b.ReportMetric(4*pairs*float64(dst.Cols)*float64(b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
		})
	}
}

// BenchmarkMatMul times the gated GEMM of the MLP, whose matrix is several times the L2 cache.
func BenchmarkMatMul(b *testing.B) {
	const hidden, width = 4096, 14336
	l := randomLinear(width, hidden, device.GatedSiLU)
	for _, rows := range []int{1, kernels.GemvRows, kernels.GemvRows + 1, 256, 8192} {
		b.Run(fmt.Sprint("rows=", rows), func(b *testing.B) {
			d := open(b, benchLimits)
			w, err := d.Load(l)
			noError(b, err)
			dst := alloc(b, d, device.Padded(device.BF16, rows, width))
			x := normal(b, d, device.BF16, rows, hidden, 1)
			b.SetBytes(int64(w.Bytes()))
			repeat(b, d, func(int) { d.MatMul(dst, x, w) })
			b.ReportMetric(float64(rows*w.Bytes())*float64(b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
		})
	}
}

// BenchmarkExperts times one layer of Qwen3-30B-A3B, from routing to combining. Its bytes
// are those of the experts that the rows choose. It cycles through routings, as layers do.
func BenchmarkExperts(b *testing.B) {
	const hidden, width, routings = 2048, 768, 16
	spec := device.RouterSpec{Experts: 128, Chosen: 8, Renormalize: true, MaxRows: benchLimits.MaxRows}
	for _, rows := range []int{1, 32, 256, 1024, 8192} {
		b.Run(fmt.Sprint("rows=", rows), func(b *testing.B) {
			d := open(b, benchLimits)
			load := func(l device.Linear) device.Weight {
				w, err := d.LoadExperts(slices.Repeat([]device.Linear{l}, spec.Experts))
				noError(b, err)
				return w
			}
			gateUp, down := load(randomLinear(width, hidden, device.GatedSiLU)), load(randomLinear(hidden, width, device.Identity))
			r, err := d.NewRouter(spec)
			noError(b, err)
			slots := rows * spec.Chosen
			logits := normal(b, d, device.F32, routings*rows, spec.Experts, 1)
			x := normal(b, d, device.BF16, rows, hidden, 1)
			gated := alloc(b, d, device.Padded(device.BF16, slots, width))
			products := alloc(b, d, device.Padded(device.F32, slots, hidden))
			dst := alloc(b, d, device.Padded(device.F32, rows, hidden))

			each := float64(gateUp.Bytes()+down.Bytes()) / float64(spec.Experts)
			used := float64(spec.Experts) * (1 - math.Pow(1-float64(spec.Chosen)/float64(spec.Experts), float64(rows)))
			b.SetBytes(int64(used * each))
			repeat(b, d, func(i int) {
				d.Route(r, logits.RowRange(i%routings*rows, (i%routings+1)*rows), device.PerExpert{})
				d.MatMulExperts(gated, x, gateUp, r)
				d.MatMulExperts(products, gated, down, r)
				d.Combine(dst, products, r)
			})
			// A weight is two bytes, and two operations for each slot.
			b.ReportMetric(float64(slots)*each*float64(b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
		})
	}
}

func BenchmarkSample(b *testing.B) {
	const vocab = 128256
	for _, c := range []struct {
		name string
		device.Sampling
	}{
		{"greedy", device.Sampling{TopP: 1, Logprobs: device.NoLogprobs}},
		{"top-p", device.Sampling{Temperature: 0.6, TopP: 0.9, Logprobs: device.NoLogprobs}},
		{"top-k", device.Sampling{Temperature: 0.7, TopP: 0.8, TopK: 20, Logprobs: device.NoLogprobs}},
		{"top-k-unlisted", device.Sampling{Temperature: 1, TopP: 0.9, TopK: 5000, Logprobs: device.NoLogprobs}},
		{"logprobs", device.Sampling{TopP: 1, Logprobs: device.MaxLogprobs}},
	} {
		for _, rows := range []int{1, 256} {
			b.Run(fmt.Sprintf("%s/rows=%d", c.name, rows), func(b *testing.B) {
				d, batch := open(b, benchLimits), &device.Batch{}
				for i := range rows {
					batch.Draws = append(batch.Draws, device.Draw{Position: i, Sampling: c.Sampling})
				}
				logits, picks := normal(b, d, device.F32, rows, vocab, 3), alloc(b, d, device.PickShape(rows))
				d.Stage(batch)
				repeat(b, d, func(int) { d.Sample(picks, logits, 0) })
			})
		}
	}
}
