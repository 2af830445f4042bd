//go:build cuda

package nccl

import (
	"fmt"

	"lockstep/device"
)

// checkCols is how many values each rank contributes to a check.
const checkCols = 1024

// pattern is what a rank contributes. Its sums are exact in any order.
func pattern(rank, i int) float32 { return float32((rank + 1) * (i%1021 + 1)) }

// selfCheck runs each collective once, which also connects it, and compares the
// results with what they must be. A link can be up and still deliver wrong data,
// as peer-to-peer copies do behind some PCI switches.
func (g *Group) selfCheck() error {
	t := g.staging.ColRange(0, checkCols)
	if err := g.checkAllReduce(t); err != nil {
		return err
	}
	broadcast := func() { g.link.broadcast(g.d.Pointer(t), t.Bytes(), g.lead()) }
	if err := g.verify("broadcast", t, 1, broadcast, func(_, i int) float32 { return pattern(g.lead(), i) }); err != nil {
		return err
	}
	return g.checkAllGather(checkCols)
}

// checkAllReduce sums t, which is one row of F32.
func (g *Group) checkAllReduce(t device.Tensor) error {
	sumOfRanks := g.Size() * (g.Size() + 1) / 2
	run := func() { g.link.allReduce(g.d.Pointer(t), t.Cols) }
	return g.verify("all-reduce", t, 1, run, func(_, i int) float32 { return pattern(sumOfRanks-1, i) })
}

// checkAllGather gathers so many values from each rank in staging.
func (g *Group) checkAllGather(cols int) error {
	t := g.staging.ColRange(0, g.Size()*cols)
	return g.verify("all-gather", t, g.Size(), func() { g.link.allGather(g.d.Pointer(t), 4*cols) }, pattern)
}

// verify puts this rank's pattern at the end of each of t's equal parts, runs a collective, and
// compares those ends with want. It leaves them zero.
func (g *Group) verify(name string, t device.Tensor, parts int, run func(), want func(part, i int) float32) error {
	width := t.Cols / parts
	cols := min(width, checkCols)
	end := func(part int) device.Tensor { return t.ColRange((part+1)*width-cols, (part+1)*width) }
	values := make([]float32, cols)
	for i := range values {
		values[i] = pattern(g.Rank(), i)
	}
	for part := range parts {
		g.d.Write(end(part), device.Raw(values))
	}
	run()
	results := make([]float32, parts*cols)
	for part := range parts {
		g.d.Read(device.Raw(results[part*cols:][:cols]), end(part))
		g.d.Write(end(part), make([]byte, 4*cols))
	}
	if err := g.sync(); err != nil {
		return err
	}
	for at, got := range results {
		if part, i := at/cols, at%cols; got != want(part, i) {
			return fmt.Errorf("NCCL's %s gave %v for element %d, not %v, in a call of %d bytes; try NCCL_P2P_DISABLE=1, and check the host's IOMMU and ACS settings",
				name, got, (part+1)*width-cols+i, want(part, i), t.Bytes())
		}
	}
	return nil
}
