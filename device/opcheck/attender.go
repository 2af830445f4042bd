package opcheck

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// style is how a model attends.
type style struct {
	heads         device.Heads
	scoring       device.Scoring // without its Sinks and Bias
	sinks         bool
	biasReach     int // the distance at which a position bias stops changing; 0 is no bias
	bidirectional bool
	normed        bool
	normedValues  bool
	input         device.DType // of the model's matrix multiplies
	narrowSums    bool         // queries, keys and values come in the SumType of BF16
	// group is the cache's. Any but the first keeps only the window of scoring.
	group     int
	fp8       bool
	wideRange bool      // the values exceed float16, if the input is BF16
	index     *indexing // nil unless attention is sparse
	// scales is empty, or has those of an FP8 cache's two layers.
	scales []device.CacheScale

	unrotated   bool
	pairs       int // that are rotated; 0 is all
	interleaved bool
	rotaryScale float32

	// quick leaves NaN only in each sequence's last page, which keeps the batches small.
	quick bool
}

// attender is a cache, and the sequences in its layer 1.
type attender struct {
	*bench
	style
	cache      device.Cache
	rotary     device.Rotary
	seqs       []history
	norm       device.HeadNorm
	gains      matrix // of queries, and of keys
	sinkScores []float32
	bias       matrix
}

// history is a sequence's queries, keys and values so far, rotated, by position and head.
type history struct {
	pages []int32
	heads [][][]float64

	indexKeys [][]float64 // by block
	chosen    [][]uint32  // by position
}

// attender has scattered pages for sequences of these lengths.
func (b *bench) attender(s style, lengths ...int) *attender {
	a := &attender{bench: b, style: s, seqs: make([]history, len(lengths))}
	var owners []int
	for i, length := range lengths {
		owners = append(owners, slices.Repeat([]int{i}, length/b.d.PageSize()+1)...)
	}
	for i, page := range b.rng.Perm(len(owners)) {
		a.seqs[owners[i]].pages = append(a.seqs[owners[i]].pages, int32(page))
	}
	spec := device.CacheSpec{Group: s.group, Layers: 2, Heads: s.heads, Input: s.input, FP8: s.fp8, Scales: s.scales, WideRange: s.wideRange}
	if s.index != nil {
		spec.IndexDim = s.index.dim
	}
	if s.group > 0 {
		spec.Window = s.scoring.Window
	}
	var err error
	a.cache, err = b.d.NewCache(spec, len(owners))
	b.must(err)

	if !s.unrotated {
		a.addRotary()
	}
	if s.normed {
		a.gains = newMatrix(device.F32, 2, s.heads.Dim, func(int) float32 { return 0.3 + b.rng.Float32() })
		gains := b.upload(a.gains)
		a.norm = device.HeadNorm{Query: gains.RowRange(0, 1), Key: gains.RowRange(1, 2), Eps: 0.05, Values: s.normedValues}
	}
	if s.sinks {
		a.addSinks()
	}
	if s.biasReach > 0 {
		a.bias = newMatrix(device.F32, s.heads.Count, 2*s.biasReach+1, func(int) float32 { return 4*b.rng.Float32() - 2 })
		a.scoring.Bias = b.upload(a.bias)
	}
	a.spoilPages()
	return a
}

func (a *attender) addRotary() {
	spec := device.RotarySpec{Scale: a.rotaryScale, Interleaved: a.interleaved}
	pairs := cmp.Or(a.pairs, a.heads.Dim/2)
	for i := range pairs {
		spec.InvFreq = append(spec.InvFreq, float32(math.Pow(100, -float64(i)/float64(pairs))))
	}
	var err error
	a.rotary, err = a.d.NewRotary(spec)
	a.must(err)
}

// addSinks makes sinks large enough to matter beside a long context.
func (a *attender) addSinks() {
	sinks := newMatrix(device.F32, 1, a.heads.Count, func(int) float32 { return 1 + 5*a.rng.Float32() })
	a.sinkScores, a.scoring.Sinks = sinks.values, a.upload(sinks)
}

// spoilPages fills the pages with NaN, as a failed sequence may leave them.
func (a *attender) spoilPages() {
	batch, size := &device.Batch{}, a.d.PageSize()
	for _, seq := range a.seqs {
		span := device.Span{Row: len(batch.Tokens), Count: len(seq.pages) * size}
		if a.quick {
			span.Position, span.Count = span.Count-size, size
		}
		for group := range a.group + 1 {
			span.Pages[group] = seq.pages
		}
		batch.Spans = append(batch.Spans, span)
		batch.Tokens = append(batch.Tokens, make([]int32, span.Count)...)
	}
	a.d.Stage(batch)
	nans := newMatrix(device.F32, len(batch.Tokens), a.heads.QKVCols(), func(int) float32 { return float32(math.NaN()) })
	a.d.RoPE(a.upload(nans), a.cache, 1, a.norm, a.rotary)
}

