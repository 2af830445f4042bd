//go:build cuda

package nccl

import (
	"fmt"
	"slices"

	"lockstep/device"
)

// NCCL spreads a large buffer over as many as 64 channels, which may take different links. So a check
// samples it in that many windows, of so many values.
const (
	checkWindows = 64
	windowCols   = 16
	checkCols    = checkWindows * windowCols
)

// pattern is what a rank contributes. Its sums over 2,000 ranks are exact in any order.
func pattern(rank, i int) float32 { return float32((rank%8 + 1) * (i%1021 + 1)) }

// smallPattern is for bfloat16, whose sums are exact up to 256. So only 8 of the ranks give to each value.
func (g *Group) smallPattern(rank, i int) float32 {
	if rank/8 != i%((g.Size()+7)/8) {
		return 0
	}
	return float32((rank%8 + 1) * (i%7 + 1))
}

// selfCheck runs each collective once, which also connects it, and compares the
// results with what they must be. A link can be up and still deliver wrong data,
// as peer-to-peer copies do behind some PCI switches.
func (g *Group) selfCheck() error {
	t := g.staging.ColRange(0, checkCols)
	if err := g.checkAllReduce(t); err != nil {
		return err
	}
	broadcast := func() { g.link.broadcast(g.d.Pointer(t), 4*t.Cols, g.lead()) }
	if err := g.verify("broadcast", t, 1, g.ownPattern, broadcast, func(_, i int) float32 { return pattern(g.lead(), i) }); err != nil {
		return err
	}
	return g.checkAllGather(min(checkCols, g.staging.Cols/g.Size()))
}

func (g *Group) ownPattern(_, i int) float32 { return pattern(g.Rank(), i) }

// checkAllReduce sums t, which is one row.
func (g *Group) checkAllReduce(t device.Tensor) error {
	return g.verifySum("all-reduce", t, func() { g.link.allReduce(g.d.Pointer(t), t.Cols, t.Type) })
}

func (g *Group) verifySum(name string, t device.Tensor, run func()) error {
	term := pattern
	if t.Type == device.BF16 {
		term = g.smallPattern
	}
	return g.verify(name, t, 1, func(_, i int) float32 { return term(g.Rank(), i) }, run, func(_, i int) (total float32) {
		for r := range g.Size() {
			total += term(r, i)
		}
		return total
	})
}

// checkGraph records an all-reduce and replays it. If any rank cannot record, all run their passes op by op.
func (g *Group) checkGraph() error {
	t := g.staging.ColRange(0, checkCols)
	allReduce := func() { g.link.allReduce(g.d.Pointer(t), t.Cols, t.Type) }
	agree := func(recorded bool) bool {
		own, all := uint64(0), make([]uint64, g.Size())
		if recorded {
			own = 1
		}
		return g.Exchange(own, all) == nil && slices.Min(all) == 1
	}
	return g.verifySum("all-reduce in a CUDA graph (--enforce-eager records none)", t, func() {
		var launched bool
		if launched, g.NoGraphs = g.d.TryGraph(allReduce, agree); !launched {
			allReduce()
		}
	})
}

// checkAllGather gathers so many values from each rank in staging.
func (g *Group) checkAllGather(cols int) error {
	t := g.staging.ColRange(0, g.Size()*cols)
	return g.verify("all-gather", t, g.Size(), g.ownPattern, func() { g.link.allGather(g.d.Pointer(t), 4*cols) }, pattern)
}

// checkExchange exchanges so many values with each rank in staging.
func (g *Group) checkExchange(cols int) error {
	t := g.staging.ColRange(0, 2*g.Size()*cols)
	sent := func(part, i int) float32 { return pattern(g.Rank(), i+part) }
	return g.verify("send and receive", t, 2*g.Size(), sent, func() { g.link.exchange(g.d.Pointer(t), 4*cols) }, func(part, i int) float32 {
		if from := part - g.Size(); from >= 0 && from != g.Rank() {
			return pattern(from, i+g.Rank())
		}
		return sent(part, i)
	})
}

// verify puts what this rank gives in windows of each of t's equal parts, runs a collective, and
// compares the windows with want. It leaves them zero.
func (g *Group) verify(name string, t device.Tensor, parts int, give func(part, i int) float32, run func(), want func(part, i int) float32) error {
	width, size := t.Cols/parts, t.Type.Size()
	sample := device.Shape{Type: t.Type, Rows: min(width, checkWindows)}
	sample.Stride = width / sample.Rows
	sample.Cols = min(sample.Stride, windowCols)
	windows := func(part int) device.Tensor {
		return device.Tensor{Shape: sample, Mem: t.Mem, Offset: t.Offset + size*part*width}
	}
	n := sample.Rows * sample.Cols
	values, stored := make([]float32, parts*n), make([]byte, size*parts*n)
	for at := range values {
		values[at] = give(at/n, at%n)
	}
	device.Narrow(stored, values, t.Type)
	for part := range parts {
		g.d.Write(windows(part), stored[size*part*n:])
	}
	run()
	for part := range parts {
		g.d.Read(stored[size*part*n:], windows(part))
		g.d.Write(windows(part), make([]byte, size*n))
	}
	if err := g.sync(); err != nil {
		return err
	}
	device.Widen(values, stored, t.Type)
	for at, got := range values {
		if part, i := at/n, at%n; got != want(part, i) {
			return fmt.Errorf("NCCL's %s of %d bytes gave %v in place of %v; try NCCL_P2P_DISABLE=1, and check the host's IOMMU and ACS settings",
				name, size*t.Cols, got, want(part, i))
		}
	}
	return nil
}
