//go:build cuda

package cuda

import (
	"math"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

func (d *Device) attentionProbes() []probe {
	// Either device may round queries, keys, values and weights to float16.
	const tolerance = 3e-3
	all := []probe{{name: "attend_plain", tolerance: tolerance, run: func(t *trial) []float32 { return probeAttention(t, 24, 9) }}}
	for _, dim := range []int{32, 64, 128} {
		if k, ok := d.tensorCoreAttention(dim); ok {
			all = append(all, probe{
				name: k.prefill.String() + ", " + k.decode.String() + ", attend_merge", tolerance: tolerance,
				run:    func(t *trial) []float32 { return probeAttention(t, dim, tileRows+3) },
				retire: func() { d.kernels[k.prefill].retired = true },
			})
		}
	}
	return all
}

// cache has three sequences of up to checkRows positions, for heads that start and end inside KV groups.
func (t *trial) cache(dim int) (c device.Cache, pages [3][]int32) {
	spec := device.CacheSpec{Group: 1, Layers: 2, Heads: device.Heads{First: 1, Count: 3, Group: 3, Dim: dim}}
	count := len(pages) * intmath.CeilDiv(checkRows, t.d.PageSize())
	c, err := t.d.NewCache(spec, count)
	t.keep(err)
	for page := range count {
		pages[page%len(pages)] = append(pages[page%len(pages)], int32(count-1-page))
	}
	if t.gpu != nil && err == nil {
		t.gpu.fill(c.(*cache).data.Mem.(*memory), 0xff) // NaN, which no kernel may pick up
	}
	return c, pages
}

// extend stages counts[i] rows of sequence i from positions[i] on, and stores them in layer 1.
func (t *trial) extend(c device.Cache, pages [3][]int32, positions, counts [3]int, n device.HeadNorm) (qkv device.Tensor) {
	if t.err != nil {
		return qkv
	}
	b := &device.Batch{}
	for i, count := range counts {
		b.Spans = append(b.Spans, device.Span{Row: len(b.Tokens), Count: count, Position: positions[i], Pages: device.PageTable{1: pages[i]}, Bidirectional: count > tileRows && positions[i] > 0})
		b.Tokens = append(b.Tokens, make([]int32, count)...)
	}
	heads := c.Spec().Heads
	host := t.random(device.F32, device.F32, len(b.Tokens), heads.QKVCols())
	// Large queries make the weights uneven, so that a key in the wrong place shows.
	for r := range host.Rows {
		queries := device.View[float32](host.Row(r))[:heads.Count*heads.Dim]
		for i := range queries {
			queries[i] *= 6
		}
	}
	spec := device.RotarySpec{Scale: 1.05, Interleaved: positions[1] == 15}
	for i := range heads.Dim/2 - 2 {
		spec.InvFreq = append(spec.InvFreq, float32(math.Pow(1000, -2*float64(i)/float64(heads.Dim))))
	}
	rotation, err := t.d.NewRotary(spec)
	t.keep(err)
	if qkv = t.upload(host); t.err == nil {
		t.d.Stage(b)
		t.d.RoPE(qkv, c, 1, n, rotation)
	}
	return qkv
}

func probeRoPE(t *trial) []float32 {
	c, pages := t.cache(72)
	n := device.HeadNorm{Query: t.floats(1, 72), Key: t.floats(1, 72), Eps: 0.01}
	qkv := t.extend(c, pages, [3]int{0, 15, 250}, [3]int{2, 3, 1}, n)
	if t.err != nil {
		return nil
	}
	return t.download(qkv)
}

// probeAttention mixes a row long enough to be split, a short one, and a span of so many rows.
func probeAttention(t *trial, dim, rows int) (results []float32) {
	c, pages := t.cache(dim)
	before := [3]int{220, 4, 13}
	t.extend(c, pages, [3]int{}, before, device.HeadNorm{})
	qkv := t.extend(c, pages, before, [3]int{1, 1, rows}, device.HeadNorm{})
	dst := t.output(device.F32, qkv.Rows, 3*dim)
	scorings := []device.Scoring{{Window: 19}, {Scale: 0.1}}
	if _, fast := attentionKernels[dim]; !fast {
		scorings = append(scorings, device.Scoring{SoftCap: 2, Sinks: t.floats(1, 3)})
	}
	if t.err != nil {
		return nil
	}
	// A window has both edges, and so stands for the causal mask too.
	for _, m := range scorings {
		t.d.Attention(dst, qkv, c, 1, m)
		results = append(results, t.download(dst)...)
	}
	return results
}
