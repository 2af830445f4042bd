// Package opcheck holds every device to one table of cases: odd sizes, guarded outputs, and
// answers worked out in float64 straight from each op's definition.
//
// The tests run all of them, through devicetest. A GPU runs the quick ones each time it starts.
package opcheck

import (
	"fmt"
	"slices"

	"lockstep/device"
)

// The batches of the quick cases stay within these limits.
const (
	QuickRows  = 256 // and as many positions in a sequence
	QuickDraws = 8
)

// Case is a check of one op, or of a few that only work together.
type Case struct {
	Name string
	// Quick cases are small. Between them they reach every kernel of every device.
	Quick bool
	// Feature, unless it is empty, names something that most models do without. A GPU puts
	// such a quick case off until the feature is first needed.
	Feature string
	run     func(*bench)
}

// Cases returns the table. A new op needs a quick case for each of its kernels, and a thorough one for odd sizes.
func Cases() []Case {
	cases := []Case{
		quick("Select", selectRows),
		quick("Pool", pool(37)),
		quick("Sample", eachKindOfDraw),
		quick("RoPE", rope),
		quick("Elementwise", elementwise(2, 21, 40)),
		quick("Attention/shared keys and values", sharedKV(quickHeads(32))),
		quick("Attention/narrow sums", narrowSums(style{})),
		quickFor(FP8CacheFeature, "narrow sums", narrowSums(style{fp8: true, scales: layerScales})),
		quick("Attention/window cache", quickWindowCache),
		quick("Attention/position bias", quickPositionBias),
		quick("Experts/many rows", quickExperts(dense(device.F32), device.RouterSpec{Experts: 3, Chosen: 2, MaxRows: 33, Renormalize: true}, 37, 5)),

		thorough("AddNorm", addNorm),
		thorough("MatMul", matMul(device.Identity)),
		thorough("Gated", matMul(device.GatedSiLU)),
		thorough("GELU", matMul(device.GELU)),
		thorough("GELUTanh", matMul(device.GELUTanh)),
		thorough("GatedGELUTanh", matMul(device.GatedGELUTanh)),
		thorough("GatedGELU", matMul(device.GatedGELU)),
		thorough("LoadViews", loadViews),
		thorough("Attention", attention),
		thorough("LongAttention", longAttention),
		thorough("NarrowAttention", narrowAttention),
		thorough("Window", window),
		thorough("Bidirectional", bidirectional),
		thorough("WindowBothWays", windowBothWays),
		thorough("PositionBias", positionBias),
		thorough("HeadNorm", headNorm),
		thorough("SharedKV", sharedKV(awkwardHeads[2], awkwardHeads[7], wideHeads[0], wideHeads[1], wideHeads[2])),
		thorough("LongElementwise", elementwise(2, 1, 8211)),
		thorough("Rotation", rotation),
		thorough("Scoring", scoring),
		thorough("CacheGroups", cacheGroups),
		thorough("Experts", experts),
		thorough("DamagedRoutes", damagedRoutes),
		thorough("PoolWidths", pool(1, 1030)),
		thorough("Greedy", greedy),
		thorough("Frequencies", frequencies),
		thorough("NotFinite", notFinite),
		thorough("LargeVocabulary", largeVocabulary),
		thorough("Adjustments", adjustments),
		thorough("PendingToken", pendingToken),
		thorough("Pass", pass),
		thorough("SteadyState", steadyState),
	}
	cases = append(cases, fp8CacheCases()...)
	for _, t := range dtypes {
		cases = append(cases,
			quick("Embed/"+t.String(), embed(t)),
			quick("AddNorm/"+t.String(), quickAddNorm(t)),
			quick("MatMul/"+t.String(), quickMatMul(t)),
			quick("Activation/"+t.String(), quickActivations(t)),
			quick("Experts/odd width/"+t.String(), quickExperts(dense(t), device.RouterSpec{Experts: 35, Chosen: 2, MaxRows: 1}, 37, 3)),
		)
	}
	// These have the shapes that a GPU gives to its tensor cores.
	for _, t := range []device.DType{device.F16, device.BF16} {
		cases = append(cases,
			quick("GEMV/"+t.String(), quickGEMV(t)),
			quick("Experts/narrow/"+t.String(), quickExperts(dense(t), device.RouterSpec{Experts: 1, Chosen: 1, MaxRows: 19}, 72, 30)),
			quick("Experts/wide/"+t.String(), quickExperts(dense(t), device.RouterSpec{Experts: 1, Chosen: 1, MaxRows: 67}, 72, 62)),
		)
	}
	cases = append(cases, Attention(24, 9))
	for _, dim := range commonDims {
		cases = append(cases, Attention(dim, 67))
	}
	cases = slices.Concat(cases, headKindCases(), indexCases(), streamCases(), nGramCases())
	cases = append(cases, quickQuantizedCases()...)
	cases = append(cases, fp8Cases()...)
	cases = append(cases, deltaNetCases()...)
	cases = append(cases, moeCases()...)
	cases = append(cases, candidateCases()...)
	return append(cases, quantizedCases()...)
}

func quick(name string, run func(*bench)) Case { return Case{Name: name, Quick: true, run: run} }

// quickFor is a quick case of a feature.
func quickFor(feature, name string, run func(*bench)) Case {
	return Case{Name: feature + "/" + name, Quick: true, Feature: feature, run: run}
}

func thorough(name string, run func(*bench)) Case { return Case{Name: name, run: run} }

// Attention is the quick case for heads of a size, with a span of so many rows beside two that decode.
func Attention(dim, rows int) Case {
	return quick(fmt.Sprint("Attention/", dim), quickAttention(style{}, dim, rows))
}

// Experts is a case for experts of a size that the caller chooses. It routes spec.MaxRows rows.
func Experts(stored device.DType, spec device.RouterSpec, inputs, outputs int) Case {
	return thorough(fmt.Sprintf("Experts/%d x %d/%s", outputs, inputs, stored), quickExperts(dense(stored), spec, inputs, outputs))
}

// Mismatch is the error of a case to which a device gave a wrong answer.
type Mismatch struct{ Detail string }

func (m *Mismatch) Error() string { return m.Detail }

// Run runs the case on d, with the same inputs each time, up to the first wrong answer. The error
// is a *Mismatch or the device's own. worst is the largest error in a tensor, as a share of what was allowed.
// What the case allocates stays allocated.
func (c Case) Run(d device.Device) (worst float64, err error) {
	b := &bench{d: d, rng: seededRNG(1)}
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case abort:
			worst, err = b.worst, cause.err
		default:
			panic(cause)
		}
	}()
	c.run(b)
	return b.worst, nil
}
