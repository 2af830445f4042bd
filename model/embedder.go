package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// Embedder is one rank's shard of a model that turns whole sequences into vectors.
type Embedder struct {
	trunk
	batch  device.Batch
	pages  []int32 // all of the cache's
	pooled device.Tensor
}

// LoadEmbedder copies this rank's shard of the weights to the device, and allocates
// all that passes of o.MaxRows tokens in o.MaxDraws sequences need. Every rank calls it.
func LoadEmbedder(s *Stored, d device.Device, g collective.Group, o Options) (*Embedder, error) {
	l := newLoader(s, d, g, o)
	m := &Embedder{trunk: l.trunk(), pooled: l.local(device.F32, o.MaxDraws, s.Hidden)}
	m.drawnX, m.drawnAtt = m.pooled, l.local(l.input, o.MaxDraws, m.attended.input.Cols)
	m.embedding = l.ownEmbedding(m.vocab)
	if m.weight = l.loaded; l.err != nil {
		return nil, l.err
	}
	m.norms[len(m.norms)-1].Replace = true // so that x holds the result in float32

	// No sequence continues, so each layer may overwrite the keys and values of the one before.
	m.spec.Layers = 1
	m.pages = make([]int32, o.MaxRows/d.PageSize()+o.MaxDraws)
	for i := range m.pages {
		m.pages[i] = int32(i)
	}
	m.cache, l.err = d.NewCache(m.spec, len(m.pages))
	return m, l.err
}

// Embed enqueues a pass over sequences that passed CheckTokens, on every rank alike.
// It returns the tensor that will hold a row for each, until the next pass.
func (m *Embedder) Embed(seqs [][]int32, pooling device.Pooling) device.Tensor {
	b, pages, size := &m.batch, m.pages, m.d.PageSize()
	b.Tokens, b.Spans, b.Draws = b.Tokens[:0], b.Spans[:0], b.Draws[:0]
	for _, tokens := range seqs {
		n := (len(tokens) + size - 1) / size
		b.Spans = append(b.Spans, device.Span{Row: len(b.Tokens), Count: len(tokens), Pages: device.PageTable{pages[:n]}, Bidirectional: m.bidirectional})
		b.Tokens, pages = append(b.Tokens, tokens...), pages[n:]
	}
	rows, pooled := len(b.Tokens), m.pooled.RowRange(0, len(seqs))

	// If one row stands for each sequence, the last layer drops the others, and leaves that one in pooled.
	drawn := len(seqs) < rows && (pooling == device.PoolFirst || pooling == device.PoolLast)
	for i := 0; drawn && i < len(seqs); i++ {
		draw := device.Draw{Row: b.Spans[i].Row}
		if pooling == device.PoolLast {
			draw.Row += b.Spans[i].Count - 1
		}
		b.Draws = append(b.Draws, draw)
	}
	m.d.Stage(b)
	if drawn {
		m.forward(rows, len(seqs), device.Tensor{})
	} else if m.forward(rows, rows, device.Tensor{}).Rows > 0 {
		m.d.Pool(pooled, m.x.RowRange(0, rows), pooling)
	}
	return pooled
}
