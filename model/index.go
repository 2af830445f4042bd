package model

import (
	"cmp"
	"fmt"

	"lockstep/device"
)

// Index describes how sparse attention chooses its positions. It is zero in a model that attends to all.
type Index struct {
	Heads  int `json:"indexer_n_heads"`
	Dim    int `json:"indexer_head_dim"`
	Budget int `json:"indexer_budget"` // of positions
}

// readIndex sets c.Index, once c.RoPE is known. heads is the family's default.
func (f *configFile) readIndex(c *Config, heads int) error {
	n := &c.Index
	*n = Index{Heads: heads, Dim: 256, Budget: 2048}
	if err := cmp.Or(
		f.decode(n), f.refuseUnless("indexer_kv_heads", "1"), f.refuseUnless("indexer_compress_ratio", fmt.Sprint(device.IndexBlock)),
		f.checkSize("indexer_n_heads", n.Heads, device.MaxIndexHeads), f.checkSize("indexer_head_dim", n.Dim, device.MaxIndexDim),
		f.checkSize("indexer_budget", n.Budget, maxDimension),
	); err != nil {
		return err
	}
	if n.Budget%device.IndexBlock != 0 {
		return fmt.Errorf("indexer_budget is %d, and must be a multiple of %d", n.Budget, device.IndexBlock)
	}
	if n.Dim%device.IndexDimStep != 0 {
		return fmt.Errorf("indexer_head_dim is %d, and must be a multiple of %d", n.Dim, device.IndexDimStep)
	}
	if rotated := c.RoPE.width(c.HeadDim); n.Dim < rotated {
		return fmt.Errorf("indexer_head_dim is %d, and must hold the %d dimensions that are rotated", n.Dim, rotated)
	}
	return nil
}

// indexer chooses the positions that each row attends to. Every rank does all of it.
type indexer struct {
	weight device.Weight
	spec   device.Indexer
	*indexBuffers
}

type indexBuffers struct{ qk, chosen device.Tensor }

// indexer builds the one whose modules' names start with in.
func (b *builder) indexer(in string, rotary device.Rotary) *indexer {
	n, width := b.Index, (b.Index.Heads+1)*b.Index.Dim
	stored := b.findSpared(in+"index_qk_proj", width, b.Hidden, false)
	gain := func(module string) device.Tensor { return b.gain(in+module+".weight", n.Dim, offsetRMSNorm) }
	return &indexer{
		weight: b.load(device.Identity, stored),
		spec: device.Indexer{
			Heads: n.Heads, Budget: n.Budget / device.IndexBlock, Rotary: rotary,
			Norm: device.HeadNorm{Query: gain("q_layernorm"), Key: gain("k_layernorm"), Eps: b.NormEps},
		},
		indexBuffers: once(b, n, func() *indexBuffers {
			return &indexBuffers{b.buffer(device.F32, b.MaxRows, width), b.buffer(device.F32, b.MaxRows, device.ChoiceCols(b.Context))}
		}),
	}
}

// forward stores the index's keys beside the layer's own, and returns the choices.
func (n *indexer) forward(p *pass, x device.Tensor, at cachePlace) device.Tensor {
	qk, chosen := n.qk.RowRange(0, x.Rows), n.chosen.RowRange(0, x.Rows)
	p.d.MatMul(qk, x, n.weight)
	p.d.Index(chosen, qk, p.caches[at.group], at.layer, n.spec)
	return chosen
}
