//go:build cuda

package cuda

import (
	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
)

// tiling is the extent of a block of one of Lockstep's own products: slots by rows of the matrix.
// It follows from the template arguments at the end of kernels/moe_mma.cuh.
type tiling struct{ slots, outputs, stages, threads, extraBytes int }

var (
	narrow   = tiling{32, 64, 5, kernels.MoeThreads, 0}
	wide     = tiling{128, 128, 3, kernels.MoeThreads, 0}
	wgmma    = tiling{kernels.WgmmaRows, kernels.WgmmaLines, kernels.WgmmaStages, kernels.WgmmaThreads, kernels.WgmmaAlign}
	wgmmaFP8 = tiling{kernels.WgmmaRows, kernels.WgmmaLinesFP8, kernels.WgmmaStagesFP8, kernels.WgmmaThreads, kernels.WgmmaAlign + 8*kernels.WgmmaThreads}
)

// tilingFor is that of a dense layer's product with so many rows. Both give the same bits, and the wide one is faster if it fills the GPU.
func (d *Device) tilingFor(rows int, w *weight) tiling {
	blocks := intmath.CeilDiv(rows, wide.slots) * intmath.CeilDiv(w.Rows, wide.outputs)
	if rows <= 2*narrow.slots || 2*blocks < d.facts.Multiprocessors {
		return narrow
	}
	return wide
}

// grid has the blocks for so many bundles. Those of experts are whole bands.
func (t tiling) grid(w *weight, bundles int) grid {
	columns, band := intmath.CeilDiv(w.Rows/max(w.experts, 1), t.outputs), min(max(bundles, 1), kernels.MoeBand)
	return grid{band * columns, intmath.CeilDiv(bundles, band), t.threads, t.stages*(t.slots+t.outputs)*kernels.StageBytes + t.extraBytes}
}

// plainGrid is that of the plain kernels, with the number of blocks that share a bundle.
func (t tiling) plainGrid(outputs, bundles int) (g grid, parts int) {
	parts = t.slots / kernels.PlainSlots
	return grid{x: parts * intmath.CeilDiv(outputs, kernels.Warp), y: bundles, threads: kernels.PlainWarps * kernels.Warp}, parts
}

type tileKind struct {
	tiling
	stored device.DType
}

var tileKernels = map[tileKind]kernels.Kernel[kernels.MoEArgs]{
	{narrow, device.F16}:  kernels.MoENarrowFloat16,
	{narrow, device.BF16}: kernels.MoENarrowBFloat16,
	{wide, device.F16}:    kernels.MoEWideFloat16,
	{wide, device.BF16}:   kernels.MoEWideBFloat16,
	{wgmma, device.F16}:   kernels.WgmmaProductFloat16,
	{wgmma, device.BF16}:  kernels.WgmmaProductBFloat16,
}

// finishesInTile reports whether these products can apply w's activation themselves.
func (w *weight) finishesInTile() bool {
	return w.activation == device.Identity || w.activation.Gated() && w.activation != device.GatedGELU
}

// tileArgs describes the product of a dense layer. It has no weight if that is quantised.
func tileArgs(dst, x device.Tensor, w *weight) kernels.MoEArgs {
	return kernels.MoEArgs{
		Dst: address(dst), DstStride: int64(dst.Stride), DstType: int32(dst.Type),
		X: address(x), XStride: int32(x.Stride), SlotsPerRow: 1, Rows: int32(x.Rows),
		W: address(w.Tensor), WStride: int32(w.Stride), Inputs: int32(w.Cols), Outputs: int32(w.outputs),
		Bias: address(w.bias), Activation: int32(w.activation),
	}
}

// multiplyRows does the whole of a dense layer, as one expert that has every row.
func (d *Device) multiplyRows(dst, x device.Tensor, w *weight, t tiling) {
	d.multiplyTiles(tileArgs(dst, x, w), x, w, t, intmath.CeilDiv(x.Rows, t.slots))
}

