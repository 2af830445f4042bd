package opcheck

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"lockstep/device"
)

// routing is the expert and the share of each slot.
type routing struct {
	experts []int
	shares  []float64
}

func route(spec device.RouterSpec, logits matrix) (r routing) {
	for row := range logits.Rows {
		scores, order := logits.row(row), make([]int, spec.Experts)
		for e := range order {
			order[e] = e
		}
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(scores[b], scores[a]) })
		chosen, total := slices.Sorted(slices.Values(order[:spec.Chosen])), 0.0
		if spec.Renormalize {
			order = chosen
		}
		for _, e := range order {
			total += math.Exp(float64(scores[e]))
		}
		for _, e := range chosen {
			r.experts, r.shares = append(r.experts, e), append(r.shares, math.Exp(float64(scores[e]))/total)
		}
	}
	return r
}

func (b *bench) router(spec device.RouterSpec) device.Router {
	r, err := b.d.NewRouter(spec)
	b.must(err)
	return r
}

// experts routes twice with each router, by logits so coarse that many are equal.
func experts(b *bench) {
	for i, c := range []struct{ experts, chosen, rows, outputs, inputs int }{
		{1, 1, 3, 5, 7}, {8, 2, 1, 64, 64}, {5, 5, 9, 33, 31}, {3, 2, 301, 17, 35}, {130, 8, 21, 24, 16},
		{4, 2, 40, 70, 401}, {device.MaxExperts, 3, 2, 3, 2}, {4, 2, 5, 0, 8}, {4, 2, 5, 40, 0}, {8, 2, 33, 48, 96},
	} {
		spec := device.RouterSpec{Experts: c.experts, Chosen: c.chosen, Renormalize: i%2 == 0, MaxRows: c.rows + 3}
		router, t := b.router(spec), dtypes[(i+1)%len(dtypes)]
		for _, activation := range []device.Activation{device.Identity, device.GatedSiLU} {
			m := b.moe(router, c.rows, dense(t), c.outputs, c.inputs, activation)
			for _, rows := range []int{c.rows, c.rows * c.chosen} {
				m.checkExperts(rows, device.F32)
				m.checkExperts(rows, b.d.InputType(t))
			}
			m.checkCombine()
		}
	}
}

// quickExperts checks gated experts on rows, and plain ones on slots, as a model has them.
func quickExperts(t storage, spec device.RouterSpec, inputs, outputs int) func(*bench) {
	return func(b *bench) {
		router, rows := b.router(spec), spec.MaxRows
		b.moe(router, rows, t, outputs, inputs, device.GatedSiLU).checkExperts(rows, device.F32)
		down := b.moe(router, rows, t, outputs, inputs, device.Identity)
		down.checkExperts(rows*spec.Chosen, device.F32)
		down.checkCombine()
	}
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

func (b *bench) moe(router device.Router, rows int, t storage, outputs, inputs int, a device.Activation) *moe {
	spec := router.Spec()
	logits := newMatrix(device.F32, rows, spec.Experts, func(int) float32 { return float32(b.rng.IntN(12)-6) / 2 })
	b.d.Route(router, b.upload(logits), device.PerExpert{})
	m := &moe{bench: b, router: router, want: route(spec, logits), stored: t, outputs: outputs, inputs: inputs}
	m.name = fmt.Sprintf("%+v of %d x %d %s, activation %d", spec, outputs, inputs, t, a)

	var linears []device.Linear
	for range spec.Experts {
		l := b.layer(t, outputs, inputs, a, false)
		m.layers = append(m.layers, l)
		linears = append(linears, l.Linear)
	}
	var err error
	m.weight, err = b.d.LoadExperts(linears)
	b.must(err)
	return m
}

// checkExperts multiplies an input of so many rows: one for each routed row, or for each slot.
func (m *moe) checkExperts(rows int, out device.DType) {
	x, slots := m.bench.inputs(m.stored, rows, m.inputs), len(m.want.experts)
	m.expect(m.name, out, slots, m.outputs,
		func(dst device.Tensor) { m.d.MatMulExperts(dst, m.upload(x), m.weight, m.router) },
		func(slot, col int) (float64, float64) {
			return m.layers[m.want.experts[slot]].output(x.row(slot*rows/slots), col)
		})
}

func (m *moe) checkCombine() {
	chosen := m.router.Spec().Chosen
	src := m.random(device.F32, len(m.want.experts), m.outputs)
	m.expect("combine "+m.name, device.F32, src.Rows/chosen, m.outputs,
		func(dst device.Tensor) { m.d.Combine(dst, m.upload(src), m.router) },
		func(row, col int) (sum, slack float64) {
			for slot := row * chosen; slot < (row+1)*chosen; slot++ {
				term := m.want.shares[slot] * float64(src.row(slot)[col])
				sum, slack = sum+term, slack+4e-6*math.Abs(term)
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
	for _, renormalize := range []bool{false, true} {
		router := b.router(device.RouterSpec{Experts: count, Chosen: chosen, Renormalize: renormalize, MaxRows: len(rows)})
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
