package opcheck

import (
	"fmt"

	"lockstep/device"
)

// WeightFeature names the quick cases for weights of a code that meet inputs of a type.
func WeightFeature(code device.Code, input device.DType) string {
	return fmt.Sprintf("Weights/%s/%s", code, input)
}

// quickFormats has two formats for each code, with different groups and types of scale.
var quickFormats = [][2]device.Format{
	{{Code: device.Int8, Group: 64, Scale: device.F16}, {Code: device.Int8, Scale: device.F32}},
	{{Code: device.FP8, Group: 128, Scale: device.F32}, {Code: device.FP8, Scale: device.BF16}},
	{{Code: device.Int4, Group: 128, Scale: device.F16, Zeros: true}, {Code: device.Int4, Group: 32, Scale: device.BF16}},
	{{Code: device.FP4, Group: 16, Scale: device.E4M3}, {Code: device.FP4, Group: 32, Scale: device.E8M0}},
}

func quickQuantizedCases() []Case {
	cases := []Case{quick("Embed/quantized", quickQuantizedEmbed)}
	for _, formats := range quickFormats {
		for _, t := range dtypes {
			feature, pair := WeightFeature(formats[0].Code, t), [2]storage{{formats[0], t}, {formats[1], t}}
			odd := pair
			odd[0].Group, odd[1].Group = 24, 5
			cases = append(cases, quickFor(feature, "odd groups", quickProducts(odd, [3]int{2, 5, 37}, 3)))
			if t == device.F32 {
				continue
			}
			// These have the shapes that a GPU gives to each of its fast kernels.
			cases = append(cases,
				quickFor(feature, "odd width", quickProducts(pair, [3]int{2, 5, 261}, 0)),
				quickFor(feature, "few rows", quickProducts(pair, [3]int{8, 9, 2184}, 0)),
				quickFor(feature, "few slots", quickProducts(pair, [3]int{1, 17, 136}, 3)),
				quickFor(feature, "batch", quickProducts(pair, [3]int{51, 67, 136}, 0)),
				quickFor(feature, "slices", quickProducts(pair, [3]int{9, 9, 1160}, 0)),
				quickFor(feature, "many slots", quickProducts(pair, [3]int{9, 9, 136}, 67)),
			)
		}
	}
	return cases
}

// quickProducts checks a gated layer of one format and a plain one of another on a shape. Unless routed is 0, it checks experts for so many rows too.
func quickProducts(pair [2]storage, shape [3]int, routed int) func(*bench) {
	return func(b *bench) {
		b.checkMatMul(pair[0], b.d.InputType(pair[0].model), shape, device.GatedSiLU, true)
		b.checkMatMul(pair[1], device.F32, shape, device.Identity, false)
		if routed > 0 {
			quickExperts(pair[0], device.RouterSpec{Experts: 2, Chosen: 2, MaxRows: routed}, shape[2], shape[1])(b)
		}
	}
}

// quickQuantizedEmbed belongs to no feature, since loading a weight must leave the staged batch alone.
func quickQuantizedEmbed(b *bench) {
	const vocab, width = 3, 40
	tokens := []int32{2, 0}
	b.d.Stage(&device.Batch{Tokens: tokens, Spans: []device.Span{{Count: len(tokens)}}})
	for _, formats := range quickFormats {
		b.checkQuantizedEmbed(storage{formats[0], device.BF16}, vocab, width, tokens)
	}
}