// multiplyTiles launches the product that a describes.
func (d *Device) multiplyTiles(a kernels.MoEArgs, x device.Tensor, w *weight, t tiling, bundles int) {
	k, exists := tileKernels[tileKind{t, w.Type}]
	if t == wgmma {
		d.candidateOps++
	}
	if exists && aligned(8, x) && mayUse(d, k) {
		launch(d, k, t.grid(w, bundles), a)
		return
	}
	if !exists || !aligned(8, x) {
		d.warnOfPlain("this product", func() []any { return []any{"type", w.Type, "inputs", w.Cols, "outputs", w.outputs} })
	}
	g, parts := t.plainGrid(w.outputs, bundles)
	launch(d, kernels.MoEPlain, g, kernels.MoEPlainArgs{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType,
		X: a.X, XStride: a.XStride, SlotsPerRow: a.SlotsPerRow, Rows: a.Rows,
		W: a.W, WStride: a.WStride, Inputs: a.Inputs, Outputs: a.Outputs,
		Bias: a.Bias, Activation: a.Activation, Bundles: a.Bundles, Order: a.Order,
		Type: int32(w.Type), Parts: int32(parts),
	})
}

func (d *Device) suitsWgmma(x device.Tensor, w *weight) bool {
	return d.hasWgmma() && w.quantized == nil && w.Type != device.F32 && aligned(8, x)
}

// takesFP8Slots reports whether experts may be multiplied in FP8.
func (d *Device) takesFP8Slots(w *weight) bool {
	if w.quantized == nil || !d.hasWgmma() || d.options.Deterministic || w.Type == device.F32 {
		return false
	}
	f := w.quantized.format
	return f.Code == device.FP8 && f.Inputs == device.FP8 && w.Cols > 0 && w.Cols%kernels.ScaleBlock == 0 &&
		(f.Groups(w.Cols) == 1 || f.Group == kernels.ScaleBlock)
}

// reserveSlots makes room for the rounded inputs of such experts, if a candidate may need that.
func (d *Device) reserveSlots(w *weight) error {
	bytes := d.mostSlots * w.Cols
	if !d.mayChoose(tuning.WgmmaProduct) || !d.takesFP8Slots(w) || bytes <= d.slots.codes.Cols {
		return nil
	}
	codes, err := d.reserve(byteRows(1, bytes, 1))
	if err != nil {
		return err
	}
	scales, err := d.reserve(device.Dense(device.F32, 1, bytes/kernels.ScaleBlock))
	if err == nil {
		d.slots = scaled{codes, scales}
	}
	return err
}

func (d *Device) suitsWgmmaFP8(x device.Tensor, w *weight) bool {
	return d.takesFP8Slots(w) && aligned(4, x) && x.Rows*x.Cols <= d.slots.codes.Cols
}

// expertsInFP8 rounds x, with a scale for each block of a row, and launches the product that a describes.
func (d *Device) expertsInFP8(a kernels.MoEArgs, x device.Tensor, w *weight, bundles int) {
	d.candidateOps++
	codes, scales, q := address(d.slots.codes), address(d.slots.scales), w.args(0)
	launch(d, kernels.QuantizeByBlock, byRows(x.Rows, x.Cols/4, maxThreads), kernels.QuantizeArgs{
		X: address(x), XStride: int64(x.Stride), XType: int32(x.Type), Cols: int32(x.Cols),
		Codes: codes, CodeStride: int64(x.Cols), Scales: scales, PartRows: 1,
	})
	k := kernels.WgmmaExpertsFP8BFloat16
	if w.Type == device.F16 {
		k = kernels.WgmmaExpertsFP8Float16
	}
	launch(d, k, wgmmaFP8.grid(w, bundles), kernels.ExpertsFP8Args{
		Dst: a.Dst, DstStride: a.DstStride, DstType: a.DstType, X: codes, XStride: int32(x.Cols), XScales: scales, SlotsPerRow: a.SlotsPerRow,
		Codes: q.Codes, CodePitch: q.CodePitch, Scaling: q.Scaling, ScalingPitch: q.ScalingPitch, ScaleType: q.ScaleType, Group: q.Group,
		Inputs: a.Inputs, Outputs: a.Outputs, Bias: a.Bias, Activation: a.Activation, Bundles: a.Bundles, Order: a.Order,
	})
}
