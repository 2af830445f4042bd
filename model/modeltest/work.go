package modeltest

import (
	"slices"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/checkpoint"
)

// decoded is how many of each sequence's last tokens get a pass each, as in generation.
const decoded = 6

// work is one rank's part in a Run. A sequence's last token is only ever a target.
type work struct {
	Options
	want   reference
	config model.Config
	ckpt   *checkpoint.Checkpoint
	d      device.Device
	g      collective.Group
}

func (w work) sizes() model.Options {
	return model.Options{MaxRows: MaxRows, MaxDraws: MaxDraws, LogitRows: 50, Split: w.Split}
}

func (w work) read(t device.Tensor) ([]byte, error) {
	data := make([]byte, t.Rows*t.Cols*t.Type.Size())
	w.d.Read(data, t)
	return data, device.Sync(w.d)
}

func (w work) score() ([]float32, error) {
	stored, err := model.Find(w.config, w.ckpt)
	if err != nil {
		return nil, err
	}
	m, err := model.Load(stored, w.d, w.g, w.sizes())
	if err != nil {
		return nil, err
	}
	seqs := len(w.want.Tokens)
	var caches []device.Cache
	for _, spec := range m.CacheSpecs() {
		cache, err := w.d.NewCache(spec, seqs*MaxContext/w.d.PageSize())
		if err != nil {
			return nil, err
		}
		caches = append(caches, cache)
	}
	if err := m.AllocStates(2 * seqs); err != nil {
		return nil, err
	}
	done, scores := make([]int, seqs), make([][]float32, seqs)
	for {
		batch, owners := w.plan(done)
		if len(batch.Tokens) == 0 {
			return slices.Concat(scores...), nil
		}
		picks, err := w.read(m.Forward(batch, caches))
		if err != nil {
			return nil, err
		}
		for i, seq := range owners {
			scores[seq] = append(scores[seq], device.Picks(picks)[i].Logprob)
		}
	}
}

// plan continues the sequences from done, which it advances. It also returns the sequence of each draw.
func (w work) plan(done []int) (b *device.Batch, owners []int) {
	b = &device.Batch{}
	for seq, tokens := range w.want.Tokens {
		length := len(tokens) - 1
		if done[seq] == length || w.Alone && len(b.Spans) > 0 {
			continue
		}
		span := device.Span{Row: len(b.Tokens), Count: max(length-decoded-done[seq], 1), Position: done[seq]}
		if w.Chunk > 0 {
			span.Count = min(span.Count, w.Chunk)
		}
		span.Pages = w.pages(seq, span.Position)
		span.State = device.Slots{From: slot(seq, span.Position), To: slot(seq, span.Position+span.Count)}
		for ; done[seq] < span.Position+span.Count; done[seq]++ {
			if next := done[seq] + 1; next > length-len(w.want.Logprobs.Values[seq]) {
				b.Draws = append(b.Draws, device.Draw{Row: len(b.Tokens), Position: next, Given: true, Target: tokens[next], Sampling: device.Sampling{TopP: 1}})
				owners = append(owners, seq)
			}
			b.Tokens = append(b.Tokens, tokens[done[seq]])
		}
		b.Spans = append(b.Spans, span)
	}
	return b, owners
}

// slot is where a sequence's recurrent state is after that many tokens. It moves between
// two slots, so some spans stay in theirs, and others overwrite an older state in the other.
func slot(seq, tokens int) int32 { return int32(2*seq + tokens/2%2) }

// pages numbers a sequence's pages differently in each cache group, and
// leaves out those that have left the group's window by that position.
func (w work) pages(seq, position int) (table device.PageTable) {
	seqs, size := len(w.want.Tokens), w.d.PageSize()
	for g, group := range w.config.CacheGroups() {
		for i := range MaxContext / size {
			page := int32(i*seqs + (seq+g)%seqs)
			if last := (i+1)*size - 1; group.Window > 0 && last <= position-group.Window {
				page = device.NoPage
			}
			table[g] = append(table[g], page)
		}
	}
	return table
}

func (w work) embed() ([]float32, error) {
	stored, err := model.FindEmbedder(w.config, w.ckpt)
	if err != nil {
		return nil, err
	}
	m, err := model.LoadEmbedder(stored, w.d, w.g, w.sizes())
	if err != nil {
		return nil, err
	}
	var seqs [][]int32
	for _, tokens := range w.want.Tokens {
		seqs = append(seqs, tokens[:len(tokens)-1])
	}
	together, pooled := len(seqs), make([][]float32, len(seqs))
	if w.Alone {
		together = 1
	}
	for _, pooling := range []device.Pooling{device.PoolMean, device.PoolFirst, device.PoolLast, device.PoolMax} {
		for first := 0; first < len(seqs); first += together {
			rows, err := w.read(m.Embed(seqs[first:first+together], pooling))
			if err != nil {
				return nil, err
			}
			for i := range together {
				pooled[first+i] = append(pooled[first+i], device.View[float32](rows)[i*w.config.Hidden:][:w.config.Hidden]...)
			}
		}
	}
	return slices.Concat(pooled...), nil
}
