package cpu

import (
	"fmt"
	"math"
	"slices"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// router holds a routing, and is the op that makes it.
type router struct {
	spec   device.RouterSpec
	logits device.Tensor

	// For each slot.
	experts []int32
	shares  []float32

	byExpert []int32 // the slots, sorted
	ends     []int   // of each expert's part of byExpert
	blocks   []block
}

// block is some slots of one expert, which meet its weights together.
type block struct {
	expert int
	slots  []int32
}

func (r *router) Spec() device.RouterSpec { return r.spec }

// NewRouter implements device.Device.
func (d *Device) NewRouter(spec device.RouterSpec) (device.Router, error) {
	slots := spec.MaxRows * spec.Chosen
	return &router{
		spec: spec, experts: make([]int32, slots), shares: make([]float32, slots), byExpert: make([]int32, slots),
		ends: make([]int, spec.Experts), blocks: make([]block, 0, spec.Experts+slots/blockRows),
	}, nil
}

// Route implements device.Device.
func (d *Device) Route(routing device.Router, logits device.Tensor) {
	r := routing.(*router)
	if logits.Cols != r.spec.Experts {
		panic(fmt.Sprintf("cpu: Route of %v among %d experts", logits.Shape, r.spec.Experts))
	}
	r.logits, r.experts = logits, r.experts[:logits.Rows*r.spec.Chosen]
	d.pool.run(r, intmath.CeilDiv(logits.Rows, rowsPerTask))
	r.group()
}

func (r *router) run(w *worker, task int) {
	n, k := r.spec.Experts, r.spec.Chosen
	padded := intmath.RoundUp(n, group)
	scores := w.floats(padded)
	for row, end := rowsOf(task, r.logits.Rows); row < end; row++ {
		logits, chosen := floats(r.logits, row), r.experts[row*k:][:k]
		choose(chosen, logits)
		copy(scores, logits)
		hide(scores[n:padded])
		top := w.maximum(&scores[0], padded)
		total := w.expSum(&scores[0], &scores[0], padded, top, 1) + 0*top // NaN if a logit is not finite
		if r.spec.Renormalize && !math.IsNaN(float64(total)) {
			total = 0
			for _, e := range chosen {
				total += scores[e]
			}
		}
		for j, e := range chosen {
			r.shares[row*k+j] = scores[e] / total
		}
	}
}

// choose fills chosen with the places of the largest logits, in increasing order.
func choose(chosen []int32, logits []float32) {
	last := len(chosen) - 1
	for e, logit := range logits {
		if e > last && !(logit > logits[chosen[last]]) {
			continue
		}
		j := min(e, last)
		for ; j > 0 && logit > logits[chosen[j-1]]; j-- {
			chosen[j] = chosen[j-1]
		}
		chosen[j] = int32(e)
	}
	slices.Sort(chosen)
}

// group sorts the slots by expert, and cuts them into blocks.
func (r *router) group() {
	clear(r.ends)
	for _, e := range r.experts {
		r.ends[e]++
	}
	r.blocks = r.blocks[:0]
	first := 0
	for e, count := range r.ends {
		blocks := intmath.CeilDiv(count, blockRows)
		for b := range blocks {
			r.blocks = append(r.blocks, block{e, r.byExpert[first+b*count/blocks : first+(b+1)*count/blocks]})
		}
		r.ends[e], first = first, first+count
	}
	for slot, e := range r.experts {
		r.byExpert[r.ends[e]] = int32(slot)
		r.ends[e]++
	}
}

// MatMulExperts implements device.Device.
func (d *Device) MatMulExperts(dst, x device.Tensor, w device.Weight, routing device.Router) {
	r, o := routing.(*router), &d.experts
	if dst.Rows != len(r.experts) || x.Rows != dst.Rows && x.Rows != r.logits.Rows {
		panic(fmt.Sprintf("cpu: MatMulExperts of %v into %v for %d slots", x.Shape, dst.Shape, len(r.experts)))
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
	k := o.router.spec.Chosen
	for row, end := rowsOf(task, o.dst.Rows); row < end; row++ {
		sum := floats(o.dst, row)
		clear(sum)
		for slot := row * k; slot < (row+1)*k; slot++ {
			w.addTo(sum, floats(o.src, slot), o.router.shares[slot])
		}
	}
}
