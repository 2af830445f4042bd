package cpu

import (
	"fmt"
	"unsafe"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// A task multiplies a block of rows by a run of panels, a slice of the inputs at a time.
// The block's slice, 216 KiB at most, stays in any second-level cache while the panels pass.
const (
	blockRows  = 144
	sliceBytes = 1536 // of a row
	runPanels  = 8
)

// streamAhead is how far ahead weights that are read only once are prefetched, in bytes.
const streamAhead = 6 << 10

// spareRows is the most rows whose product needs all of memory's speed for its weights.
const spareRows = 24

// MatMul implements device.Device.
func (d *Device) MatMul(dst, x device.Tensor, w device.Weight) { d.matMulHeads(dst, x, w.(*weight), 1) }

// MatMulHeads implements device.Device.
func (d *Device) MatMulHeads(dst, x device.Tensor, w device.Weight) {
	d.matMulHeads(dst, x, w.(*weight), x.Cols/w.(*weight).inputs)
}

func (d *Device) matMulHeads(dst, x device.Tensor, w *weight, heads int) {
	if dst.Rows != x.Rows {
		panic(fmt.Sprintf("cpu: MatMul of %v into %v", x.Shape, dst.Shape))
	}
	blocks := intmath.CeilDiv(x.Rows, blockRows)
	d.matMul = matMulOp{d.newGEMM(dst.ColRange(0, dst.Cols/heads), x.ColRange(0, x.Cols/heads), w, heads*blocks), x.Rows, blocks}
	d.pool.run(&d.matMul, heads*blocks*d.matMul.runs)
}

// matMulOp multiplies one block of rows by one run of panels of one head in each task.
type matMulOp struct {
	gemm
	rows, blocks int
}

func (o *matMulOp) run(wk *worker, task int) {
	head, block, run := task/o.runs/o.blocks, task/o.runs%o.blocks, task%o.runs
	first := block * o.rows / o.blocks
	rows := (block+1)*o.rows/o.blocks - first
	lo, _ := o.outputBytes(run)
	o.apply(wk, o.dst.at(first, head*o.w.outputs*o.dstType.Size()+lo), o.x.at(first, head*o.w.inputs*o.inputSize), rows, head, run)
}

// gemm is the arguments of a matrix multiply, as the kernels take them.
type gemm struct {
	dst, x     operand
	w          *weight
	kernel     gemmFunc
	dstType    device.DType
	scaled     scaledKernel // in place of kernel, for a quantised weight
	inputSize  int          // of a number of x, in bytes
	sliceSteps int
	runs       int // into which a matrix's panels are cut
}

// newGEMM suits its runs to the number of blocks of rows.
func (d *Device) newGEMM(dst, x device.Tensor, w *weight, blocks int) gemm {
	if dst.Cols != w.outputs || x.Cols != w.inputs || !w.fits(x) {
		panic(fmt.Sprintf("cpu: multiply of %v by %d x %d into %v", x.Shape, w.outputs, w.inputs, dst.Shape))
	}
	if dst.Rows == 0 {
		return gemm{w: w}
	}
	g := gemm{dst: operandOf(dst), x: operandOf(x), w: w, kernel: d.k.gemm[w.dtype], dstType: dst.Type, inputSize: x.Type.Size()}
	if x.Type == device.BF16 {
		g.kernel = d.k.dot
	}
	g.sliceSteps = evenSlice(w.steps, g.inputBytes(w.steps))
	if q := w.quantized; q != nil {
		g.sliceSteps, g.scaled = w.sliceSteps, d.k.scaled[q.in].of(q.code)
		if q.in == inInt8 {
			g.x = d.round(x, w)
		}
	}
	// Threads finish together only if each has many tasks.
	const tasksPerThread = 12
	g.runs = min(max(intmath.CeilDiv(w.panels, runPanels), intmath.CeilDiv(tasksPerThread*len(d.pool.workers), blocks)), w.panels)
	return g
}

// fits reports whether the kernels can read whole steps of x.
func (w *weight) fits(x device.Tensor) bool {
	if q := w.quantized; q != nil {
		return x.Stride >= w.steps*q.depth() && (q.in == inInt8 || (q.in == inBF16) == (x.Type == device.BF16))
	}
	return x.Stride >= w.steps*stepDepth(w.dtype)
}

// evenSlice is the steps of a slice, for a panel of so many that read so much of a row of x.
func evenSlice(steps, inputBytes int) int {
	return intmath.CeilDiv(steps, max(1, intmath.CeilDiv(inputBytes, sliceBytes)))
}

// inputBytes is how much of a row of x a panel's first steps read.
func (g *gemm) inputBytes(steps int) int {
	if q := g.w.quantized; q != nil {
		return q.inputBytes(steps, q.groupSteps)
	}
	return steps * stepDepth(g.w.dtype) * g.inputSize
}

// panels is the range of a run.
func (g *gemm) panels(run int) (first, end int) {
	return run * g.w.panels / g.runs, (run + 1) * g.w.panels / g.runs
}

// outputBytes is the part of a row of dst that a run sets.
func (g *gemm) outputBytes(run int) (lo, hi int) {
	first, end := g.panels(run)
	return first * g.w.width() * g.dstType.Size(), min(end*g.w.width(), g.w.outputs) * g.dstType.Size()
}

// slice is some steps of a panel.
type slice struct{ panel, step, steps int }

// apply sets the start of each row of dst to the outputs of one run of an expert for that row of x.
func (g *gemm) apply(wk *worker, dst, x operand, rows, expert, run int) {
	w, sliceSteps := g.w, g.sliceSteps
	inOrder := rows <= wk.streamRows // memory is fastest so
	if inOrder && w.quantized == nil {
		sliceSteps = w.steps
	}
	first, end := g.panels(run)
	scratch := operand{device.Raw(wk.floats((end - first + 1) * rows * panelCols)), 4 * panelCols}

	for s := (slice{panel: first}); s.panel < end; {
		s.steps = min(sliceSteps, w.steps-s.step)
		next, last := slice{panel: s.panel + 1, step: s.step}, s.step+s.steps == w.steps
		switch {
		case inOrder && !last:
			next = slice{panel: s.panel, step: s.step + s.steps}
		case next.panel == end && !last:
			next = slice{panel: first, step: s.step + s.steps}
		case next.panel == end || inOrder:
			next.step = 0
		}

		out, cols := dst.at(0, (s.panel-first)*w.width()*g.dstType.Size()), min(w.width(), w.outputs-s.panel*w.width())
		sums, direct := out, w.activation == device.Identity && g.dstType == device.F32 && cols == panelCols
		if !direct && s.steps == w.steps {
			sums = scratch
		} else if !direct {
			sums = scratch.at((s.panel-first)*rows, 0)
		}
		g.multiply(wk, sums, x, rows, expert, s, next)
		if last && !direct {
			g.finish(wk, out, sums, scratch.at((end-first)*rows, 0), rows, cols)
		}
		s = next
	}
}

// multiply adds a slice to the sums, in tiles of nearly equal height. Between them
// the tiles prefetch the next slice, unless the warmer wants the last one.
func (g *gemm) multiply(wk *worker, sums, x operand, rows, expert int, s, next slice) {
	var start *[panelCols]float32
	if s.step == 0 {
		start = g.w.start(expert, s.panel)
	}
	if s.steps == 0 {
		for r := range rows {
			copy(sums.row(r, panelCols), start[:])
		}
		return
	}
	offset, length := g.w.offset(expert, s.panel, s.step), g.w.headBytes+s.steps*g.w.stepBytes
	fetches, height := s.steps*g.w.stepBytes/64, wk.rows // of a tile
	if g.w.quantized != nil {
		fetches, height = 2*fetches, g.scaled.rows
	}
	tiles := intmath.CeilDiv(rows, height)
	distance, fetching := g.w.offset(expert, next.panel, next.step)-offset, tiles
	if rows <= wk.streamRows {
		distance = streamAhead
	}
	var warm uintptr
	var warmBytes int
	if rows > spareRows {
		if warm, warmBytes = wk.warmer.take(length); warmBytes > 0 {
			fetching--
		}
	}

	weights, inputs := g.w.data[offset:], x.at(0, g.inputBytes(s.step))
	ahead, hop := uintptr(unsafe.Pointer(&weights[0]))+uintptr(distance), intmath.CeilDiv(length, fetches*fetching)
	q, least, taller := g.w.quantized, rows/tiles, rows%tiles
	var h head
	if q != nil {
		h = q.head(weights)
	}
	for row := 0; row < rows; tiles-- {
		if tiles == 1 && warmBytes > 0 {
			ahead, hop = warm, intmath.CeilDiv(warmBytes, fetches)
		}
		n := least
		if tiles <= taller {
			n++
		}
		c, a := (*float32)(unsafe.Pointer(&sums.data[row*sums.stride])), &inputs.data[row*x.stride]
		if q != nil {
			g.scaled.run(c, sums.stride, a, x.stride, &weights[g.w.headBytes], n, s.steps, start, ahead, hop,
				q.groupSteps, h.factors, &h.scales[0], int(q.format.Scale), q.scalePitch, &h.zeros[0], q.zeroPitch, q.table, &wk.totals[0])
		} else {
			g.kernel(c, sums.stride, a, x.stride, &weights[0], n, s.steps, start, ahead, hop)
		}
		ahead += uintptr(fetches * hop)
		row += n
	}
}

// finish turns rows of a panel's sums into the first cols numbers of dst's. tail has room for as many.
func (g *gemm) finish(wk *worker, dst, sums, tail operand, rows, cols int) {
	switch activate := wk.activate[g.w.activation][g.dstType]; {
	case g.w.activation == device.Identity:
		for r := range rows {
			wk.store(dst.at(r, 0).data, sums.row(r, cols), g.dstType)
		}
	case cols == g.w.width():
		activate(&dst.data[0], dst.stride, &sums.row(0, panelCols)[0], rows)
	default:
		// A shard may end anywhere, so a tail goes through the vector arithmetic too.
		activate(&tail.data[0], tail.stride, &sums.row(0, panelCols)[0], rows)
		for r := range rows {
			copy(dst.at(r, 0).data, tail.at(r, 0).data[:cols*g.dstType.Size()])
		}
	}
}
