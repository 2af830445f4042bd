//go:build cuda

package cuda

import (
	"cmp"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
)

// router holds the tables of kernels/route.cuh. The host never reads them: every
// grid follows from the number of rows alone, so a recorded pass serves any routing.
type router struct {
	spec    device.RouterSpec
	slots   kernels.Pointer[kernels.Slot]
	order   kernels.Address
	bundles kernels.Pointer[kernels.Bundle]
	rows    int // of the last Route
}

func (r *router) Spec() device.RouterSpec { return r.spec }

// layout gives the tiling for so many rows, and the most bundles that they can need, in whole bands.
func (r *router) layout(rows int) (t tiling, bundles int) {
	slots := rows * r.spec.Chosen
	t = narrow
	if slots > narrow.slots*r.spec.Experts {
		t = wide
	}
	return t, r.mostBundles(slots, t)
}

// mostBundles allows each expert one that is not full.
func (r *router) mostBundles(slots int, t tiling) int {
	return intmath.RoundUp(min(slots, slots/t.slots+r.spec.HeldExperts()), kernels.MoeBand)
}

// NewRouter implements device.Device.
func (d *Device) NewRouter(spec device.RouterSpec) (device.Router, error) {
	must(spec.Chosen >= 1 && spec.Chosen <= spec.Experts && spec.Experts <= kernels.MaxExperts && spec.Groups <= kernels.MaxExpertGroups, "NewRouter")
	r := &router{spec: spec}
	count := spec.MaxRows * spec.Chosen
	d.mostSlots = max(d.mostSlots, count)
	slots, slotsErr := d.reserve(records[kernels.Slot](spec.MaxRows * spec.Terms()))
	order, orderErr := d.reserve(records[int32](count))
	bundles, bundlesErr := d.reserve(records[kernels.Bundle](r.mostBundles(count, narrow)))
	r.slots = pointer[kernels.Slot](slots)
	r.order = address(order)
	r.bundles = pointer[kernels.Bundle](bundles)
	return r, cmp.Or(slotsErr, orderErr, bundlesErr)
}

// Route implements device.Device.
func (d *Device) Route(routing device.Router, logits device.Tensor, per device.PerExpert) {
	r := routing.(*router)
	must(logits.Type == device.F32 && logits.Cols == r.spec.Logits() && logits.Rows <= r.spec.MaxRows, "Route")
	r.rows = logits.Rows
	t, bundles := r.layout(r.rows)
	a := kernels.RouteArgs{
		Slots: r.slots, Count: int32(r.rows * r.spec.Chosen), Experts: int32(r.spec.Experts),
		Order: r.order, Bundles: r.bundles, BundleCount: int32(bundles), Size: int32(t.slots),
		Logits: address(logits), LogitStride: int64(logits.Stride),
		Chosen: int32(r.spec.Chosen), Renormalize: flag(r.spec.Renormalize), Sigmoid: flag(r.spec.Sigmoid),
		Groups: int32(r.spec.Groups), ChosenGroups: int32(r.spec.ChosenGroups),
		Bias: address(per.Bias), Scale: address(per.Scale),
		Shared: flag(r.spec.Shared), SharedGate: flag(r.spec.SharedGate),
		FirstHeld: int32(r.spec.First), Held: int32(r.spec.HeldExperts()),
	}
	if d.passes.padded && r.rows == d.batch.bucket {
		a.Rows = d.batch.at.rows
	}

	threads := r.rows * kernels.Warp
	blocks := intmath.CeilDiv(threads, maxThreads)
	launch(d, kernels.Route, grid{x: blocks, y: 1, threads: min(threads, maxThreads)}, a)
	if blocks > 1 {
		launch(d, kernels.GroupSlots, grid{x: 1, y: 1, threads: maxThreads}, kernels.GroupSlotsArgs{
			Slots: a.Slots, Count: a.Count, Experts: a.Experts,
			Order: a.Order, Bundles: a.Bundles, BundleCount: a.BundleCount, Size: a.Size,
		})
	}
}

// MatMulExperts implements device.Device.
func (d *Device) MatMulExperts(dst, x device.Tensor, w device.Weight, routing device.Router) {
	m, r := w.(*weight), routing.(*router)
	must(m.experts == r.spec.HeldExperts() && dst.Rows == r.rows*r.spec.Chosen && dst.Cols == m.outputs &&
		(dst.Type == device.F32 || dst.Type == x.Type) && (x.Rows == dst.Rows || x.Rows == r.rows) && x.Cols == m.Cols, "MatMulExperts")
	if x.Type != m.Type {
		d.fail(mixedTypes(m.Type, x.Type))
	}
	if dst.Rows == 0 {
		return
	}
	t, bundles := r.layout(r.rows)
	a := tileArgs(dst, x, m)
	a.Bundles, a.Order, a.SlotsPerRow = r.bundles, r.order, int32(dst.Rows/x.Rows)
	onHopper := t == wide && d.choose(m.shape(r.rows, dst.Type)).Candidate == tuning.WgmmaProduct
	switch {
	case onHopper && d.suitsWgmma(x, m):
		d.multiplyTiles(a, x, m, wgmma, bundles)
	case onHopper && d.suitsWgmmaFP8(x, m):
		d.expertsInFP8(a, x, m, bundles)
	case m.quantized != nil:
		d.quantizedExperts(dst, x, m, r)
	default:
		d.multiplyTiles(a, x, m, t, bundles)
	}
}

// Combine implements device.Device.
func (d *Device) Combine(dst, src device.Tensor, routing device.Router) {
	r := routing.(*router)
	must(isSum(dst) && isSum(src) && dst.Rows == r.rows && src.Rows == r.rows*r.spec.Terms() && dst.Cols == src.Cols, "Combine")
	each := width(dst, src)
	launch(d, kernels.Combine, across(dst.Rows, dst.Cols/each), kernels.CombineArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		Src: address(src), SrcStride: int64(src.Stride), SrcType: int32(src.Type),
		Slots: r.slots, Chosen: int32(r.spec.Chosen), Shared: flag(r.spec.Shared),
		Cols: int32(dst.Cols), Width: int32(each),
	})
}
