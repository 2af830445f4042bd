package model

import (
	"bytes"

	"lockstep/collective"
	"lockstep/device"
)

// Decoder is one rank's shard of a model that picks next tokens.
type Decoder struct {
	trunk
	pass func(rows, draws int) // m.enqueue, bound once so that a pass allocates nothing

	head   device.Weight
	logits device.Tensor
	picks  device.Tensor
	draws  partition // of the rows of logits
}

// Load copies this rank's shard of the weights to the device. Every rank calls it.
func Load(s *Stored, d device.Device, g collective.Group, o Options) (*Decoder, error) {
	l := newLoader(s, d, g, o)
	m := &Decoder{trunk: l.trunk(), draws: divide(0, 1, g)}
	m.drawnX = l.local(device.F32, o.MaxDraws, s.Hidden)
	m.drawnAtt = l.local(l.input, o.MaxDraws, m.attended.input.Cols)
	m.logits = l.shared(device.Padded(device.F32, min(o.MaxDraws, o.LogitRows), s.Vocab), collective.Gathered)
	m.picks = l.shared(device.PickShape(o.MaxDraws), collective.Gathered)

	// As in Transformers, a stored head that differs from the embedding is used even if the config ties them.
	head, embedding := s.head.matrix.RowRange(m.vocab.lo, m.vocab.hi), s.embedding.matrix.RowRange(m.vocab.lo, m.vocab.hi)
	tied := s.TiedHead && head.Type == embedding.Type &&
		(head.Rows == 0 || bytes.Equal(head.Flat().Row(0), embedding.Flat().Row(0)))
	m.head = l.weight(device.Identity, linear{matrix: head})
	if m.embedding = m.head; !tied {
		m.embedding = l.ownEmbedding(m.vocab)
	}
	s.ckpt.Release(embedding)
	m.weight, m.pass = l.loaded, m.enqueue
	return m, l.err
}

// CacheSpec describes the KV cache that this rank needs.
func (m *Decoder) CacheSpec() device.CacheSpec { return m.spec }

// Forward enqueues a pass over b, on every rank alike. It returns the tensor
// that will hold a Pick for each Draw, until the next pass.
func (m *Decoder) Forward(b *device.Batch, cache device.Cache) device.Tensor {
	m.cache = cache
	m.d.Stage(b)
	m.d.Pass(m.pass)
	return m.picks.RowRange(0, len(b.Draws))
}

func (m *Decoder) enqueue(rows, draws int) {
	hidden := m.forward(rows, draws, m.picks)
	for first := 0; first < hidden.Rows; first += m.logits.Rows {
		end := min(first+m.logits.Rows, hidden.Rows)
		m.sample(m.picks.RowRange(first, end), hidden.RowRange(first, end), first)
	}
}

// sample has each rank compute its part of the vocabulary for all rows, and then pick for its part of the rows.
func (m *Decoder) sample(picks, hidden device.Tensor, first int) {
	logits := m.logits.RowRange(0, hidden.Rows)
	m.d.MatMul(logits.ColRange(m.vocab.lo, m.vocab.hi), hidden, m.head)
	m.g.AllGather(logits, m.vocab.counts)

	m.draws.deal(picks.Rows*picks.Cols, picks.Cols, m.g.Rank())
	lo, hi := m.draws.lo/picks.Cols, m.draws.hi/picks.Cols
	m.d.Sample(picks.RowRange(lo, hi), logits.RowRange(lo, hi), first+lo)
	m.g.AllGather(picks.Flat(), m.draws.counts)
}
