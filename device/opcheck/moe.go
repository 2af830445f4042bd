package opcheck

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// routing is the expert and the share of each slot, and then the shared expert's share for each row.
type routing struct {
	experts []int
	shares  []float64
}

func logistic(x float32) float64 { return 1 / (1 + math.Exp(-float64(x))) }

// best lists the places of the n largest values, the lowest first among equals.
func best(values []float64, n int) []int {
	order := make([]int, len(values))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(values[b], values[a]) })
	return slices.Sorted(slices.Values(order[:n]))
}

// scoresOf gives each expert's score, and what it is chosen by.
func scoresOf(spec device.RouterSpec, logits, bias []float32) (scores, merits []float64) {
	total := 0.0
	for _, logit := range logits {
		total += math.Exp(float64(logit))
	}
	for e, logit := range logits {
		score := math.Exp(float64(logit)) / total
		if spec.Sigmoid {
			score = logistic(logit)
		}
		scores, merits = append(scores, score), append(merits, score+float64(bias[e]))
	}
	if spec.Groups == 0 {
		return scores, merits
	}
	size := spec.Experts / spec.Groups
	var worth []float64
	for members := range slices.Chunk(merits, size) {
		two := best(members, 2)
		worth = append(worth, members[two[0]]+members[two[1]])
	}
	kept := best(worth, spec.ChosenGroups)
	for e := range merits {
		if !slices.Contains(kept, e/size) {
			merits[e] = math.Inf(-1)
		}
	}
	return scores, merits
}

func route(spec device.RouterSpec, logits matrix, bias, scale []float32) (r routing) {
	for row := range logits.Rows {
		scores, merits := scoresOf(spec, logits.row(row)[:spec.Experts], bias)
		chosen, total := best(merits, spec.Chosen), 1.0
		if spec.Renormalize {
			total = 0
			for _, e := range chosen {
				total += scores[e]
			}
		}
		for _, e := range chosen {
			r.experts, r.shares = append(r.experts, e-spec.First), append(r.shares, scores[e]/total*float64(scale[e]))
		}
	}
	for row := range logits.Rows {
		if spec.SharedGate {
			r.shares = append(r.shares, logistic(logits.row(row)[spec.Experts]))
		} else if spec.Shared {
			r.shares = append(r.shares, 1)
		}
	}
	return r
}

func (b *bench) router(spec device.RouterSpec) device.Router {
	r, err := b.d.NewRouter(spec)
	b.must(err)
	return r
}

var gated = []device.Activation{device.GatedSiLU, device.GatedGELUTanh, device.GatedClampedSiLU}

// experts routes twice with each router, by logits so coarse that many are equal.
func experts(b *bench) {
	for i, c := range []struct{ experts, chosen, rows, outputs, inputs int }{
		{1, 1, 3, 5, 7}, {8, 2, 1, 64, 64}, {5, 5, 9, 33, 31}, {3, 2, 301, 17, 35}, {130, 8, 21, 24, 16},
		{4, 2, 40, 70, 401}, {device.MaxExperts, 3, 2, 3, 2}, {4, 2, 5, 0, 8}, {4, 2, 5, 40, 0}, {8, 2, 33, 48, 96},
	} {
		spec := device.RouterSpec{Experts: c.experts, Chosen: c.chosen, Renormalize: i%2 == 0, MaxRows: c.rows + 3}
		router, t := b.router(spec), dtypes[(i+1)%len(dtypes)]
		for _, activation := range []device.Activation{device.Identity, gated[i%len(gated)]} {
			m := b.moe(router, c.rows, dense(t), c.outputs, c.inputs, activation, i/2%2 == 0)
			for _, rows := range []int{c.rows, c.rows * c.chosen} {
				m.checkExperts(rows, device.F32)
				m.checkExperts(rows, b.d.InputType(t))
			}
			m.checkCombine()
		}
	}
}

