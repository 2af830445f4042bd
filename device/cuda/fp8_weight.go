//go:build cuda

package cuda

import (
	"slices"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

// widestForRaggedRows is the most outputs for which a weight with block scales gets float32 sums to
// hold a number of rows that is no multiple of rowAlign. A head's would take a gigabyte.
const widestForRaggedRows = 1 << 15

// fp8Weight is what cuBLASLt needs to multiply by a quantised weight. Its codes are those that the weight-only kernels read.
type fp8Weight struct {
	scaled
	byBlock    bool    // or else there is a scale for each row
	inputScale float32 // the checkpoint's, or 0
	factor     float32 // unless it is 0, the product of the weight's one scale and inputScale
}

// prepareFP8 readies w, which was loaded from parts, for FP8 products, if its format asks for them and the library suits it.
func (d *Device) prepareFP8(w *weight, parts []device.Matrix) (err error) {
	f := w.quantized.format
	if f.Code != device.FP8 || f.Inputs != device.FP8 || w.Type == device.F32 || d.lt.library == nil || d.capability < fp8Capability || d.options.Deterministic ||
		w.Rows == 0 || w.Cols == 0 || w.Rows%codeAlign != 0 || w.Cols%codeAlign != 0 {
		return nil
	}
	p := &fp8Weight{scaled: scaled{codes: w.quantized.codes}, byBlock: f.Groups(w.Cols) > 1}
	if p.byBlock && (f.Group != kernels.ScaleBlock || w.Cols%kernels.ScaleBlock != 0) {
		return nil
	}
	if err := d.checkFeature(opcheck.FP8Feature); err != nil {
		return err
	}
	if !d.checking {
		d.lt.keepChecked()
	}
	if !d.mayUseFP8(p) {
		if !d.checking && !d.lt.missed {
			d.lt.missed = true
			d.options.Log.Warn("no FP8 product here suits the weights' scales, so they are multiplied in 16 bits, which is slower in a batch; "+
				"block scales need Hopper and cuBLAS 12.9",
				"block_scales", p.byBlock, "gpu", d.facts.GPU, "cublas", d.facts.CUBLAS)
		}
		return nil
	}

	scales, err := d.readScales(w)
	if err != nil {
		return err
	}
	for _, part := range parts {
		p.inputScale = max(p.inputScale, part.InputScale)
	}
	if p.byBlock {
		if scales = blockScales(scales, f.Groups(w.Cols)); scales == nil {
			return nil
		}
	} else if slices.Min(scales) == slices.Max(scales) {
		p.factor = scales[0] * p.inputScale
	}
	if p.scales, err = d.floats(scales); err != nil {
		return err
	}
	if p.byBlock && w.Rows <= widestForRaggedRows {
		if err := d.reserveSums(w); err != nil {
			return err
		}
	}
	w.fp8 = p
	return d.reserveRounded(w.Cols)
}

// mayUseFP8 reports whether the library and the start-up check allow p's way of scaling.
func (d *Device) mayUseFP8(p *fp8Weight) bool {
	offered := d.lt.offers[byFactor]
	if p.byBlock {
		offered = d.lt.offers[byBlock]
	}
	return offered && mayUse(d, p.quantizer())
}

func (p *fp8Weight) quantizer() kernels.Kernel[kernels.QuantizeArgs] {
	if p.byBlock {
		return kernels.QuantizeByBlock
	}
	return kernels.QuantizeByRow
}

// readScales fetches the scales of a quantised weight, row after row, times their Global.
// To read them from the checkpoint again would mean reading or making the codes again too.
func (d *Device) readScales(w *weight) ([]float32, error) {
	q, groups := w.quantized, w.quantized.format.Groups(w.Cols)
	lines := make([]byte, q.scaling.Bytes())
	d.Read(lines, withPadding(q.scaling))
	if err := device.Sync(d); err != nil {
		return nil, err
	}
	scales := make([]float32, w.Rows*groups)
	for r := range w.Rows {
		line, ofRow := lines[r*q.scaling.Stride:], scales[r*groups:][:groups]
		device.Widen(ofRow, line[factorBytes:][:groups*q.format.Scale.Size()], q.format.Scale)
		for i := range ofRow {
			ofRow[i] *= device.View[float32](line)[kernels.RowGlobal]
		}
	}
	return scales, nil
}

// blockScales lays out for byBlock the scales of rows that have so many each. It returns nil unless the rows of each block share theirs.
func blockScales(ofRows []float32, groups int) (blocks []float32) {
	for block := range slices.Chunk(ofRows, kernels.ScaleBlock*groups) {
		if !slices.Equal(block[groups:], block[:len(block)-groups]) {
			return nil
		}
		blocks = append(blocks, block[:groups]...)
		blocks = append(blocks, make([]float32, intmath.RoundUp(groups, 4)-groups)...)
	}
	return blocks
}
