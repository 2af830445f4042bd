//go:build cuda

package cuda

import (
	"cmp"

	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/cuda/tuning"
	"lockstep/device/internal/intmath"
	"lockstep/device/nvidia/driver"
)

// lane is a stream, and what the work on it needs for itself.
type lane struct {
	stream cu.Stream
	blas   *blas
	buffers
	fresh roundedInput // what the last work on the stream left rounded, if anything
}

// lanes lets one half of a batch attend, which waits for memory, while the other multiplies.
//
// In a pass that only decodes, no row reads what a later one writes. So an op that works row by row runs twice, each half on its
// own lane. Attention runs on the main lane, one half after the other, which staggers them. The halves' streams have the higher
// priority, so that their blocks start ahead of those of attention that are waiting. Any other op first joins the lanes.
type lanes struct {
	main   *lane
	halves [2]lane // unopened unless tuning.HalfBatches may be chosen
	event  cu.Event

	forked bool // the halves have work that the main lane has not waited for
	inside bool // an op is enqueuing a half
}

func (d *Device) openLanes() (err error) {
	if !d.mayChoose(tuning.HalfBatches) {
		return nil
	}
	l := &d.lanes
	if l.event, err = cu.MakeEvent(cu.DisableTiming); err != nil {
		return driver.Wrap("cuEventCreate", err)
	}
	d.atClose("cuEventDestroy", func() error { return cu.DestroyEvent(&l.event) })
	for i := range l.halves {
		h := &l.halves[i]
		if h.stream, err = cu.MakeStreamWithPriority(-1, cu.NonBlocking); err != nil {
			return driver.Wrap("cuStreamCreateWithPriority", err)
		}
		d.atClose("cuStreamDestroy", h.stream.Destroy)
		if h.blas, err = d.newBLAS(d.blas.library, h.stream); err != nil {
			return err
		}
	}
	return nil
}

func (l *lanes) opened() bool { return l.halves[1].blas != nil }

func (l *lanes) buffers() [3]buffers {
	return [3]buffers{l.main.buffers, l.halves[0].buffers, l.halves[1].buffers}
}

func (l *lanes) setBuffers(b [3]buffers) {
	l.main.buffers, l.halves[0].buffers, l.halves[1].buffers = b[0], b[1], b[2]
}

// equipLanes lends the first half the main lane's buffers, and gives the second as wide ones.
func (d *Device) equipLanes() (err error) {
	if !d.lanes.opened() {
		return nil
	}
	match := func(own *device.Tensor, like device.Tensor) {
		if like.Cols > own.Cols && err == nil {
			like.Rows = min(like.Rows, intmath.RoundUp(d.mostSpans(), rowAlign))
			*own, err = d.Alloc(like.Shape)
		}
	}
	d.lanes.halves[0].buffers = d.buffers
	second := &d.lanes.halves[1]
	match(&second.sums, d.sums)
	match(&second.scratch, d.scratch)
	for i, like := range d.rounded {
		match(&second.rounded[i].codes, like.codes)
		match(&second.rounded[i].scales, like.scales)
	}
	return err
}

// half is the rows that an op is enqueuing, which are all of them if hi is 0.
type half struct{ lo, hi int }

func (h half) of(t device.Tensor) device.Tensor {
	if h.hi == 0 || t.Mem == nil {
		return t
	}
	return t.RowRange(h.lo, h.hi)
}

// inHalves reports whether an op on these tensors runs in two halves. One half may be several ops
// ahead of the other, so the tensors must start in their buffers' first rows, where the halves agree on the middle.
func (d *Device) inHalves(tensors []device.Tensor) bool {
	if !d.passes.padded || d.batch.middle == 0 || d.err != nil {
		return false
	}
	for _, t := range tensors {
		if t.Mem != nil && (t.Rows != d.batch.bucket || t.Offset >= pitch(t)) {
			return false
		}
	}
	return true
}

// byHalves calls op for each half on its lane, or else once for all rows on the main lane.
func (d *Device) byHalves(tensors []device.Tensor, op func(half)) {
	if !d.inHalves(tensors) {
		d.joinLanes()
		op(half{})
		return
	}
	l, b := &d.lanes, &d.batch
	d.forkLanes()
	l.inside = true
	for i, h := range [...]half{{0, b.middle}, {b.middle, b.bucket}} {
		d.lane = &l.halves[i]
		op(h)
	}
	d.lane, l.inside = l.main, false
}

// onMainLane is for an op inside byHalves. It puts work on the main lane, in its place among that of the half in hand.
func (d *Device) onMainLane(work func()) {
	own := d.lane
	d.follow(d.lanes.main, own)
	d.lane = d.lanes.main
	work()
	d.lane = own
	d.forgetRounded()
	d.follow(own, d.lanes.main)
}

func (d *Device) forkLanes() {
	l := &d.lanes
	if l.forked {
		return
	}
	l.forked = true
	d.candidateOps++
	d.forgetRounded()
	for i := range l.halves {
		h := &l.halves[i]
		h.fresh = roundedInput{}
		d.fail(h.blas.aimAt(d.batch.productMultiprocessors))
		d.follow(h, l.main)
	}
}

// joinLanes has the main lane wait for the halves, unless an op is enqueuing one.
func (d *Device) joinLanes() {
	if l := &d.lanes; l.forked && !l.inside {
		l.forked = false
		d.follow(l.main, &l.halves[0])
		d.follow(l.main, &l.halves[1])
	}
}

// follow has a lane wait for what another has enqueued so far.
func (d *Device) follow(later, earlier *lane) {
	d.fail(cmp.Or(
		driver.Wrap("cuEventRecord", d.lanes.event.Record(earlier.stream)),
		driver.Wrap("cuStreamWaitEvent", later.stream.Wait(d.lanes.event, 0)),
	))
}
