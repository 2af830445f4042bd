package cpu

import (
	"fmt"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// MatMulExperts implements device.Device.
func (d *Device) MatMulExperts(dst, x device.Tensor, w device.Weight, routing device.Router) {
	r, o := routing.(*router), &d.experts
	if dst.Rows != len(r.experts) || x.Rows != dst.Rows && x.Rows != r.logits.Rows {
		panic(fmt.Sprintf("cpu: MatMulExperts of %v into %v for %d slots", x.Shape, dst.Shape, len(r.experts)))
	}
	if len(r.blocks) == 0 {
		return
	}
	*o = expertsOp{
		gemm: d.newGEMM(dst, x, w.(*weight), len(r.blocks)), blocks: r.blocks,
		slotsPerRow: dst.Rows / max(x.Rows, 1),
	}
	for _, wk := range d.pool.workers {
		wk.gathered.block = nil
	}
	d.pool.run(o, len(o.blocks)*o.runs)
}

// expertsOp multiplies one block by one run of panels of its expert in each task.
type expertsOp struct {
	gemm
	blocks      []block
	slotsPerRow int // of x
}

// gathered is a thread's copy of one block's inputs, since the kernels need rows at equal
// distances. A thread's tasks follow each other, so one copy serves many panels.
type gathered struct {
	block *block
	data  []byte
}

func (o *expertsOp) run(wk *worker, task int) {
	b, run := &o.blocks[task/o.runs], task%o.runs
	lo, hi := o.outputBytes(run)
	rows, dst := len(b.slots), o.dst.at(0, lo)
	if rows == 1 {
		slot := int(b.slots[0])
		o.apply(wk, dst.at(slot, 0), o.x.at(slot/o.slotsPerRow, 0), 1, b.expert, run)
		return
	}

	const outputStride = 4 * (runPanels*panelCols + group) // padded as in device.Padded
	const outputBytes = blockRows * outputStride
	g := &wk.gathered
	if n := outputBytes + blockRows*o.x.stride; n > len(g.data) {
		g.data = make([]byte, n)
	}
	outputs, inputs := operand{g.data, outputStride}, operand{g.data[outputBytes:], o.x.stride}
	if g.block != b {
		g.block = b
		for i, slot := range b.slots {
			copy(inputs.at(i, 0).data, o.x.at(int(slot)/o.slotsPerRow, 0).data[:o.inputBytes(o.w.steps)])
		}
	}
	o.apply(wk, outputs, inputs, rows, b.expert, run)
	for i, slot := range b.slots {
		copy(dst.at(int(slot), 0).data, outputs.at(i, 0).data[:hi-lo])
	}
}

// Combine implements device.Device.
func (d *Device) Combine(dst, src device.Tensor, r device.Router) {
	d.combine = combineOp{dst, src, r.(*router)}
	d.pool.run(&d.combine, intmath.CeilDiv(dst.Rows, rowsPerTask))
}

type combineOp struct {
	dst, src device.Tensor
	router   *router
}

func (o *combineOp) run(w *worker, task int) {
	r, k := o.router, o.router.spec.Chosen
	for row, end := rowsOf(task, o.dst.Rows); row < end; row++ {
		sum := floats(o.dst, row)
		clear(sum)
		for slot := row * k; slot < (row+1)*k; slot++ {
			if r.experts[slot] >= 0 {
				w.addTo(sum, floats(o.src, slot), r.shares[slot])
			}
		}
		if shared := len(r.experts) + row; r.spec.Shared {
			w.addTo(sum, floats(o.src, shared), r.shares[shared])
		}
	}
}
