package collective

import (
	"fmt"

	"lockstep/device"
)

// sumBlock is how many bytes are summed over all ranks at a time, so that the
// running sum stays in the first-level cache.
const sumBlock = 8 << 10

// meet is a barrier whose failure is left for Err to tell.
func (g *shm) meet() bool { return g.barrier(&g.busy) == nil }

func (g *shm) Barrier() { g.meet() }

// AllGather has nothing to move: the ranks wrote into one copy.
func (g *shm) AllGather(t device.Tensor, counts []int) {
	checkCounts(t, counts, g.size)
	if t.Rows > 0 && t.Cols > 0 {
		g.locate(&t, Gathered)
	}
	g.meet()
}

func (g *shm) AllToAll(t device.Tensor, counts, _ []int) { g.AllGather(t, counts) }

func checkCounts(t device.Tensor, counts []int, size int) {
	total := 0
	for _, n := range counts {
		total += n
	}
	if len(counts) != size || total != t.Cols {
		panic(fmt.Sprintf("collective: AllGather of %d columns on %d ranks, with %d counts that add up to %d",
			t.Cols, size, len(counts), total))
	}
}

func checkSummable(t device.DType) {
	if t != device.F32 {
		panic(fmt.Sprintf("collective: AllReduce of %v", t))
	}
}

func (g *shm) Broadcast(t device.Tensor, root int) {
	checkRoot(root, g.size)
	var c copies
	g.address(&c, &t, Private)
	if !g.meet() {
		return
	}
	if g.rank != root {
		for run := range c.runs {
			copy(c.at(g.rank, run, 0, c.width), c.at(root, run, 0, c.width))
		}
	}
	g.meet()
}

// AllReduce works in place. Each rank sums one share of the elements, and
// writes it to all the copies.
func (g *shm) AllReduce(t device.Tensor) {
	checkSummable(t.Type)
	var c copies
	g.address(&c, &t, Private)
	total := c.bytes()
	share := ((total+g.size-1)/g.size + line - 1) / line * line
	if !g.meet() {
		return
	}
	for at, end := g.rank*share, min((g.rank+1)*share, total); at < end; {
		run, lo := 0, at
		if c.runs > 1 {
			run, lo = at/c.width, at%c.width
		}
		n := min(end-at, c.width-lo, sumBlock)
		sum := c.at(0, run, lo, lo+n)
		for r := 1; r < g.size; r++ {
			sumIntoBoth(device.View[float32](sum), device.View[float32](c.at(r, run, lo, lo+n)))
		}
		for r := 1; r < g.size-1; r++ {
			copy(c.at(r, run, lo, lo+n), sum)
		}
		at += n
	}
	g.meet()
}