// routers checks each way of routing on so many rows.
func routers(rows int) func(*bench) {
	return func(b *bench) {
		for _, spec := range []device.RouterSpec{
			{Experts: 40, Chosen: 3, Sigmoid: true, Renormalize: true, Groups: 8, ChosenGroups: 2, Shared: true},
			{Experts: 64, Chosen: 4, Sigmoid: true, Groups: device.MaxExpertGroups, ChosenGroups: 2},
			{Experts: 5, Chosen: 2, Sigmoid: true, Held: 2},
			{Experts: 7, Chosen: 3, Renormalize: true, Shared: true, SharedGate: true, First: 2, Held: 3},
		} {
			spec.MaxRows = rows
			m := b.moe(b.router(spec), rows, dense(device.F32), 4, 2, device.Identity, true)
			m.checkExperts(rows, device.F32)
			m.checkCombine()
		}
	}
}

// quickExperts checks gated experts on rows, and plain ones on slots, as a model has them.
func quickExperts(t storage, spec device.RouterSpec, inputs, outputs int) func(*bench) {
	return func(b *bench) {
		router, rows := b.router(spec), spec.MaxRows
		b.moe(router, rows, t, outputs, inputs, device.GatedSiLU, false).checkExperts(rows, device.F32)
		down := b.moe(router, rows, t, outputs, inputs, device.Identity, false)
		down.checkExperts(rows*spec.Chosen, device.F32)
		down.checkCombine()
	}
}

// ExpertsFeature names the quick cases for experts that have biases, or a gate other than SiLU, and meet inputs of a type.
func ExpertsFeature(input device.DType) string { return "Other experts/" + input.String() }

// otherExperts checks the experts of ExpertsFeature. Every row chooses both of two.
func otherExperts(t storage, rows, inputs, outputs int) func(*bench) {
	return func(b *bench) {
		router := b.router(device.RouterSpec{Experts: 2, Chosen: 2, MaxRows: rows})
		for _, a := range []device.Activation{device.Identity, device.GatedGELUTanh, device.GatedClampedSiLU} {
			b.moe(router, rows, t, outputs, inputs, a, a != device.GatedGELUTanh).checkExperts(rows, device.F32)
		}
	}
}

func moeCases() []Case {
	cases := []Case{quick("Routers", routers(3)), thorough("Routers/many rows", routers(70))}
	for _, t := range dtypes {
		feature, mxfp4 := ExpertsFeature(t), storage{device.Format{Code: device.FP4, Group: 32, Scale: device.E8M0}, t}
		cases = append(cases, quickFor(feature, "odd width", otherExperts(dense(t), 2, 13, 3)))
		if t == device.F32 {
			cases = append(cases, quickFor(feature, "quantized", otherExperts(mxfp4, 2, 40, 3)))
			continue
		}
		// These have the shapes that a GPU gives to each of its fast kernels.
		cases = append(cases,
			quickFor(feature, "narrow", otherExperts(dense(t), 17, 16, 26)),
			quickFor(feature, "wide", otherExperts(dense(t), 33, 16, 70)),
			quickFor(feature, "few quantized slots", otherExperts(mxfp4, 2, 40, 9)),
			quickFor(feature, "many quantized slots", otherExperts(mxfp4, 9, 40, 9)),
		)
	}
	return cases
}

// moe is a layer of random experts, to which some rows have just been routed.
type moe struct {
	*bench
	name            string
	router          device.Router
	want            routing
	stored          storage
	outputs, inputs int
	layers          []layer
	weight          device.Weight
}

func (b *bench) moe(router device.Router, rows int, t storage, outputs, inputs int, a device.Activation, biases bool) *moe {
	spec := router.Spec()
	logits := newMatrix(device.F32, rows, spec.Logits(), func(int) float32 { return float32(b.rng.IntN(12)-6) / 2 })
	var per device.PerExpert
	bias, scale := make([]float32, spec.Experts), slices.Repeat([]float32{1}, spec.Experts)
	if spec.Sigmoid {
		random := b.random(device.F32, 1, spec.Experts)
		per.Bias, bias = b.upload(random), random.values
	}
	if spec.Shared {
		random := b.random(device.F32, 1, spec.Experts)
		per.Scale, scale = b.upload(random), random.values
	}
	b.d.Route(router, b.upload(logits), per)
	m := &moe{bench: b, router: router, want: route(spec, logits, bias, scale), stored: t, outputs: outputs, inputs: inputs}
	m.name = fmt.Sprintf("%+v of %d x %d %s, activation %d", spec, outputs, inputs, t, a)

	var linears []device.Linear
	for range spec.HeldExperts() {
		l := b.layer(t, outputs, inputs, a, biases)
		m.layers = append(m.layers, l)
		linears = append(linears, l.Linear)
	}
	var err error
	m.weight, err = b.d.LoadExperts(linears)
	b.must(err)
	return m
}