// stage continues each sequence by its count, in the caches of all groups.
func (b *bench) stage(counts []int, groups ...*attender) *device.Batch {
	batch := &device.Batch{}
	for i, count := range counts {
		if count == 0 {
			continue
		}
		first := groups[0]
		span := device.Span{Row: len(batch.Tokens), Count: count, Position: len(first.seqs[i].heads), Bidirectional: first.bidirectional}
		for group := range first.group { // groups that the case has no cache for
			span.Pages[group] = make([]int32, len(first.seqs[i].pages))
		}
		for _, a := range groups {
			span.Pages[a.group] = a.keptPages(&a.seqs[i])
		}
		batch.Spans = append(batch.Spans, span)
		batch.Tokens = append(batch.Tokens, make([]int32, count)...)
	}
	b.d.Stage(batch)
	return batch
}

// keptPages has NoPage for every page that the sequence's next row cannot see.
func (a *attender) keptPages(h *history) []int32 {
	pages := slices.Clone(h.pages)
	if window := a.cache.Spec().Window; window > 0 {
		for i := range (len(h.heads) - window + 1) / a.d.PageSize() {
			pages[i] = device.NoPage
		}
	}
	return pages
}

// store gives the staged rows random queries, keys and values, and returns them as RoPE leaves them.
func (a *attender) store(counts []int) device.Tensor {
	qkv := a.extend(counts)
	t := a.upload(qkv)
	a.d.RoPE(t, a.cache, 1, a.norm, a.rotary)
	if a.fp8 {
		a.roundStored(qkv, counts)
	}
	if a.index != nil {
		a.choose(counts, qkv.Rows)
	}
	return t
}

// extend continues each sequence by its count, and returns the new rows as RoPE takes them.
func (a *attender) extend(counts []int) matrix {
	rows, t := 0, device.F32
	for _, count := range counts {
		rows += count
	}
	if a.narrowSums {
		t = a.d.SumType(a.d.InputType(device.BF16))
	}
	_, kvHeads := a.heads.KV()
	cols, row := a.heads.QKVCols(), 0
	qkv := newMatrix(t, rows, cols, func(i int) float32 {
		if i%cols >= (a.heads.Count+kvHeads)*a.heads.Dim {
			return float32(a.rng.NormFloat64() * a.valueSize())
		}
		return float32(a.rng.NormFloat64())
	})
	for i, count := range counts {
		for range count {
			a.add(&a.seqs[i], qkv.row(row))
			row++
		}
	}
	return qkv
}

// slack allows for queries, keys, values and weights in 16 bits.
func (a *attender) slack() float64 {
	if a.input == device.BF16 || a.narrowSums {
		return 32e-3 * a.valueSize()
	}
	return 4e-3 * a.valueSize()
}

func (a *attender) valueSize() float64 {
	if a.wideRange && a.input == device.BF16 {
		return 1e6
	}
	return 1
}

// ask gives the rows that store has just added other queries, and returns just those, as RoPE leaves them.
func (a *attender) ask(counts []int, rows int) device.Tensor {
	queries, row := a.random(device.F32, rows, a.heads.Count*a.heads.Dim), 0
	a.eachRow(counts, func(h *history, position int) {
		asker := history{heads: make([][][]float64, position)}
		a.add(&asker, slices.Concat(queries.row(row), make([]float32, a.heads.QKVCols()-queries.Cols)))
		copy(h.heads[position], asker.heads[position][:a.heads.Count])
		row++
	})
	t := a.upload(queries)
	a.d.RoPE(t, a.cache, 1, device.HeadNorm{Query: a.norm.Query, Eps: a.norm.Eps}, a.rotary)
	return t
}

// prefill continues the sequences without attending.
func (a *attender) prefill(counts []int) {
	a.stage(counts, a)
	a.store(counts)
}

// attend runs passes, each of which continues every sequence by its count.
func (a *attender) attend(passes ...[]int) {
	outs := []device.DType{device.F32, a.d.InputType(device.BF16), a.d.InputType(device.F16)}
	for pass, counts := range passes {
		a.stage(counts, a)
		qkv := a.store(counts)
		a.d.RoPE(a.upload(a.random(device.F32, qkv.Rows, qkv.Cols)), a.cache, 0, a.norm, a.rotary) // must not reach layer 1
		a.check(qkv, counts, outs[(pass+len(counts))%len(outs)])
	}
}

// eachRow visits the rows that store has just added, in order.
func (a *attender) eachRow(counts []int, visit func(h *history, position int)) {
	for i, count := range counts {
		h := &a.seqs[i]
		for position := len(h.heads) - count; position < len(h.heads); position++ {
			visit(h, position)
		}
	}
}

