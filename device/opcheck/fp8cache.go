package opcheck

import (
	"math"
	"slices"
	"strconv"

	"lockstep/device"
)

// layerScales differ by more than a power of two, so that each rounds in its own way. In layer 1
// the largest keys saturate, and half of the values are subnormal.
var layerScales = []device.CacheScale{{Key: 0.7, Value: 0.003}, {Key: 0.0047, Value: 43}}

// FP8CacheFeature is the Feature of the quick cases for an FP8 cache.
const FP8CacheFeature = "FP8Cache"

func fp8CacheCases() []Case {
	cases := []Case{
		thorough("FP8Cache/heads", fp8Heads),
		thorough("FP8Cache/scoring", fp8Scoring),
		thorough("FP8Cache/long", fp8Long),
		thorough("FP8Cache/every number", fp8EveryNumber),
		thorough("FP8Cache/NaN", fp8NaN),
		FP8Attention(24, 9),
	}
	for _, dim := range commonDims {
		cases = append(cases, FP8Attention(dim, 67))
	}
	return cases
}

// FP8Attention is Attention over an FP8 cache.
func FP8Attention(dim, rows int) Case {
	return quickFor(FP8CacheFeature, strconv.Itoa(dim), quickAttention(style{fp8: true, scales: layerScales}, dim, rows))
}

// attendingTypes lists the input types in which the device may attend.
func (b *bench) attendingTypes() []device.DType {
	return slices.Compact([]device.DType{device.F32, b.d.InputType(device.BF16)})
}

// throughFP8 is what comes back from an FP8 cache.
func throughFP8(v, scale float32) float64 {
	code, level := make([]byte, 1), []float32{v / scale}
	device.Narrow(code, level, device.E4M3)
	device.Widen(level, code, device.E4M3)
	return float64(level[0]) * float64(scale)
}

// roundStored rounds the keys and values that store has just added, as an FP8 cache does. The last bit of
// a rotated key can decide its rounding, so this starts from the device's keys, once it has checked them.
// RoPE does not leave its keys, so it is given them again as queries.
func (a *attender) roundStored(qkv matrix, counts []int) {
	_, kvHeads := a.heads.KV()
	width, row := a.heads.Count*a.heads.Dim, 0
	keys := a.upload(newMatrix(device.F32, qkv.Rows, width, func(i int) float32 { return qkv.row(i / width)[width+i%width%(kvHeads*a.heads.Dim)] }))
	a.d.RoPE(keys, a.cache, 1, device.HeadNorm{Query: a.norm.Key, Eps: a.norm.Eps}, a.rotary)
	rotated, scales := a.download(keys), a.cache.Spec().Scale(1)
	a.eachRow(counts, func(h *history, position int) {
		got := slices.Clone(qkv.row(row))
		copy(got[width:], rotated.row(row)[:kvHeads*a.heads.Dim])
		for head := a.heads.Count; head < a.heads.Count+a.heads.Vectors()*kvHeads; head++ {
			scale := scales.Key
			if head >= a.heads.Count+kvHeads {
				scale = scales.Value
			}
			for i, want := range h.heads[position][head] {
				g := got[head*a.heads.Dim+i]
				if !a.within(g, want, 1e-4*(1+math.Abs(want))) {
					a.failf("RoPE leaves dimension %d of head %d at position %d as %v, want %v", i, head, position, g, want)
				}
				h.heads[position][head][i] = throughFP8(g, scale)
			}
		}
		row++
	})
}

// fp8Heads has every kind of head size, with scales and without.
func fp8Heads(b *bench) {
	for _, input := range b.attendingTypes() {
		for i, heads := range awkwardHeads {
			s := style{heads: heads, input: input, normed: i%3 == 0, fp8: true}
			if i%4 != 3 {
				s.scales = layerScales
			}
			b.attender(s, 80, 80, 80).attend(mixedPasses...)
		}
	}
	odd, lengths := style{heads: quickHeads(7), bidirectional: true, unrotated: true, fp8: true, scales: layerScales}, []int{5, 1, 33}
	b.attender(odd, lengths...).attend(lengths)
}

func fp8Scoring(b *bench) {
	for _, input := range b.attendingTypes() {
		for _, s := range []style{
			{heads: quickHeads(64), scoring: device.Scoring{Scale: ownScale(64), Window: 17}, group: 1},
			{heads: quickHeads(40), scoring: device.Scoring{SoftCap: 1.5}},
			{heads: quickHeads(32), scoring: device.Scoring{SoftCap: 2, Window: 20}, sinks: true},
		} {
			s.input, s.fp8, s.scales = input, true, layerScales
			b.attender(s, 80, 80, 80).attend(mixedPasses...)
		}
	}
}