// holds reports whether a row of Combine's src counts: it is a slot of an expert that is held, or the shared expert's.
func (m *moe) holds(slot int) bool {
	return slot >= len(m.want.experts) || m.want.experts[slot] >= 0 && m.want.experts[slot] < len(m.layers)
}

// checkExperts multiplies an input of so many rows: one for each routed row, or for each slot.
func (m *moe) checkExperts(rows int, out device.DType) {
	x, slots := m.bench.inputs(m.stored, rows, m.inputs), len(m.want.experts)
	m.expect(m.name, out, slots, m.outputs,
		func(dst device.Tensor) { m.d.MatMulExperts(dst, m.upload(x), m.weight, m.router) },
		func(slot, col int) (float64, float64) {
			if !m.holds(slot) {
				return 0, math.MaxFloat32
			}
			return m.layers[m.want.experts[slot]].output(x.row(slot*rows/slots), col)
		})
}

func (m *moe) checkCombine() {
	spec, slots := m.router.Spec(), len(m.want.experts)
	t := m.d.SumType(m.d.InputType(m.stored.model))
	src := m.random(t, len(m.want.shares), m.outputs)
	m.expect("combine "+m.name, t, slots/spec.Chosen, m.outputs,
		func(dst device.Tensor) { m.d.Combine(dst, m.upload(src), m.router) },
		func(row, col int) (sum, slack float64) {
			for j := range spec.Terms() {
				slot := row*spec.Chosen + j
				if j == spec.Chosen {
					slot = slots + row
				}
				if m.holds(slot) {
					term := m.want.shares[slot] * float64(src.row(slot)[col])
					sum, slack = sum+term, slack+4e-6*math.Abs(term)
				}
			}
			return sum, slack
		})
}

// damagedRoutes checks that logits that are not finite spoil their own row, and no other.
func damagedRoutes(b *bench) {
	const count, chosen, cols = 6, 2, 8
	nan, inf := float32(math.NaN()), float32(math.Inf(1))
	rows := [][count]float32{{1, 2, 3, 4, 5, 6}, {1, 2, nan, 4, 5, 6}, {nan, nan, nan, nan, nan, nan}, {inf, 2, 3, 4, 5, 6}, {1, 2, 3, 4, 5, -inf}, {}}
	logits := newMatrix(device.F32, len(rows), count, func(i int) float32 { return rows[i/count][i%count] })
	weight, err := b.d.LoadExperts(slices.Repeat([]device.Linear{device.DenseLinear(b.random(device.F32, cols, cols).Tensor)}, count))
	b.must(err)
	for _, spec := range []device.RouterSpec{{}, {Renormalize: true}, {Sigmoid: true}, {Sigmoid: true, Renormalize: true, Groups: 3, ChosenGroups: 1}} {
		spec.Experts, spec.Chosen, spec.MaxRows = count, chosen, len(rows)
		router := b.router(spec)
		slots, sums := b.alloc(device.Padded(device.F32, len(rows)*chosen, cols)), b.alloc(device.Padded(device.F32, len(rows), cols))
		b.d.Route(router, b.upload(logits), device.PerExpert{})
		b.d.MatMulExperts(slots, b.upload(b.random(device.F32, len(rows), cols)), weight, router)
		b.d.Combine(sums, slots, router)
		for i, v := range b.download(sums).values {
			if row := i / cols; math.IsNaN(float64(v)) != (row > 0 && row < len(rows)-1) {
				b.failf("logits %v give %v", rows[row], v)
			}
		}
	}
}