// check attends for the rows that store has just returned.
func (a *attender) check(qkv device.Tensor, counts []int, out device.DType) {
	var want [][]float64
	a.eachRow(counts, func(h *history, position int) { want = append(want, a.answer(h, position)) })
	s := a.scoring
	name := fmt.Sprintf("cache %+v, window %d, scale %v, cap %v, sinks %v, bias of %d, bidirectional %v, spans of %v",
		a.cache.Spec(), s.Window, s.Scale, s.SoftCap, a.sinkScores, s.Bias.Cols, a.bidirectional, counts)
	a.expect(name, out, qkv.Rows, a.heads.Count*a.heads.Dim,
		func(dst device.Tensor) { a.d.Attention(dst, qkv, a.cache, 1, s) },
		func(r, c int) (float64, float64) { return want[r][c], a.slack() })
}

// checkQueries compares the queries in the rows that store has just returned.
func (a *attender) checkQueries(qkv device.Tensor, counts []int) {
	got, row := a.download(qkv), 0
	a.eachRow(counts, func(h *history, position int) {
		for col, want := range slices.Concat(h.heads[position][:a.heads.Count]...) {
			if g := got.row(row)[col]; !a.within(g, want, 2e-5*(1+math.Abs(want))) {
				a.failf("%d pairs, interleaved %v: column %d at position %d is %v, want %v", a.pairs, a.interleaved, col, position, g, want)
			}
		}
		row++
	})
}

// add appends a row of queries, keys and values.
func (a *attender) add(h *history, row []float32) {
	queries := a.heads.Count
	_, kvHeads := a.heads.KV()
	var heads [][]float64
	for head := range slices.Chunk(row, a.heads.Dim) {
		v, _ := wide(head)
		heads = append(heads, v)
	}
	for i := 0; a.normed && i < queries+kvHeads; i++ {
		heads[i] = normalized(heads[i], a.gains.row(min(i/queries, 1)), a.norm.Eps)
	}
	for i := queries + kvHeads; a.normedValues && i < len(heads); i++ {
		heads[i] = normalized(heads[i], slices.Repeat([]float32{1}, a.heads.Dim), a.norm.Eps)
	}
	if a.rotary != nil {
		rotate(heads[:queries+kvHeads], a.rotary.Spec(), len(h.heads))
	}
	h.heads = append(h.heads, heads)
}

func rotate(heads [][]float64, spec device.RotarySpec, position int) {
	scale := float64(cmp.Or(spec.Scale, 1))
	for i, freq := range spec.InvFreq {
		low, high := i, i+len(spec.InvFreq)
		if spec.Interleaved {
			low, high = 2*i, 2*i+1
		}
		sin, cos := math.Sincos(float64(float32(position) * freq))
		for _, v := range heads {
			re, im := v[low]*scale, v[high]*scale
			v[low], v[high] = re*cos-im*sin, im*cos+re*sin
		}
	}
}

// answer is the attention of the row at a position.
func (a *attender) answer(h *history, position int) (result []float64) {
	queries := a.heads.Count
	firstKV, kvHeads := a.heads.KV()
	first, end := 0, position+1
	if a.scoring.Window > 0 {
		first = max(end-a.scoring.Window, 0)
	}
	if a.bidirectional {
		end = min(position+cmp.Or(a.scoring.Window, len(h.heads)), len(h.heads))
	}
	for q, query := range h.heads[position][:queries] {
		key := queries + (a.heads.First+q)/a.heads.Group - firstKV
		sums, total := make([]float64, a.heads.Dim), 0.0
		if a.sinkScores != nil {
			total = math.Exp(float64(a.sinkScores[q]))
		}
		for at, other := range h.heads[first:end] {
			if a.index != nil && !isChosen(h.chosen[position], at/device.IndexBlock) {
				continue
			}
			weight := math.Exp(a.score(query, other[key]) + a.biasAt(q, first+at-position))
			total += weight
			for i, v := range other[key+(a.heads.Vectors()-1)*kvHeads] {
				sums[i] += weight * v
			}
		}
		for _, sum := range sums {
			result = append(result, sum/total)
		}
	}
	return result
}

// biasAt is what a head adds to the score of a key that lies so far after the query.
func (a *attender) biasAt(head, distance int) float64 {
	if a.biasReach == 0 {
		return 0
	}
	return float64(a.bias.row(head)[a.biasReach+min(max(distance, -a.biasReach), a.biasReach)])
}

func (a *attender) score(query, key []float64) float64 {
	var score float64
	for i := range query {
		score += query[i] * key[i]
	}
	score *= cmp.Or(float64(a.scoring.Scale), 1/math.Sqrt(float64(len(query))))
	if limit := float64(a.scoring.SoftCap); limit != 0 {
		score = limit * math.Tanh(score/limit)
	}
	return score
}
