package model

import (
	"slices"

	"lockstep/device"
	"lockstep/model/quant"
)

// embedding starts the residual stream. Each rank holds a part of the vocabulary.
type embedding struct {
	device.Embedding
	vocab  partition
	module string
	stored linear // this rank's part of the table, in the checkpoint
	whole  linear // all of it

	secondType device.Tensor // in each row, the second token type less the first; only if the model ReadsTokenTypes
	seconds    [][2]int      // the ranges of the batch's rows that have that type
}

// embedding finds the table of tokens. loadTable, or a head that shares it, loads it later.
func (b *builder) embedding() embedding {
	table := quant.Module{Name: b.root + b.family.modules.embedding, Class: quant.Embedding, Rows: b.Vocab, Cols: b.Hidden}
	if b.TiedHead && !b.quants.Has(table.Name, table.Class) && b.hasLinear(b.headName()) {
		table = b.headModule() // safetensors' save_model keeps the first name of a shared tensor
	}
	return b.table(table)
}

// table finds this rank's part of a table that has a row for each token.
func (b *builder) table(table quant.Module) embedding {
	whole := b.findModule(table)
	vocab := b.divideOutputs(b.Vocab)
	return embedding{Embedding: device.Embedding{First: vocab.lo}, vocab: vocab, module: table.Name, stored: whole.outputs(vocab.lo, vocab.hi), whole: whole}
}

// loadTable loads the table of an embedding that no head shares.
func (b *builder) loadTable(e *embedding) {
	if e.stored.quantized() {
		e.Weight = b.loadAs(device.LinearShape{}, nil, e.stored)
		return
	}
	b.held.add(e.stored.matrix, 1)
	if b.loading() {
		e.Weight, b.err = b.d.Load(device.Linear{Parts: b.join(device.Identity, []linear{e.stored}).Parts, EmbedOnly: true})
		b.loaded(e.Weight, e.stored)
	}
}

// learnedPositions loads a row for each position. If the model has token types, it adds
// the first one to each row, for that is the type of every token in a single text. It also gives embedding.secondType.
func (b *builder) learnedPositions(module, tokenTypesModule string) (table, secondType device.Tensor) {
	positions := b.findTable(module+".weight", b.FirstPosition+b.Context, b.Hidden)
	var tokenTypes device.Tensor
	if b.TokenTypes > 0 {
		tokenTypes = b.findTable(tokenTypesModule+".weight", b.TokenTypes, b.Hidden)
	}
	if b.ReadsTokenTypes() {
		secondType = b.buffer(device.F32, b.Context, b.Hidden)
	}
	if !b.loading() {
		return table, secondType
	}
	values := b.widen(positions.RowRange(b.FirstPosition, positions.Rows))
	if b.TokenTypes > 0 {
		first := b.widen(tokenTypes.RowRange(0, 1))
		for i := range values {
			values[i] += first[i%b.Hidden]
		}
		if b.ReadsTokenTypes() {
			step := b.widen(tokenTypes.RowRange(1, 2))
			for i := range step {
				step[i] -= first[i]
			}
			b.d.Write(secondType, device.Raw(slices.Repeat(step, b.Context)))
		}
	}
	return b.loadFloats(b.Context, values), secondType
}

// forward fills dst. One rank holds each token's row and the others add zeros, so the sum is exact.
func (e *embedding) forward(p *pass, dst, prev device.Tensor) {
	p.d.Embed(dst, e.Embedding, prev)
	p.g.AllReduce(dst)
	for _, span := range e.seconds {
		rows := dst.RowRange(span[0], span[1])
		p.d.Elementwise(rows, rows, e.secondType.RowRange(0, rows.Rows), device.ScaledSum, 1)
	}
}
