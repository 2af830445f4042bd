//go:build cuda

package nccl

import (
	"fmt"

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

// selfCheck runs each collective once, which also connects it, and compares the
// results with what they must be. A link can be up and still deliver wrong data,
// as peer-to-peer copies do behind some PCI switches.
func (g *Group) selfCheck() error {
	t := g.staging.ColRange(0, checkCols)
	if err := g.checkAllReduce(t); err != nil {
		return err
	}
	broadcast := func() { g.link.broadcast(g.d.Pointer(t), 4*t.Cols, g.lead()) }
	if err := g.verify("broadcast", t, 1, broadcast, func(_, i int) float32 { return pattern(g.lead(), i) }); err != nil {
		return err
	}
	return g.checkAllGather(min(checkCols, g.staging.Cols/g.Size()))
}

// checkAllReduce sums t, which is one row of F32.
func (g *Group) checkAllReduce(t device.Tensor) error {
	sum := func(_, i int) (sum float32) {
		for r := range g.Size() {
			sum += pattern(r, i)
		}
		return sum
	}
	return g.verify("all-reduce", t, 1, func() { g.link.allReduce(g.d.Pointer(t), t.Cols) }, sum)
}

// checkAllGather gathers so many values from each rank in staging.
func (g *Group) checkAllGather(cols int) error {
	t := g.staging.ColRange(0, g.Size()*cols)
	return g.verify("all-gather", t, g.Size(), func() { g.link.allGather(g.d.Pointer(t), 4*cols) }, pattern)
}

// verify puts this rank's pattern in windows of each of t's equal parts, runs a collective, and
// compares the windows with want. It leaves them zero.
func (g *Group) verify(name string, t device.Tensor, parts int, run func(), want func(part, i int) float32) error {
	width := t.Cols / parts
	sample := device.Shape{Type: device.F32, Rows: min(width, checkWindows)}
	sample.Stride = width / sample.Rows
	sample.Cols = min(sample.Stride, windowCols)
	windows := func(part int) device.Tensor {
		return device.Tensor{Shape: sample, Mem: t.Mem, Offset: t.Offset + 4*part*width}
	}
	n := sample.Rows * sample.Cols
	values := make([]float32, n)
	for i := range values {
		values[i] = pattern(g.Rank(), i)
	}
	for part := range parts {
		g.d.Write(windows(part), device.Raw(values))
	}
	run()
	results := make([]float32, parts*n)
	for part := range parts {
		g.d.Read(device.Raw(results[part*n:][:n]), windows(part))
		g.d.Write(windows(part), make([]byte, 4*n))
	}
	if err := g.sync(); err != nil {
		return err
	}
	for at, got := range results {
		if part, i := at/n, at%n; got != want(part, i) {
			return fmt.Errorf("NCCL's %s of %d bytes gave %v in place of %v; try NCCL_P2P_DISABLE=1, and check the host's IOMMU and ACS settings",
				name, 4*t.Cols, got, want(part, i))
		}
	}
	return nil
}