func fp8Long(b *bench) {
	b.long(style{heads: device.Heads{First: 3, Count: 3, Group: 4, Dim: 128}, fp8: true, scales: layerScales})
	narrow := style{heads: quickHeads(64), scoring: device.Scoring{Window: 700}, input: b.d.InputType(device.BF16), fp8: true, scales: layerScales}
	b.long(narrow)
}

// eachFP8Path runs a check on two sequences without rotation, for each way in which a device may store and read them.
// The second has one row in each batch, and so decodes.
func (b *bench) eachFP8Path(s style, rows int, check func(a *attender)) {
	for _, input := range b.attendingTypes() {
		for _, dim := range []int{24, 64} {
			s.heads, s.input, s.fp8, s.unrotated = device.Heads{Count: 1, Group: 1, Dim: dim}, input, true, true
			check(b.attender(s, rows, rows))
		}
	}
}

// attendTo stores the rows of qkv as the next positions of one sequence, and attends for them.
func (a *attender) attendTo(seq int, qkv matrix) matrix {
	counts := make([]int, len(a.seqs))
	counts[seq] = qkv.Rows
	a.stage(counts, a)
	a.seqs[seq].heads = append(a.seqs[seq].heads, make([][][]float64, qkv.Rows)...)
	t, dst := a.upload(qkv), a.alloc(device.Padded(device.F32, qkv.Rows, a.heads.Dim))
	a.d.RoPE(t, a.cache, 1, a.norm, a.rotary)
	a.d.Attention(dst, t, a.cache, 1, a.scoring)
	return a.download(dst)
}

// eachResult attends for all rows of qkv, together in the first sequence and one by one in the second.
func (a *attender) eachResult(qkv matrix, visit func(row int, result []float32)) {
	together := a.attendTo(0, qkv)
	for r := range qkv.Rows {
		visit(r, together.row(r))
		visit(r, a.attendTo(1, newMatrix(device.F32, 1, qkv.Cols, func(i int) float32 { return qkv.row(r)[i] })).row(0))
	}
}

// fp8EveryNumber has each row see only itself, and so read back its value. The
// values are each E4M3 number, each tie between two, and the float32s next to each tie.
func fp8EveryNumber(b *bench) {
	levels := make([]float32, 127)
	for code := range levels {
		levels[code] = device.FP8.Level(byte(code), 0)
	}
	numbers := []float32{1e-40, 464, 465, 480, 1e30, float32(math.Inf(1))}
	for i, level := range levels {
		tie := (level + levels[max(i-1, 0)]) / 2
		numbers = append(numbers, level, tie, math.Nextafter32(tie, 0), math.Nextafter32(tie, device.MaxE4M3))
	}
	for _, v := range numbers {
		numbers = append(numbers, -v)
	}
	const mostRows = 64
	b.eachFP8Path(style{scoring: device.Scoring{Window: 1}}, mostRows, func(a *attender) {
		dim := a.heads.Dim
		qkv := newMatrix(device.F32, len(numbers)/dim+1, 3*dim, func(int) float32 { return 0 })
		for i, v := range numbers {
			qkv.row(i / dim)[2*dim+i%dim] = v
		}
		copy(qkv.Mem.(device.HostMemory), device.Raw(qkv.values))
		a.eachResult(qkv, func(row int, result []float32) {
			for i, v := range qkv.row(row)[2*dim:] {
				if want := throughFP8(v, 1); !a.within(result[i], want, 1e-6*math.Abs(want)) {
					a.failf("cache %+v: the value %v comes back as %v, want %v", a.cache.Spec(), v, result[i], want)
				}
			}
		})
	})
}

// fp8NaN checks that a NaN in a key spoils all of each later result, and one in a value its own dimension.
func fp8NaN(b *bench) {
	const rows = 5
	for i, bad := range []struct {
		row, dim int
		inValue  bool
	}{{1, 3, false}, {2, 12, false}, {1, 20, true}, {2, 9, true}} {
		b.eachFP8Path(style{scales: layerScales}, rows, func(a *attender) {
			dim := a.heads.Dim
			col := dim + bad.dim
			if bad.inValue {
				col += dim
			}
			qkv := newMatrix(device.F32, rows, 3*dim, func(at int) float32 {
				if at == bad.row*3*dim+col {
					return math.Float32frombits(0x7fc0_0000 | uint32(i%2)<<31) // of either sign
				}
				return float32(b.rng.NormFloat64())
			})
			a.eachResult(qkv, func(row int, result []float32) {
				if row < bad.row {
					return // a NaN value may reach these too, through a weight of zero
				}
				for d, v := range result {
					if want := !bad.inValue || d == bad.dim; math.IsNaN(float64(v)) != want {
						a.failf("cache %+v: with NaN at %+v, dimension %d of row %d is %v", a.cache.Spec(), bad, d, row, v)
					}
				}
			})
		})
	}
}
