package opcheck

import (
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

func embed(t device.DType) func(*bench) {
	return func(b *bench) {
		b.embedding(t, false)
		b.embedding(t, true)
	}
}

func (b *bench) embedding(t device.DType, embedOnly bool) {
	const first, vocab, picked, cols = 100, 71, 133, 37
	prev, picks := b.alloc(device.PickShape(2)), make([]byte, device.PickShape(2).Bytes())
	device.Picks(picks)[1].Token = picked
	b.d.Write(prev, picks)
	tokens, positions := []int32{first, first - 1, first + vocab - 1, first + vocab, ^1, 0, first + 32}, []int{3, 4, 5, 6, 9, 0, 1}
	pages := device.PageTable{{0}}
	spans := []device.Span{{Row: 0, Count: 4, Position: 3, Pages: pages}, {Row: 4, Count: 1, Position: 9, Pages: pages}, {Row: 5, Count: 2, Pages: pages}}
	w, learned := b.random(t, vocab, cols), b.random(device.F32, 10, cols)
	weight, err := b.d.Load(device.Linear{Parts: []device.Matrix{device.DenseMatrix(w.Tensor)}, EmbedOnly: embedOnly})
	b.must(err)
	b.d.Stage(&device.Batch{Tokens: tokens, Spans: spans})
	table := b.upload(learned)
	for _, e := range []device.Embedding{{}, {Positions: table}, {Scale: 2.1, Positions: table}} {
		e.Weight, e.First = weight, first
		b.expect(fmt.Sprintf("%s, scale %v", t, e.Scale), device.F32, len(tokens), cols,
			func(dst device.Tensor) { b.d.Embed(dst, e, prev) },
			func(r, c int) (want, slack float64) {
				token := int(tokens[r])
				if token < 0 {
					token = picked
				}
				if token < first || token >= first+vocab {
					return 0, 0
				}
				want = float64(w.row(token - first)[c])
				if e.Scale != 0 {
					want *= float64(e.Scale)
					slack = unit[device.F32] * math.Abs(want) // a device may round this before the sum, or fuse the two
				}
				if e.Positions.Mem != nil {
					want += float64(learned.row(positions[r])[c])
				}
				return want, slack
			})
	}
}

// selectRows has rows that suit vectors, and odd ones.
func selectRows(b *bench) {
	draws := []device.Draw{{Row: 0}, {Row: 3}, {Row: 8}}
	b.d.Stage(&device.Batch{Tokens: make([]int32, 9), Draws: draws})
	for _, t := range []device.DType{device.F32, b.d.InputType(device.BF16)} {
		for _, cols := range []int{21, 40} {
			src := b.random(t, 9, cols)
			b.expect("select", t, len(draws), cols,
				func(dst device.Tensor) { b.d.Select(dst, b.upload(src)) },
				func(r, c int) (float64, float64) { return float64(src.row(draws[r].Row)[c]), 0 })

			drawn := b.random(t, len(draws), cols)
			b.expect("spread", t, src.Rows, cols, func(dst device.Tensor) {
				b.d.Write(dst, src.Mem.(device.HostMemory))
				b.d.Spread(dst, b.upload(drawn))
			}, func(r, c int) (float64, float64) {
				if i := slices.IndexFunc(draws, func(d device.Draw) bool { return d.Row == r }); i >= 0 {
					return float64(drawn.row(i)[c]), 0
				}
				return float64(src.row(r)[c]), 0
			})
		}
	}
}

// normalized is v over its root mean square, times gain.
func normalized(v []float64, gain []float32, eps float32) []float64 {
	var squares float64
	for _, x := range v {
		squares += x * x
	}
	out := make([]float64, len(v))
	for i, x := range v {
		out[i] = x * float64(gain[i]) / math.Sqrt(squares/float64(len(v))+float64(eps))
	}
	return out
}

// wide converts v, and also returns its mean.
func wide(v []float32) (out []float64, mean float64) {
	for _, x := range v {
		out, mean = append(out, float64(x)), mean+float64(x)/float64(len(v))
	}
	return out, mean
}

func addNorm(b *bench) {
	for _, cols := range []int{1, 15, 16, 17, 100, 576, 1031, 4104} {
		for _, out := range []device.DType{device.F32, b.d.InputType(device.BF16)} {
			b.norm(out, cols, device.Norm{}, false, false)
			b.norm(out, cols, device.Norm{}, true, false)
			b.norm(out, cols, device.Norm{Replace: true}, true, false)
			b.norm(out, cols, device.Norm{Centered: true}, true, true)
			b.norm(out, cols, device.Norm{Centered: true, Replace: true}, cols%2 == 0, true)
		}
	}
}

func quickAddNorm(t device.DType) func(*bench) {
	return func(b *bench) {
		b.norm(b.d.InputType(t), 136, device.Norm{}, true, false)
		b.norm(b.d.InputType(t), 20, device.Norm{}, false, false)
		b.norm(b.d.InputType(t), 37, device.Norm{Centered: true, Replace: true}, true, true)
	}
}

func (b *bench) norm(out device.DType, cols int, n device.Norm, withDelta, withBias bool) {
	const rows = 11
	// A mean far from zero shows a variance that is taken as a difference of squares.
	t := device.F32
	if !withDelta && !n.Replace {
		t = b.d.SumType(out)
	}
	x := newMatrix(t, rows, cols, func(i int) float32 { return float32(b.rng.NormFloat64()) + float32(i/cols%2*30) })
	delta, gain, bias := b.random(b.d.SumType(out), rows, cols), b.random(device.F32, 1, cols), b.random(device.F32, 1, cols)
	xs, deltas := b.upload(x), device.Tensor{}
	n.Gain, n.Eps = b.upload(gain), 0.01
	if withDelta {
		deltas = b.upload(delta)
		for i, d := range delta.values {
			x.values[i] += d
		}
	}
	if withBias {
		n.Bias = b.upload(bias)
	} else {
		clear(bias.values)
	}
	var want []float64
	for r := range rows {
		v, mean := wide(x.row(r))
		for i := 0; n.Centered && i < cols; i++ {
			v[i] -= mean
		}
		for i, y := range normalized(v, gain.values, n.Eps) {
			want = append(want, y+float64(bias.values[i]))
		}
	}
	slack := 1e-5
	if n.Centered {
		slack = 5e-5
	}
	b.expect(fmt.Sprintf("norm, centered %v", n.Centered), out, rows, cols,
		func(dst device.Tensor) { b.d.AddNorm(dst, xs, deltas, n) },
		func(r, c int) (float64, float64) { return want[r*cols+c], slack })
	if !n.Replace {
		want, _ = wide(x.values)
		slack = 0
	}
	for i, got := range b.download(xs).values {
		if !b.within(got, want[i], slack) {
			b.failf("element %d of the residual is %v, want %v", i, got, want[i])
		}
	}
}

func pool(widths ...int) func(*bench) {
	return func(b *bench) { b.pool(widths) }
}

func (b *bench) pool(widths []int) {
	batch := &device.Batch{}
	for _, count := range []int{3, 1, 70, 2, 1} {
		batch.Spans = append(batch.Spans, device.Span{Row: len(batch.Tokens), Count: count, Pages: device.PageTable{make([]int32, count)}})
		batch.Tokens = append(batch.Tokens, make([]int32, count)...)
	}
	b.d.Stage(batch)
	for _, cols := range widths {
		x := b.random(device.F32, len(batch.Tokens), cols)
		for _, p := range []device.Pooling{device.PoolMean, device.PoolFirst, device.PoolLast, device.PoolMax} {
			b.expect(fmt.Sprint("pooling ", p), device.F32, len(batch.Spans), cols,
				func(dst device.Tensor) { b.d.Pool(dst, b.upload(x), p) },
				func(r, c int) (float64, float64) {
					span, mean, most := batch.Spans[r], 0.0, math.Inf(-1)
					at := func(i int) float64 { return float64(x.row(span.Row + i)[c]) }
					for i := range span.Count {
						mean, most = mean+at(i)/float64(span.Count), max(most, at(i))
					}
					return [...]float64{device.PoolMean: mean, device.PoolFirst: at(0), device.PoolLast: at(span.Count - 1), device.PoolMax: most}[p], 1e-6
				})
		}
	}

	x := newMatrix(device.F32, len(batch.Tokens), 1, func(i int) float32 { return map[bool]float32{true: float32(math.NaN())}[i == 1] })
	dst := b.alloc(device.Padded(device.F32, len(batch.Spans), 1))
	b.d.Pool(dst, b.upload(x), device.PoolMax)
	if got := b.download(dst).values; !math.IsNaN(float64(got[0])) || got[1] != 0 {
		b.failf("a NaN in the first sequence gives the maxima %v", got)
	}
}
