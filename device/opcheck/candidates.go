package opcheck

import (
	"fmt"
	"slices"

	"lockstep/device"
)

// The batches of the cases in this file stay within these limits. They have the shapes that a GPU gives to its candidates.
const (
	CandidateRows  = 1024 // and as many positions in a sequence
	CandidateDraws = 80
)

func candidateCases() []Case {
	return slices.Concat(LibraryProducts(), WideProducts(), LongPrefills(), SharedPrefixes(), DecodingPasses())
}

// LibraryProducts has rows of whole vectors.
func LibraryProducts() []Case {
	return []Case{thorough("MatMul/aligned", func(b *bench) {
		for _, t := range dtypes[1:] {
			b.checkMatMul(dense(t), device.F32, [3]int{19, 24, 72}, device.Identity, false)
			b.checkMatMul(dense(t), b.d.InputType(t), [3]int{19, 24, 72}, device.GatedSiLU, true)
		}
	})}
}

// WideProducts has more rows, outputs and inputs than one block takes at once, and ragged edges.
func WideProducts() (cases []Case) {
	for _, t := range dtypes[1:] {
		cases = append(cases, thorough("Wide products/"+t.String(), func(b *bench) {
			input := b.d.InputType(t)
			b.checkMatMul(dense(t), input, [3]int{131, 133, 328}, device.GatedSiLU, true)
			b.checkMatMul(dense(t), device.F32, [3]int{35, 262, 8}, device.Identity, false)
			b.checkMatMul(dense(t), device.F32, [3]int{35, 8, 8}, device.GatedGELU, false)
			router := b.router(device.RouterSpec{Experts: 3, Chosen: 2, MaxRows: 70})
			b.moe(router, 70, dense(t), 26, 72, device.Identity, true).checkExperts(140, b.d.SumType(input))

			for i, group := range []int{0, 128} {
				fp8 := storage{device.Format{Code: device.FP8, Group: group, Scale: dtypes[2*i], Inputs: device.FP8}, t}
				b.moe(router, 70, fp8, 70, 128+640*i, []device.Activation{device.Identity, device.GatedSiLU}[i], i == 0).checkExperts(70, input)
			}
		}))
	}
	return cases
}

// LongPrefills has heads of 128, in spans of several tiles.
func LongPrefills() (cases []Case) {
	for _, s := range []style{{}, {fp8: true, scales: layerScales}} {
		s.heads, s.quick = device.Heads{First: 1, Count: 2, Group: 2, Dim: 128}, true
		cases = append(cases, thorough(fmt.Sprint("Long prefills/FP8 ", s.fp8), func(b *bench) {
			a := b.attender(s, 340, 9)
			a.prefill([]int{140, 0})
			a.attend([]int{195, 5})

			windowed := s
			windowed.scoring, windowed.sinks, windowed.group = device.Scoring{Window: 70, SoftCap: 2}, true, 1
			a = b.attender(windowed, 170)
			a.prefill([]int{100})
			a.attend([]int{66})

			whole := s
			whole.bidirectional = true
			b.attender(whole, 131).attend([]int{131})

			whole.scoring.Window = 20 // a candidate must follow this both ways, or decline
			b.attender(whole, 70).attend([]int{70})
		}))
	}
	return cases
}

// SharedPrefixes has two families of sequences, which start with the same pages, beside one that does not.
func SharedPrefixes() (cases []Case) {
	for _, s := range []style{
		{heads: quickHeads(32), sinks: true},
		{heads: device.Heads{Count: 1, Group: 1, Dim: 512}, fp8: true, scales: layerScales},
	} {
		s.quick = true
		cases = append(cases, thorough(fmt.Sprint("Shared prefixes/", s.heads.Dim), func(b *bench) {
			families, prefixes := []int{35, 9, 1}, []int{160, 288, 0}
			var lengths []int
			for i, members := range families {
				lengths = append(lengths, slices.Repeat([]int{prefixes[i] + 20}, members)...)
			}
			a, first := b.attender(s, lengths...), 0
			for i, members := range families {
				a.shareStart(first, members, prefixes[i])
				first += members
			}
			counts := make([]int, len(lengths))
			for i := range counts {
				counts[i] = i % 3
			}
			a.prefill(counts)
			counts = slices.Repeat([]int{1}, len(lengths))
			counts[2], counts[3] = 2, 0
			a.attend(counts)
		}))
	}
	return cases
}

// shareStart gives so many empty sequences from first on the same positions, in the same pages. Those are whole pages on any device.
func (a *attender) shareStart(first, members, positions int) {
	counts := make([]int, len(a.seqs))
	counts[first] = positions
	a.prefill(counts)
	eldest := a.seqs[first]
	for i := first + 1; i < first+members; i++ {
		a.seqs[i].heads = slices.Clone(eldest.heads)
		copy(a.seqs[i].pages, eldest.pages[:positions/a.d.PageSize()])
	}
}

// DecodingPasses has a batch that is large enough to be halved, in passes that a device may record.
func DecodingPasses() []Case {
	return []Case{thorough("Decoding passes", func(b *bench) {
		const sequences, room = 19, 24
		a := b.attender(style{heads: quickHeads(32), quick: true}, slices.Repeat([]int{150}, sequences)...)
		counts := make([]int, sequences)
		counts[1], counts[sequences-1] = 140, 145
		a.prefill(counts)

		cols, counts := a.heads.Count*a.heads.Dim, slices.Repeat([]int{1}, sequences)
		l := b.layer(dense(device.BF16), 16, cols, device.GatedSiLU, true)
		weight, err := b.d.Load(l.Linear)
		b.must(err)
		qkv, attended := b.alloc(device.Padded(device.F32, room, a.heads.QKVCols())), b.alloc(device.Padded(l.Input, room, cols))
		gated := b.alloc(device.Padded(device.F32, room, 16))
		ops := func(rows, _ int) {
			b.d.RoPE(qkv.RowRange(0, rows), a.cache, 1, a.norm, a.rotary)
			b.d.Attention(attended.RowRange(0, rows), qkv.RowRange(0, rows), a.cache, 1, a.scoring)
			b.d.MatMul(gated.RowRange(0, rows), attended.RowRange(0, rows), weight)
		}
		for range 3 {
			batch := b.stage(counts, a)
			for row := range sequences {
				batch.Draws = append(batch.Draws, device.Draw{Row: row})
			}
			b.d.Stage(batch)
			b.d.Write(qkv.RowRange(0, sequences), a.extend(counts).Mem.(device.HostMemory))
			b.d.Pass(ops)
			middle, last := b.download(attended), b.download(gated)
			for row := range sequences {
				for col, want := range a.answer(&a.seqs[row], len(a.seqs[row].heads)-1) {
					b.expectCell("attention", middle, row, col, want, a.slack())
				}
				for col := range last.Cols {
					want, slack := l.output(middle.row(row), col)
					b.expectCell("the product after attention", last, row, col, want, slack)
				}
			}
		}
	})}
}
