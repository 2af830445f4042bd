//go:build cuda

package cuda

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"unsafe"

	"lockstep/device/internal/intmath"
	"lockstep/device/nvidia/driver"
)

var errAbandoned = errors.New("the recording of a pass was abandoned")

// passes holds the recordings of one function of ops.
//
// Whether a pass runs, is recorded or is replayed follows only from the batches so
// far and the limits in Options. All ranks therefore do the same, as NCCL requires.
type passes struct {
	ops       func(rows, draws int)
	graphs    map[passKind]*driver.Graph // nil for one that has run once
	recording bool
	padded    bool // the ops that are being called have a bucket's rows
}

// passKind is what batches must agree in to share a recording.
type passKind struct {
	bucket int
	shares bool
}

func (b *batch) kind() passKind { return passKind{b.bucket, b.shares()} }

// bucketOf rounds up a number of decoding rows: to a power of 2 up to 8, and then by 8, or an eighth at most.
func bucketOf(rows int) int {
	power := 1 << bits.Len(uint(rows-1))
	return min(power, intmath.RoundUp(rows, max(power/16, 8)))
}

// Pass implements device.Device. A batch in which every span is one row with a
// draw is padded to a bucket. A bucket's first pass runs op by op, so that cuBLAS
// and NCCL set up what they need. Its second is recorded, and later ones replay
// that, for as long as ops is the same function value.
func (d *Device) Pass(ops func(rows, draws int)) {
	d.outsidePass("Pass")
	d.forgetRounded() // a replay could not rely on what came before
	b, p := &d.batch, &d.passes
	b.selected = len(b.draws)
	if b.bucket == 0 || d.err != nil {
		ops(len(b.rows), len(b.draws))
		return
	}
	if p.graphs == nil || closure(ops) != closure(p.ops) {
		d.ReleaseGraphs()
		p.ops, p.graphs = ops, map[passKind]*driver.Graph{}
	}

	graph, warm := p.graphs[b.kind()]
	if !warm || d.options.Eager {
		p.graphs[b.kind()] = nil
		d.onBucket(ops)
		return
	}
	if graph == nil {
		graph = d.record()
	}
	if d.err == nil {
		d.enqueued(graph.Launch(d.stream))
	}
}

func (d *Device) onBucket(ops func(rows, draws int)) {
	d.passes.padded = true
	ops(d.batch.bucket, d.batch.bucket)
	d.joinLanes()
	d.passes.padded = false
}

// closure identifies a function value, with what it has captured.
func closure(f func(rows, draws int)) unsafe.Pointer { return *(*unsafe.Pointer)(unsafe.Pointer(&f)) }

// record captures the pass of the staged bucket, or fails the device.
func (d *Device) record() *driver.Graph {
	p, bucket := &d.passes, d.batch.bucket
	if d.fail(driver.BeginCapture(d.stream)); d.err != nil {
		return nil
	}
	p.recording = true
	d.onBucket(p.ops)
	if !p.recording {
		// ReleaseGraphs was called, and the watcher may know why.
		if errors.Is(d.err, errAbandoned) {
			d.err = nil
			d.watched()
			d.fail(errAbandoned)
		}
		return nil
	}
	p.recording = false
	graph, err := driver.EndCapture(d.stream, d.batch.middle > 0)
	if err == nil {
		p.graphs[d.batch.kind()] = &graph
	}
	// ops stops early when its group fails, and half a pass must not run.
	d.watched()
	if err != nil {
		d.fail(fmt.Errorf("record a pass of %d rows: %w; --enforce-eager records none", bucket, err))
	}
	return &graph
}

// TryGraph records work, and calls agree to learn whether every rank could. If so it launches the
// recording. If not it returns why, and from then on runs every pass op by op.
func (d *Device) TryGraph(work func(), agree func(recorded bool) bool) (launched bool, err error) {
	if d.options.Eager || d.err != nil {
		return false, nil
	}
	var graph driver.Graph
	if err = driver.BeginCapture(d.stream); err == nil {
		d.passes.recording = true
		work()
		d.passes.recording = false
		graph, err = driver.EndCapture(d.stream, false)
	}
	if err == nil {
		defer func() { d.fail(graph.Destroy()) }()
	}
	if !agree(err == nil) {
		d.options.Eager = true
		return false, cmp.Or(err, errors.New("another rank could not record one"))
	}
	d.enqueued(graph.Launch(d.stream))
	return true, nil
}

// ReleaseGraphs destroys every recorded pass, without waiting for those in
// flight. During a recording it ends that too, and the device then fails.
func (d *Device) ReleaseGraphs() {
	p := d.passes
	d.passes = passes{}
	if p.recording {
		if graph, err := driver.EndCapture(d.stream, false); err == nil {
			d.fail(graph.Destroy())
		}
	}
	for _, graph := range p.graphs {
		if graph != nil {
			d.fail(graph.Destroy())
		}
	}
	if p.recording {
		// The rest of the pass must not run without its start.
		d.fail(errAbandoned)
	}
}

// outsidePass guards the calls that a replay could not repeat.
func (d *Device) outsidePass(call string) {
	if d.passes.recording {
		panic("cuda: " + call + " inside a Pass")
	}
}
