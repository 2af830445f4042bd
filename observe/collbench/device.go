package collbench

import (
	"fmt"
	"io"
	"slices"

	"lockstep/collective"
	"lockstep/device"
)

// RunOn is Run for a group whose tensors are on d. Its figures are of the
// collectives alone, enqueued one by one and not replayed from a recording.
func RunOn(g collective.Group, d device.Device, cfg Config, out io.Writer) error {
	return abortOn(g, run(g, onDevice(d), cfg, out))
}

// onDevice times calls on zeros, which stay finite however often they are
// summed, and checks one more call on values.
func onDevice(d device.Device) workloads {
	return func(g collective.Group, op string, n int) (workload, error) {
		w := workload{call: g.Barrier, check: g.Err, wait: func() { _ = abortOn(g, device.Sync(d)) }}
		if op == "barrier" {
			return w, nil
		}
		use, root := collective.Private, g.Size()-1
		if op == "allgather" {
			use = collective.Gathered
		}
		t, err := g.Alloc(device.Dense(device.F32, 1, n), use)
		if err != nil {
			return w, err
		}
		lo, hi, want := 0, n, make([]float32, n)
		switch op {
		case "broadcast":
			w.call = func() { g.Broadcast(t, root) }
			addValues(want, root)
		case "allreduce":
			w.call = func() { g.AllReduce(t) }
			for r := range g.Size() {
				addValues(want, r)
			}
		case "allgather":
			edge := func(r int) int { return n * r / g.Size() }
			counts := make([]int, g.Size())
			for r := range counts {
				counts[r] = edge(r+1) - edge(r)
				addValues(want[edge(r):edge(r+1)], r)
			}
			lo, hi = edge(g.Rank()), edge(g.Rank()+1)
			w.call = func() { g.AllGather(t, counts) }
		}
		mine, zeros, got := make([]float32, hi-lo), make([]float32, hi-lo), make([]float32, n)
		addValues(mine, g.Rank())
		w.check = func() error {
			d.Write(t.ColRange(lo, hi), device.Raw(mine))
			w.call()
			d.Read(device.Raw(got), t)
			g.Barrier() // ranks may share a gathered tensor
			d.Write(t.ColRange(lo, hi), device.Raw(zeros))
			w.wait()
			if err := g.Err(); err != nil || slices.Equal(got, want) {
				return err
			}
			i := 0
			for got[i] == want[i] {
				i++
			}
			return fmt.Errorf("wrong result: element %d is %v, not %v", i, got[i], want[i])
		}
		return w, nil
	}
}

func addValues(dst []float32, rank int) {
	for i := range dst {
		dst[i] += value(rank, 0, i)
	}
}
