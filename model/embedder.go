package model

import (
	"slices"

	"lockstep/collective"
	"lockstep/device"
)

// maxPageSize is the largest PageSize of any device.
const maxPageSize = 32

// Embedder is one rank's shard of a model that turns whole sequences into vectors.
type Embedder struct {
	trunk
	bidirectional bool
	headLayers    []headLayer
	batch         device.Batch
	pages         []int32 // all of each cache's
}

// LoadEmbedder copies this rank's shard of the weights to the device, and allocates
// all that passes of o.MaxRows tokens in o.MaxDraws sequences need. Every rank calls it.
func LoadEmbedder(s *Stored, d device.Device, g collective.Group, o Options) (*Embedder, error) {
	if err := s.CheckRanks(g.Size()); err != nil {
		return nil, err
	}
	b := realBuilder(s, d, g, o)
	m := b.embedder()
	return m, b.err
}

func (b *builder) embedder() *Embedder {
	b.embeds = true
	m := &Embedder{trunk: b.trunk(), bidirectional: b.Bidirectional}
	b.loadTable(&m.embedding)
	m.headLayers = b.headLayers(&m.embedding)
	m.norm.Replace = true // so that the residual stream holds the result in float32
	m.weightBytes = b.weightBytes
	if m.stateWidth > 0 {
		m.states = b.buffer(device.F32, b.MaxDraws, m.stateWidth)
	}

	for _, spec := range b.caches {
		// Each sequence may leave most of its last page empty. A device pads a position by less than one head.
		_, kvHeads := spec.Heads.KV()
		b.expectScratch((b.MaxRows+b.MaxDraws*maxPageSize)*(2*kvHeads*spec.Layers+1), spec.Heads.Dim)
	}
	if b.loading() {
		m.pages = make([]int32, b.MaxRows/b.d.PageSize()+b.MaxDraws)
		for i := range m.pages {
			m.pages[i] = int32(i)
		}
	}
	m.caches = make([]device.Cache, len(b.caches))
	for i, spec := range b.caches {
		if b.loading() {
			m.caches[i], b.err = b.d.NewCache(spec, len(m.pages))
		}
	}
	return m
}

// MarkSecond records in a pair's tokens that those from start on have the second token type. It is
// for a model that ReadsTokenTypes, and after it the tokens are only good for Embed.
func MarkSecond(tokens []int32, start int) {
	if start < len(tokens) {
		tokens[start] = ^tokens[start]
	}
}

// Embed enqueues a pass over sequences that passed CheckTokens, on every rank alike.
// It returns the tensor that will hold a row of OutputWidth for each, until the next pass.
func (m *Embedder) Embed(seqs [][]int32, pooling device.Pooling) device.Tensor {
	b := m.plan(seqs, pooling)
	rows := len(b.Tokens)
	pooled := m.drawn.RowRange(0, len(seqs))
	m.d.Stage(b)
	if len(b.Draws) > 0 {
		m.forward(rows, len(b.Draws), device.Tensor{}) // which leaves the drawn rows in pooled
	} else if m.forward(rows, rows, device.Tensor{}).Rows > 0 {
		m.d.Pool(pooled, m.x, pooling)
	}
	for i := range m.headLayers {
		pooled = m.headLayers[i].forward(m.d, pooled)
	}
	return pooled
}

// plan lays the sequences out in a batch. If one row stands for each sequence,
// it draws that row, so that the last layer drops the others.
func (m *Embedder) plan(seqs [][]int32, pooling device.Pooling) *device.Batch {
	b := &m.batch
	b.Tokens, b.Spans, b.Draws = b.Tokens[:0], b.Spans[:0], b.Draws[:0]
	m.embedding.seconds = m.embedding.seconds[:0]
	free, pageSize := m.pages, m.d.PageSize()
	for i, tokens := range seqs {
		n := (len(tokens) + pageSize - 1) / pageSize
		var pages device.PageTable
		for group := range m.caches {
			pages[group] = free[:n]
		}
		b.Spans = append(b.Spans, device.Span{
			Row: len(b.Tokens), Count: len(tokens), Pages: pages,
			State: device.Slots{To: int32(i)}, Bidirectional: m.bidirectional,
		})
		b.Tokens = append(b.Tokens, tokens...)
		if at := slices.IndexFunc(tokens, func(id int32) bool { return id < 0 }); at >= 0 { // by MarkSecond
			row := b.Spans[i].Row + at
			b.Tokens[row] = ^b.Tokens[row]
			m.embedding.seconds = append(m.embedding.seconds, [2]int{row, len(b.Tokens)})
		}
		free = free[n:]
	}
	if len(seqs) == len(b.Tokens) {
		return b // there is no row to drop
	}
	for _, span := range b.Spans {
		switch pooling {
		case device.PoolFirst:
			b.Draws = append(b.Draws, device.Draw{Row: span.Row})
		case device.PoolLast:
			b.Draws = append(b.Draws, device.Draw{Row: span.Row + span.Count - 1})
		default:
		}
	}
	return b
}
