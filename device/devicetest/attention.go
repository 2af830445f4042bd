package devicetest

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
	scoring       device.Scoring
	bidirectional bool
	unrotated     bool
	scale         float32 // of the rotation
	normed        bool
	input         device.DType // of the model's products
}

// attender is a cache, and the sequences in its layer 1.
type attender struct {
	*bench
	style
	cache  device.Cache
	rotary device.Rotary
	seqs   []history
	norm   device.HeadNorm
	gains  matrix // of queries, and of keys
}

// history is a sequence's queries, keys and values so far, rotated, by position and head.
type history struct {
	pages []int32
	heads [][][]float64
}

var (
	awkwardHeads = []device.Heads{
		{First: 0, Count: 2, Group: 1, Dim: 2},
		{First: 5, Count: 4, Group: 3, Dim: 64},
		{First: 1, Count: 5, Group: 2, Dim: 40},
		{First: 0, Count: 14, Group: 14, Dim: 16},
		{First: 3, Count: 1, Group: 4, Dim: 160},
		{First: 2, Count: 3, Group: 4, Dim: 128},
		{First: 1, Count: 2, Group: 1, Dim: 32},
	}
	mixedPasses = [][]int{{1, 33, 0}, {1, 1, 70}, {30, 0, 1}, {1, 31, 1}}
)

// attention grows three sequences over scattered pages, in passes that mix prefill and decode.
func attention(b *bench) {
	for _, heads := range awkwardHeads {
		b.attender(style{heads: heads}, 80, 80, 80).attend(mixedPasses...)
	}
}

// longAttention has contexts that a device may split, beside short ones, and groups of many heads.
func longAttention(b *bench) {
	b.long(style{heads: device.Heads{First: 3, Count: 3, Group: 4, Dim: 128}})
	b.long(style{heads: device.Heads{First: 17, Count: 21, Group: 19, Dim: 64}})
}

func (b *bench) long(s style) {
	a := b.attender(s, 1200, 300, 140, 16)
	a.store([]int{1100, 255, 127, 0})
	a.attend([]int{1, 1, 1, 1}, []int{1, 0, 0, 0}, []int{3, 1, 1, 2}, []int{1, 18, 1, 1})
}

// narrowAttention is that of a model with bf16 weights.
func narrowAttention(b *bench) {
	input := b.d.InputType(device.BF16)
	for _, heads := range awkwardHeads {
		b.attender(style{heads: heads, input: input}, 80, 80, 80).attend(mixedPasses...)
	}
	b.long(style{heads: device.Heads{Count: 3, Group: 2, Dim: 48}, scoring: device.Scoring{Window: 700}, input: input})
}

func window(b *bench) {
	for i, size := range []int{1, 17, 32, 5, 33, 40, 16} {
		b.attender(style{heads: awkwardHeads[i], scoring: device.Scoring{Window: size}}, 80, 80, 80).attend(mixedPasses...)
	}
	for _, size := range []int{3, 130, 700} {
		b.long(style{heads: device.Heads{Count: 2, Group: 2, Dim: 64}, scoring: device.Scoring{Window: size}})
	}
}

// bidirectional has whole sequences without rotation, as encoders do.
func bidirectional(b *bench) {
	for _, dim := range []int{7, 32, 40, 64, 128} {
		lengths := []int{5, 1, 33, 140, 2, 64}
		s := style{heads: device.Heads{First: 1, Count: 2, Group: 1, Dim: dim}, bidirectional: true, unrotated: true}
		b.attender(s, lengths...).attend(lengths)
	}
}

func headNorm(b *bench) {
	for i, heads := range awkwardHeads {
		b.attender(style{heads: heads, normed: true, scale: 1 + float32(i%2)/8}, 80, 80, 80).attend(mixedPasses[:2]...)
	}
}

// attender has scattered pages for sequences of these lengths. They hold NaN, as a failed sequence may leave them.
func (b *bench) attender(s style, lengths ...int) *attender {
	heads, size := s.heads, b.d.PageSize()
	spec := device.CacheSpec{Layers: 2, Heads: heads, Input: s.input}
	rotary := device.RotarySpec{Scale: s.scale}
	for i := range heads.Dim / 2 {
		rotary.InvFreq = append(rotary.InvFreq, float32(math.Pow(100, -2*float64(i)/float64(heads.Dim))))
	}
	var owners []int
	for i, length := range lengths {
		owners = append(owners, slices.Repeat([]int{i}, length/size+1)...)
	}
	cache, err := b.d.NewCache(spec, len(owners))
	b.must(err)
	a, counts := &attender{bench: b, style: s, cache: cache, seqs: make([]history, len(lengths))}, make([]int, len(lengths))
	if !s.unrotated {
		a.rotary, err = b.d.NewRotary(rotary)
		b.must(err)
	}
	if s.normed {
		a.gains = newMatrix(device.F32, 2, heads.Dim, func(int) float32 { return 0.3 + b.rng.Float32() })
		gains := b.upload(a.gains)
		a.norm = device.HeadNorm{Query: gains.RowRange(0, 1), Key: gains.RowRange(1, 2), Eps: 0.05}
	}
	for i, page := range b.rng.Perm(len(owners)) {
		a.seqs[owners[i]].pages = append(a.seqs[owners[i]].pages, int32(page))
		counts[owners[i]] += size
	}
	rows := a.stage(counts)
	b.d.RoPE(b.upload(newMatrix(device.F32, rows, heads.QKVCols(), func(int) float32 { return float32(math.NaN()) })), cache, 1, a.norm, a.rotary)
	return a
}

