package opcheck

import (
	"math"
	"slices"

	"lockstep/device"
)

// NGramFeature is the Feature of the cases of device.NGramOps, and of GateStreams.
const NGramFeature = "NGrams"

func nGramCases() []Case {
	return []Case{
		quickFor(NGramFeature, "hash", hashNGrams(3, 1, 2, 30)),
		quickFor(NGramFeature, "Gather", gather(3, 2, 9)),
		quickFor(NGramFeature, "Convolve", convolve(37, 3, 2, 1, 5, 19)),
		thorough("NGrams/hash/long", hashNGrams(device.MaxNGram, 3, 1, 200)),
		thorough("NGrams/Gather/wide", gather(19, 3, 130)),
		thorough("NGrams/Convolve/wide", convolve(530, 4, 3, 9, 2, 40)),
		thorough("NGrams/Convolve/one tap", convolve(5, 1, 3, 2, 1)),
	}
}

// hashNGrams has two heads of each length, and a small vocabulary, in which EOS is common. Each batch's last token is a pick of the one before.
func hashNGrams(longest int, lengths ...int) func(*bench) {
	const vocab, eos = 7, 2
	return func(b *bench) {
		var multipliers []uint64
		var heads []device.NGramHead
		var records []int32
		for range longest {
			multipliers = append(multipliers, b.rng.Uint64N(math.MaxInt64/vocab))
		}
		for i := range 2 * (longest - 1) {
			h := device.NGramHead{Length: int32(2 + i/2), First: int32(1000 * i), Rows: 1 + b.rng.Int32N(1<<30)}
			heads, records = append(heads, h), append(records, h.Length, h.First, h.Rows)
		}
		g := device.NGrams{Multipliers: b.uploadRaw(device.Raw(multipliers)), Heads: b.uploadRaw(device.Raw(records)), EOS: eos}
		table, err := b.d.Load(device.DenseLinear(b.random(device.F32, vocab, 1).Tensor))
		b.must(err)

		pasts := make([][]int32, slotsFor(lengths))
		b.stateBatches("HashNGrams", g.Past(), lengths, func(_ device.DType, states device.Tensor, spans []stateSpan) {
			batch := b.stateBatch(spans)
			rows, tokens := len(batch.Tokens), batch.Tokens
			for r := range tokens {
				tokens[r] = b.rng.Int32N(vocab)
			}
			picks, picked := b.alloc(device.PickShape(1)), make([]byte, device.PickShape(1).Bytes())
			device.Picks(picked)[0].Token = tokens[rows-1]
			b.d.Write(picks, picked)
			batch.Tokens = append(slices.Clone(tokens[:rows-1]), ^0)

			ids := b.alloc(device.Padded(device.F32, rows, len(heads)))
			b.d.Stage(batch)
			b.d.Embed(b.alloc(device.Padded(device.F32, rows, 1)), device.Embedding{Weight: table}, picks)
			b.d.HashNGrams(ids, states, g)
			got, row := b.download(ids), 0
			continueAll(pasts, batch, func(r int) int32 { return tokens[r] }, func(sequence []int32) {
				for i, id := range device.View[int32](got.Row(row)) {
					if want := nGramID(sequence, heads[i], multipliers, eos); id != want {
						b.failf("HashNGrams gives %d for head %+v of %v, want %d", id, heads[i], sequence, want)
					}
				}
				row++
			})
		})
	}
}

func nGramID(sequence []int32, h device.NGramHead, multipliers []uint64, eos int32) int32 {
	last, start := len(sequence)-1, 0
	for i, token := range sequence[:last] {
		if token == eos {
			start = i + 1
		}
	}
	var hash uint64
	for back, multiplier := range multipliers[:h.Length] {
		token := eos
		if last-back >= start {
			token = sequence[last-back]
		}
		hash ^= uint64(token) * multiplier
	}
	return h.First + int32(hash%uint64(h.Rows))
}

// uploadRaw gives a row that holds these bytes.
func (b *bench) uploadRaw(data []byte) device.Tensor {
	t := b.alloc(device.Dense(device.F32, 1, len(data)/4))
	b.d.Write(t, data)
	return t
}

func gather(rows, heads, dim int) func(*bench) {
	const height, scale = 11, 0.75
	return func(b *bench) {
		for i, t := range []device.DType{device.F32, device.F16, device.BF16, device.E4M3} {
			m := b.random(t, height, dim)
			table, err := b.d.LoadTable([]device.Tensor{m.RowRange(0, 4), m.RowRange(4, 4), m.RowRange(4, height)})
			b.must(err)
			chosen, ids := make([]int32, rows*heads), b.alloc(device.Padded(device.F32, rows, heads))
			for j := range chosen {
				chosen[j] = int32(j * 10 % height)
			}
			b.d.Write(ids, device.Raw(chosen))
			b.expect("Gather from "+t.String(), b.d.InputType(dtypes[i%3]), rows, heads*dim,
				func(dst device.Tensor) { b.d.Gather(dst, ids, table, scale) },
				func(r, c int) (float64, float64) {
					return scale * float64(m.row(int(chosen[r*heads+c/dim]))[c%dim]), 1e-6
				})
		}
	}
}

func convolve(cols, tapCount, dilation int, lengths ...int) func(*bench) {
	return func(b *bench) {
		taps := b.random(device.F32, tapCount, cols)
		conv, pasts := device.Convolution{Taps: b.upload(taps), Dilation: dilation}, make([][][]float32, slotsFor(lengths))
		b.stateBatches("Convolve", conv.Past()*cols, lengths, func(_ device.DType, states device.Tensor, spans []stateSpan) {
			batch := b.stateBatch(spans)
			x, before := b.random(device.F32, len(batch.Tokens), cols), b.random(device.F32, len(batch.Tokens), cols)
			var sequences [][][]float32 // up to each row
			continueAll(pasts, batch, x.row, func(sequence [][]float32) { sequences = append(sequences, sequence) })
			b.d.Stage(batch)
			b.expect("Convolve", device.F32, x.Rows, cols, func(dst device.Tensor) {
				b.d.Write(dst, before.Mem.(device.HostMemory))
				b.d.Convolve(dst, b.upload(x), states, conv)
			}, func(r, c int) (float64, float64) {
				var sum float64
				for tap, at := tapCount-1, len(sequences[r])-1; tap >= 0 && at >= 0; tap, at = tap-1, at-dilation {
					sum += float64(taps.row(tap)[c]) * float64(sequences[r][at][c])
				}
				return float64(before.row(r)[c]) + sum/(1+math.Exp(-sum)), 2e-5
			})
		})
	}
}
