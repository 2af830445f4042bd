package devicetest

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
		input := b.d.InputType(t)
		for _, activation := range []device.Activation{device.Identity, device.GatedSiLU} {
			name := fmt.Sprintf("%+v in %s, activation %d", c, t, activation)
			logits := newMatrix(device.F32, c.rows, c.experts, func(int) float32 { return float32(b.rng.IntN(12)-6) / 2 })
			b.d.Route(router, b.upload(logits))
			want := route(spec, logits)
			slots := len(want.experts)

			layers, linears := make([]layer, c.experts), make([]device.Linear, c.experts)
			for e := range layers {
				layers[e] = b.layer(t, c.outputs, c.inputs, activation, false)
				linears[e] = layers[e].Linear
			}
			weight, err := b.d.LoadExperts(linears)
			b.must(err)
			for _, rows := range []int{c.rows, slots} {
				x := b.random(input, rows, c.inputs)
				for _, out := range []device.DType{device.F32, input} {
					b.expect(name, out, slots, c.outputs,
						func(dst device.Tensor) { b.d.MatMulExperts(dst, b.upload(x), weight, router) },
						func(slot, col int) (float64, float64) {
							return layers[want.experts[slot]].output(x.row(slot*rows/slots), col)
						})
				}
			}

			src := b.random(device.F32, slots, c.outputs)
			b.expect("combine "+name, device.F32, c.rows, c.outputs,
				func(dst device.Tensor) { b.d.Combine(dst, b.upload(src), router) },
				func(row, col int) (sum, slack float64) {
					for slot := row * c.chosen; slot < (row+1)*c.chosen; slot++ {
						term := want.shares[slot] * float64(src.row(slot)[col])
						sum, slack = sum+term, slack+4e-6*math.Abs(term)
					}
					return sum, slack
				})
		}
	}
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
		b.d.Route(router, b.upload(logits))
		b.d.MatMulExperts(slots, b.upload(b.random(device.F32, len(rows), cols)), weight, router)
		b.d.Combine(sums, slots, router)
		for i, v := range b.download(sums).values {
			if row := i / cols; math.IsNaN(float64(v)) != (row > 0 && row < len(rows)-1) {
				b.Fatalf("logits %v give %v", rows[row], v)
			}
		}
	}
}
