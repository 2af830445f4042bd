package opcheck

import (
	"fmt"
	"slices"

	"lockstep/device"
)

// commonDims are the sizes of head that a GPU checks whatever the model.
var commonDims = []int{32, 64, 128}

const (
	latentDim = 576 // DeepSeek's
	// latentFeature is the Feature of what latent attention needs beside its cache.
	latentFeature = "Latent"
)

// CacheFeatures lists the Features of a cache. Some may have no cases.
func CacheFeatures(spec device.CacheSpec) []string {
	features := []string{headFeature(spec.Heads.Dim, spec.FP8, spec.WideRange && spec.Input == device.BF16)}
	if spec.FP8 {
		features = append(features, FP8CacheFeature)
	}
	if spec.Heads.Latent {
		features = append(features, latentFeature)
	}
	if spec.IndexDim > 0 {
		features = append(features, indexFeature)
	}
	return features
}

func headFeature(dim int, fp8, wideRange bool) string {
	switch {
	case fp8:
		return fmt.Sprint("Attention/FP8/", dim)
	case wideRange:
		return fmt.Sprint("Attention/wide range/", dim)
	}
	return fmt.Sprint("Attention/", dim)
}

// latentScales has one for a layer's keys and values.
var latentScales = []device.CacheScale{{Key: 0.7, Value: 0.7}, {Key: 0.03, Value: 0.03}}

// headKindCases has the kinds of head beyond commonDims for which a GPU has kernels of their own.
func headKindCases() []Case {
	var cases []Case
	add := func(s style, dim int) {
		name := headFeature(dim, s.fp8, s.wideRange)
		cases = append(cases, Case{Name: name, Quick: true, Feature: name, run: quickAttention(s, dim, 35)})
	}
	for _, dim := range []int{80, 96, 256, 512} {
		add(style{}, dim)
		add(style{fp8: true, scales: layerScales}, dim)
	}
	for _, dim := range []int{128, 256, 512} {
		add(style{wideRange: true}, dim)
	}
	add(style{}, latentDim)
	add(style{fp8: true, scales: latentScales}, latentDim)
	return append(cases,
		quickFor(latentFeature, "MatMulHeads", matMulHeads(3, 5, 10, 7)),
		quickFor(latentFeature, "odd size", latent(device.Heads{First: 1, Count: 2, Group: 3, Dim: 22}, 3, 9)),
		quickFor(latentFeature, "MatMulHeads/aligned", matMulHeads(2, 17, 192, 128)),
		thorough("Latent/MatMulHeads/many rows", matMulHeads(2, 150, 34, 70)),
		thorough("Latent/many heads", latent(device.Heads{First: 2, Count: 18, Group: 20, Dim: latentDim}, 1, 2)),
		thorough("Attention/wide heads", wideAttention),
	)
}

// wideAttention has whole tiles, and contexts that end within every part of a step.
func wideAttention(b *bench) {
	for _, heads := range append(slices.Clone(wideHeads), device.Heads{Count: 1, Group: 1, Dim: latentDim, Latent: true}) {
		b.attender(style{heads: heads, quick: true}, 80, 80, 80).attend([]int{1, 17, 0}, []int{0, 1, 70}, []int{32, 0, 1}, []int{1, 1, 1})
	}
}

// latent rotates a part of each head in neighbouring pairs, as DeepSeek does, for spans of so many rows.
func latent(heads device.Heads, counts ...int) func(*bench) {
	heads.Latent = true
	return func(b *bench) {
		a := b.attender(style{heads: heads, pairs: 3, interleaved: true, quick: true}, 50, 50)
		a.prefill([]int{35, 2})
		a.attend(counts)
	}
}

func matMulHeads(heads, rows, inputs, outputs int) func(*bench) {
	return func(b *bench) {
		for _, t := range dtypes {
			var matrices []matrix
			var layers []device.Linear
			for h := range heads {
				matrices = append(matrices, b.random(t, outputs, inputs))
				layers = append(layers, device.DenseLinear(matrices[h].Tensor))
			}
			w, err := b.d.LoadExperts(layers)
			b.must(err)
			x := b.random(b.d.InputType(t), rows, heads*inputs)
			for _, out := range []device.DType{device.F32, x.Type} {
				b.expect("MatMulHeads by "+t.String(), out, rows, heads*outputs,
					func(dst device.Tensor) { b.d.MatMulHeads(dst, b.upload(x), w) },
					func(r, c int) (float64, float64) {
						return dot(x.row(r)[c/outputs*inputs:][:inputs], matrices[c/outputs].row(c%outputs))
					})
			}
		}
	}
}