// stage continues each sequence by its count, and returns the number of rows.
func (a *attender) stage(counts []int) int {
	batch := &device.Batch{}
	for i, count := range counts {
		if count > 0 {
			batch.Spans = append(batch.Spans, device.Span{Row: len(batch.Tokens), Count: count, Position: len(a.seqs[i].heads), Pages: device.PageTable{a.seqs[i].pages}, Bidirectional: a.bidirectional})
			batch.Tokens = append(batch.Tokens, make([]int32, count)...)
		}
	}
	a.d.Stage(batch)
	return len(batch.Tokens)
}

// store continues the sequences without attending, and returns the rows as RoPE leaves them.
func (a *attender) store(counts []int) device.Tensor {
	qkv, row := a.random(device.F32, a.stage(counts), a.heads.QKVCols()), 0
	for i, count := range counts {
		for range count {
			a.add(&a.seqs[i], qkv.row(row))
			row++
		}
	}
	t := a.upload(qkv)
	a.d.RoPE(t, a.cache, 1, a.norm, a.rotary)
	return t
}

// attend runs passes, each of which continues every sequence by its count.
func (a *attender) attend(passes ...[]int) {
	slack := 4e-3 // allows for queries, keys, values and weights in float16
	if a.input == device.BF16 {
		slack *= 8
	}
	for pass, counts := range passes {
		qkv := a.store(counts)
		a.d.RoPE(a.upload(a.random(device.F32, qkv.Rows, qkv.Cols)), a.cache, 0, a.norm, a.rotary) // must not reach layer 1
		var want [][]float64
		for i, count := range counts {
			for position := len(a.seqs[i].heads) - count; position < len(a.seqs[i].heads); position++ {
				want = append(want, a.answer(&a.seqs[i], position))
			}
		}
		out := []device.DType{device.F32, a.d.InputType(device.BF16), a.d.InputType(device.F16)}[(pass+len(counts))%3]
		a.expect(fmt.Sprintf("%+v, pass %d", a.style, pass), out, qkv.Rows, a.heads.Count*a.heads.Dim,
			func(dst device.Tensor) { a.d.Attention(dst, qkv, a.cache, 1, a.scoring) },
			func(r, c int) (float64, float64) { return want[r][c], slack })
	}
}

// add appends a row of queries, keys and values.
func (a *attender) add(h *history, row []float32) {
	dim, queries, scale := a.heads.Dim, a.heads.Count, float64(cmp.Or(a.scale, 1))
	_, kvHeads := a.heads.KV()
	var invFreq []float32
	if a.rotary != nil {
		invFreq = a.rotary.Spec().InvFreq
	}
	var heads [][]float64
	for head := range slices.Chunk(row, dim) {
		v, _ := wide(head)
		if len(heads) < queries+kvHeads {
			if a.normed {
				v = normalized(v, a.gains.row(min(len(heads)/queries, 1)), a.norm.Eps)
			}
			for i, freq := range invFreq {
				sin, cos := math.Sincos(float64(len(h.heads)) * float64(freq))
				re, im := v[i]*scale, v[i+dim/2]*scale
				v[i], v[i+dim/2] = re*cos-im*sin, im*cos+re*sin
			}
		}
		heads = append(heads, v)
	}
	h.heads = append(h.heads, heads)
}

// answer is the attention of the row at a position.
func (a *attender) answer(h *history, position int) (result []float64) {
	dim, queries := a.heads.Dim, a.heads.Count
	firstKV, kvHeads := a.heads.KV()
	visible := h.heads[:position+1]
	if a.bidirectional {
		visible = h.heads
	} else if a.scoring.Window > 0 {
		visible = visible[max(len(visible)-a.scoring.Window, 0):]
	}
	for q, query := range h.heads[position][:queries] {
		key := queries + (a.heads.First+q)/a.heads.Group - firstKV
		sums, total := make([]float64, dim), 0.0
		for _, other := range visible {
			var score float64
			for i := range query {
				score += query[i] * other[key][i]
			}
			weight := math.Exp(score / math.Sqrt(float64(dim)))
			total += weight
			for i, v := range other[key+kvHeads] {
				sums[i] += weight * v
			}
		}
		for _, sum := range sums {
			result = append(result, sum/total)
		}
	}
	return result
}
