package model

import (
	"bytes"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model/quant"
)

const lmHead = "lm_head"

// Decoder is one rank's shard of a model that picks next tokens.
type Decoder struct {
	trunk
	specs []device.CacheSpec
	ops   func(rows, draws int) // m.enqueue, bound once so that a pass allocates nothing

	logits   device.Tensor
	logitCap float32
	picks    device.Tensor
	pickRows partition // of the rows of logits
}

// Load copies this rank's shard of the weights to the device. Every rank calls it.
func Load(s *Stored, d device.Device, g collective.Group, o Options) (*Decoder, error) {
	if err := s.CheckRanks(g.Size()); err != nil {
		return nil, err
	}
	b := realBuilder(s, d, g, o)
	m := b.decoder()
	return m, b.err
}

func (b *builder) decoder() *Decoder {
	m := &Decoder{trunk: b.trunk(), pickRows: b.divide(0, 1)}
	m.logits = b.groupBuffer(device.Padded(device.F32, min(b.MaxDraws, b.LogitRows), b.Vocab), collective.Gathered)
	m.picks = b.groupBuffer(device.PickShape(b.MaxDraws), collective.Gathered)
	m.head = b.head(&m.embedding)
	m.logitCap = b.LogitCap
	m.specs = b.caches
	m.weightBytes = b.weightBytes
	m.ops = m.enqueue
	return m
}

// headName is the name of the head's module.
func (b *builder) headName() string {
	if rooted := b.family.modules.headRoot + lmHead; b.hasLinear(rooted) {
		return rooted
	}
	return lmHead
}

func (b *builder) headModule() quant.Module {
	return quant.Module{Name: b.headName(), Class: quant.Linear, Rows: b.Vocab, Cols: b.Hidden, Spared: true}
}

// head loads this rank's part of the head, and of e's table, which may be the same weight.
func (b *builder) head(e *embedding) device.Weight {
	stored, tied := e.stored, true
	// As in Transformers, a stored head that differs from the embedding is used even if the config ties them.
	if !b.TiedHead || b.hasLinear(b.headName()) && e.module != b.headName() {
		stored = b.findModule(b.headModule()).outputs(e.vocab.lo, e.vocab.hi)
		tied = b.loading() && b.TiedHead && sameValues(stored.matrix, e.stored.matrix)
	}
	if b.atLoad == device.Int8 {
		stored = b.quantize(stored, headGroup)
	}
	head := b.loadAs(device.LinearShape{HeadRows: min(b.MaxDraws, b.LogitRows), Count: 1}, nil, stored)
	if tied {
		e.Weight = head
		b.ckpt.Release(e.stored.matrix.Data) // which the comparison read
	} else {
		b.loadTable(e)
	}
	return head
}

// sameValues reports whether matrices of one shape are dense and equal.
func sameValues(a, b device.Matrix) bool {
	return a.Format == b.Format && !a.Format.Quantized() && (a.Rows == 0 || bytes.Equal(a.Data.Flat().Row(0), b.Data.Flat().Row(0)))
}

// CacheSpecs describes the KV caches that this rank needs, one for each of Config.CacheGroups.
func (m *Decoder) CacheSpecs() []device.CacheSpec { return m.specs }

// Forward enqueues a pass over b, on every rank alike, with a cache for each of CacheSpecs.
// It returns the tensor that will hold a Pick for each Draw, until the next pass.
func (m *Decoder) Forward(b *device.Batch, caches []device.Cache) device.Tensor {
	m.caches = caches
	m.d.Stage(b)
	m.d.Pass(m.ops)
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
	vocab := &m.embedding.vocab
	logits := m.logits.RowRange(0, hidden.Rows)
	mine := logits.ColRange(vocab.lo, vocab.hi)
	m.d.MatMul(mine, hidden, m.head)
	if m.logitCap > 0 {
		m.d.Elementwise(mine, mine, device.Tensor{}, device.SoftCap, m.logitCap)
	}
	m.pickRows.deal(picks.Rows, 1, m.g.Rank())
	m.g.AllToAll(logits, vocab.counts, m.pickRows.counts)

	lo, hi := m.pickRows.lo, m.pickRows.hi
	m.d.Sample(picks.RowRange(lo, hi), logits.RowRange(lo, hi), first+lo)
	m.pickRows.deal(picks.Rows*picks.Cols, picks.Cols, m.g.Rank())
	m.g.AllGather(picks.Flat(), m.pickRows.counts)
}
