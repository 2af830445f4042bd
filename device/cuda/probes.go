//go:build cuda

package cuda

import (
	"fmt"
	"slices"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// The staged batch has room for a probe's, whatever the limits in Options.
const (
	checkRows  = 256
	checkDraws = 8
)

// tolerances allow for the order of float32 sums, and for one rounding to the type.
// That of F32 is too tight for a product in TF32.
var tolerances = map[device.DType]float64{device.F32: 2e-5, device.F16: 6e-4, device.BF16: 4e-3}

// probes covers every kernel and every combination of types that d gives cuBLAS.
func (d *Device) probes() []probe {
	exact := tolerances[device.F32]
	all := []probe{
		{name: "copy_rows", run: probeSelect},
		{name: "rope", tolerance: exact, run: probeRoPE},
		{name: "pool", tolerance: exact, run: probePool},
		{name: "sample", tolerance: exact, run: probeSample},
	}
	add := func(name string, out device.DType, run func(*trial) []float32) {
		all = append(all, probe{name: name, tolerance: tolerances[out], run: run})
	}
	types := []device.DType{device.F32, device.F16, device.BF16}
	if d.options.Float32 {
		types = types[:1]
	}
	for _, typ := range types {
		add("embed from "+typ.String(), device.F32, func(t *trial) []float32 { return probeEmbed(t, typ) })
		add("add_norm to "+typ.String(), typ, func(t *trial) []float32 {
			return slices.Concat(probeNorm(t, typ, 136, false), probeNorm(t, typ, 37, true))
		})
		for _, out := range slices.Compact([]device.DType{device.F32, typ}) {
			add(fmt.Sprintf("cublasGemmEx %s to %s", typ, out), out, func(t *trial) []float32 {
				return probeProduct(t, typ, out, 40, device.Identity, false)
			})
		}
		add("activate to "+typ.String(), typ, func(t *trial) []float32 {
			return slices.Concat(
				probeProduct(t, typ, typ, 20, device.GatedSiLU, false), probeProduct(t, typ, typ, 7, device.GatedSiLU, true),
				probeProduct(t, typ, typ, 8, device.GELU, true), probeProduct(t, typ, typ, 7, device.GELUTanh, true),
				probeProduct(t, typ, typ, 8, device.GatedGELUTanh, false))
		})
		if k, ok := gemvKernels[typ]; ok && mayUse(d, k) {
			all = append(all, probe{
				// A gated result multiplies the rounding of two long sums, which tensor cores truncate as they add.
				name: k.String(), tolerance: 10 * exact, retire: func() { d.kernels[k].retired = true },
				run: func(t *trial) []float32 {
					return slices.Concat(
						probeLayer(t, typ, device.F32, kernels.GemvRows, kernels.GemvRound+8, 9, device.GatedSiLU, true),
						probeLayer(t, typ, device.F32, 1, gemvLeast, 17, device.Identity, false),
						probeLayer(t, typ, device.F32, 1, gemvLeast, 5, device.GatedGELUTanh, false))
				},
			})
		}
	}
	return slices.Concat(all, d.attentionProbes(), d.expertProbes(types))
}

// probeSelect copies rows in units of 16 and of 4 bytes, and on the GPU of 2 as well.
func probeSelect(t *trial) (results []float32) {
	t.d.Stage(&device.Batch{Tokens: make([]int32, 5), Draws: []device.Draw{{Row: 1}, {Row: 4}}})
	for _, s := range []device.Shape{{Type: device.F32, Cols: 40}, {Type: device.F32, Cols: 7}, {Type: device.BF16, Cols: 7}} {
		dst := t.output(s.Type, 2, s.Cols)
		src := t.upload(t.random(s.Type, dst.Type, 5, s.Cols))
		if t.err != nil {
			return nil
		}
		t.d.Select(dst, src)
		results = append(results, t.download(dst)...)
	}
	return results
}

func probeEmbed(t *trial, stored device.DType) []float32 {
	w, err := t.d.Load(t.linear(stored, 9, 37, device.Identity))
	t.keep(err)
	dst, prev, positions := t.output(device.F32, 5, 37), t.alloc(device.PickShape(2)), t.floats(7, 37)
	if t.err != nil {
		return nil
	}
	picks := make([]byte, prev.Bytes())
	device.Picks(picks)[1].Token = 13
	t.d.Write(prev, picks)
	t.d.Stage(&device.Batch{Tokens: []int32{9, 10, 18, 19, ^1}, Spans: []device.Span{{Count: 5, Position: 2, Pages: device.PageTable{[]int32{0}}}}})
	t.d.Embed(dst, device.Embedding{Weight: w, First: 10, Scale: 1.5, Positions: positions}, prev)
	return t.download(dst)
}

// probeNorm is the RMS norm, or else the layer norm of a post-norm layer.
func probeNorm(t *trial, out device.DType, cols int, post bool) []float32 {
	dst, x, delta := t.output(out, 3, cols), t.floats(3, cols), t.floats(3, cols)
	n := device.Norm{Gain: t.floats(1, cols), Eps: 0.01, Centered: post, Replace: post}
	if post {
		n.Bias = t.floats(1, cols)
	}
	if t.err != nil {
		return nil
	}
	t.d.AddNorm(dst, x, delta, n)
	return append(t.download(dst), t.download(x)...)
}

// probeProduct has too few inputs for the GEMV kernel.
func probeProduct(t *trial, stored, out device.DType, outputs int, a device.Activation, biased bool) []float32 {
	return probeLayer(t, stored, out, 5, 72, outputs, a, biased)
}

func probeLayer(t *trial, stored, out device.DType, rows, inputs, outputs int, a device.Activation, biased bool) []float32 {
	l := t.linear(stored, outputs, inputs, a)
	if biased {
		l.Bias = device.View[float32](t.random(device.F32, device.F32, 1, outputs*len(l.Parts)).Row(0))
	}
	w, err := t.d.Load(l)
	t.keep(err)
	dst, x := t.output(out, rows, outputs), t.input(stored, rows, inputs)
	if t.err != nil {
		return nil
	}
	t.d.MatMul(dst, x, w)
	return t.download(dst)
}

func probePool(t *trial) (results []float32) {
	pages := make([]int32, 1)
	dst, x := t.output(device.F32, 2, 37), t.floats(12, 37)
	if t.err != nil {
		return nil
	}
	t.d.Stage(&device.Batch{Tokens: make([]int32, 12), Spans: []device.Span{{Count: 11, Pages: device.PageTable{pages}}, {Row: 11, Count: 1, Pages: device.PageTable{pages}}}})
	for _, p := range []device.Pooling{device.PoolMean, device.PoolFirst, device.PoolLast, device.PoolMax} {
		t.d.Pool(dst, x, p)
		results = append(results, t.download(dst)...)
	}
	return results
}

func probeSample(t *trial) (results []float32) {
	const vocab, alternatives = 2200, 3
	edits := []device.LogitAdjustment{{Token: 2150, Count: 2, Bias: 3}, {Token: 5, Count: device.Unseen, Bias: device.Banned}, {Token: 64, Bias: 2}}
	b := &device.Batch{Draws: []device.Draw{
		{Sampling: device.Sampling{TopP: 1}},
		{Sampling: device.Sampling{Temperature: 0.3, TopP: 1, MinP: 0.5}},
		{Sampling: device.Sampling{Temperature: 0.2, TopP: 0.3}},
		{Sampling: device.Sampling{Temperature: 0.1, TopP: 0.8, TopK: 40}},
		{Sampling: device.Sampling{Temperature: 0.05, TopP: 0.9, TopK: 2100}},
		{Sampling: device.Sampling{TopP: 1, Repetition: 1.2, Frequency: 0.1, Presence: 0.2}, Adjustments: edits},
		{Sampling: device.Sampling{Temperature: 1, TopP: 1, TopK: 20}, Adjustments: edits, Mask: []uint64{1 << 5, 0, 0xf << 40}},
		{Given: true, Target: 1234},
	}}
	for i := range b.Draws {
		w := &b.Draws[i]
		w.Position, w.Seed, w.Logprobs = 7*i, 1<<40+uint64(i), alternatives
	}
	b.Tokens = make([]int32, 1)
	logits, picks := t.floats(len(b.Draws), vocab), t.alloc(device.PickShape(len(b.Draws)))
	if t.err != nil {
		return nil
	}
	t.d.Stage(b)
	t.d.Sample(picks, logits, 0)
	for _, pick := range device.Picks(t.bytes(picks)) {
		for _, s := range append([]device.Scored{pick.Scored}, pick.Top[:alternatives]...) {
			results = append(results, float32(s.Token), s.Logprob)
		}
	}
	return results
}
