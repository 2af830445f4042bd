//go:build cuda

package cuda

import (
	"slices"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

func (d *Device) expertProbes(types []device.DType) []probe {
	// A gated result multiplies the rounding of two sums. Tensor cores also truncate as they add.
	tolerance := 5 * tolerances[device.F32]
	all := []probe{{name: "route, group_slots, moe_plain, combine", tolerance: tolerance, run: func(t *trial) []float32 {
		// No tensor-core kernel takes 37 inputs.
		results := probeExperts(t, device.F32, device.RouterSpec{Experts: 3, Chosen: 2, MaxRows: 33, Renormalize: true}, 37, 5)
		for _, typ := range types {
			results = append(results, probeExperts(t, typ, device.RouterSpec{Experts: 35, Chosen: 2, MaxRows: 1}, 37, 3)...)
		}
		return results
	}}}
	for kind, k := range moeKernels {
		if mayUse(d, k) {
			// One bundle reaches into every warp of a block.
			spec := device.RouterSpec{Experts: 1, Chosen: 1, MaxRows: kind.slots/2 + 3}
			all = append(all, probe{
				name: k.String(), tolerance: tolerance, retire: func() { d.kernels[k].retired = true },
				run: func(t *trial) []float32 {
					return probeExperts(t, kind.stored, spec, kernels.MoeDepth+8, kind.outputs/2-2)
				},
			})
		}
	}
	return all
}

// probeExperts gives the combined results of gated experts on rows, and of plain ones on slots.
func probeExperts(t *trial, stored device.DType, spec device.RouterSpec, inputs, outputs int) (results []float32) {
	rows, slots := spec.MaxRows, spec.MaxRows*spec.Chosen
	r, err := t.d.NewRouter(spec)
	t.keep(err)
	logits, products, dst := t.floats(rows, spec.Experts), t.output(device.F32, slots, outputs), t.output(device.F32, rows, outputs)
	for _, c := range []struct {
		device.Activation
		rows int
	}{{device.GatedSiLU, rows}, {device.Identity, slots}} {
		experts := make([]device.Linear, spec.Experts)
		for i := range experts {
			experts[i] = t.linear(stored, outputs, inputs, c.Activation)
		}
		w, err := t.d.LoadExperts(experts)
		t.keep(err)
		x := t.input(stored, c.rows, inputs)
		if t.err != nil {
			return nil
		}
		t.d.Route(r, logits)
		t.d.MatMulExperts(products, x, w, r)
		t.d.Combine(dst, products, r)
		results = slices.Concat(results, t.download(dst))
	}
	return results
}
