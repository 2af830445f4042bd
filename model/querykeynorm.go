package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// queryKeyNorm makes queries and keys that are normalised over all heads together, as OLMo's are. The ranks share
// the product and gather it. Each then normalises whole rows, so no sum depends on the split, and keeps its own heads.
type queryKeyNorm struct {
	weights    []stacked
	query, key device.Norm
	*queryKeyBuffers
}

// queryKeyBuffers have rows of all queries and then all keys.
type queryKeyBuffers struct {
	cols             partition
	gathered, normed device.Tensor
}

func (b *builder) queryKeyNorm(in string, spec attentionSpec, q, k linear) *queryKeyNorm {
	qWidth, kWidth := b.Heads*spec.kv.Dim, spec.kv.Heads*spec.kv.Dim
	type key struct{ KVShape }
	n := &queryKeyNorm{
		query: device.Norm{Gain: b.gain(in+spec.qNorm+".weight", qWidth, spec.headNorm), Eps: b.NormEps},
		key:   device.Norm{Gain: b.gain(in+spec.kNorm+".weight", kWidth, spec.headNorm), Eps: b.NormEps},
		queryKeyBuffers: once(b, key{spec.kv}, func() *queryKeyBuffers {
			return &queryKeyBuffers{
				cols:     b.divide(qWidth+kWidth, spec.kv.Dim),
				gathered: b.groupBuffer(device.Padded(device.F32, b.MaxRows, qWidth+kWidth), collective.Gathered),
				normed:   b.buffer(device.F32, b.MaxRows, qWidth+kWidth),
			}
		}),
	}
	var parts []linear
	if n.cols.lo < qWidth {
		parts = append(parts, q.outputs(n.cols.lo, min(n.cols.hi, qWidth)))
	}
	if n.cols.hi > qWidth {
		parts = append(parts, k.outputs(max(n.cols.lo-qWidth, 0), n.cols.hi-qWidth))
	}
	n.weights = b.loadStacked(parts...)
	return n
}

// forward fills the queries and keys of qkv, which has these heads.
func (n *queryKeyNorm) forward(p *pass, qkv, x device.Tensor, heads device.Heads) {
	gathered, normed := n.gathered.RowRange(0, x.Rows), n.normed.RowRange(0, x.Rows)
	p.multiplyStacked(gathered.ColRange(n.cols.lo, n.cols.hi), x, n.weights)
	p.g.AllGather(gathered, n.cols.counts)

	// keep normalises the columns from start on, and copies count heads of them to dst.
	keep := func(dst device.Tensor, norm device.Norm, start, first, count int) {
		whole := normed.ColRange(start, start+norm.Gain.Cols)
		p.d.AddNorm(whole, gathered.ColRange(start, start+whole.Cols), device.Tensor{}, norm)
		mine := whole.ColRange(first*heads.Dim, (first+count)*heads.Dim)
		p.d.Elementwise(dst.ColRange(0, mine.Cols), mine, device.Tensor{}, device.Scaled, 1)
	}
	firstKV, kvHeads := heads.KV()
	keep(qkv, n.query, 0, heads.First, heads.Count)
	keep(qkv.ColRange(heads.Count*heads.Dim, qkv.Cols), n.key, n.query.Gain.Cols, firstKV, kvHeads)
}
