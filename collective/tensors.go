package collective

import (
	"fmt"
	"hash/fnv"
	"unsafe"

	"lockstep/device"
)

// sumBlock is how many bytes are summed over all ranks at a time, so that the
// running sum stays in the first-level cache.
const sumBlock = 8 << 10

func (g *shm) Alloc(s device.Shape, use Use) (device.Tensor, error) { return g.alloc(g, s, use) }

// alloc is Alloc for the whole group, of which g may be an island.
func (g *shm) alloc(whole Host, s device.Shape, use Use) (device.Tensor, error) {
	if err := g.agree(whole, s, use); err != nil {
		return device.Tensor{}, err
	}
	if err := checkAlloc(s, use); err != nil {
		return device.Tensor{}, err
	}
	a, err := g.extend(wholePages(s.Bytes()), use)
	if err != nil {
		g.Abort(fmt.Errorf("allocate %+v: %w", s, err))
		return device.Tensor{}, g.unusable()
	}
	return device.HostTensor(s, a.mem[g.rank*a.pitch:][:s.Bytes():s.Bytes()]), nil
}

// agree fails the group unless every rank is making the same allocation, since
// each works out by itself where that lies.
func (g *shm) agree(whole Host, s device.Shape, use Use) error {
	h := fnv.New64a()
	_, _ = fmt.Fprint(h, s, use)
	all, lead := make([]uint64, whole.Size()), whole.Size()-1
	if err := whole.Exchange(h.Sum64(), all); err != nil {
		return err
	}
	for r, digest := range all {
		if digest != all[lead] {
			g.blame(&Error{Rank: r, Cause: fmt.Errorf("it allocated a different tensor than rank %d; give all ranks the same model and flags", lead)})
			return g.unusable()
		}
	}
	return nil
}

// extend maps the next part of the memfd. Every rank grows it to the same
// length, and the barrier in agree keeps a slow one from shrinking it.
func (g *shm) extend(n int, use Use) (allocation, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed.Load() {
		return allocation{}, errClosed
	}
	var a allocation
	if use == Private {
		a.pitch, n = n, n*g.size
	}
	err := grow(g.fd, g.end+int64(n))
	if err != nil {
		return a, err
	}
	if a.mem, err = mapMemory(g.fd, g.end, n); err != nil {
		return a, err
	}
	g.end += int64(n)
	g.allocs = append(g.allocs, a)
	return a, nil
}

// locate finds the allocation that t, which is not empty, is a view of, and where t's first element lies in it.
func (g *shm) locate(t *device.Tensor, use Use) (a *allocation, offset int) {
	mem, _ := t.Mem.(device.HostMemory)
	for i := range g.allocs {
		a = &g.allocs[i]
		offset := uintptr(unsafe.Pointer(unsafe.SliceData(mem))) - uintptr(unsafe.Pointer(unsafe.SliceData(a.mem)))
		if offset < uintptr(len(a.mem)) && (a.pitch != 0) == (use == Private) {
			return a, int(offset) + t.Offset
		}
	}
	panic("collective: the tensor is not one that this group allocated for this use")
}

// address points c at t. Both are passed by pointer, since copying them would wait
// for the caller's last stores to t, which shows in the time of a small call.
func (g *shm) address(c *copies, t *device.Tensor, use Use) {
	if t.Rows == 0 || t.Cols == 0 {
		*c = copies{}
		return
	}
	a, offset := g.locate(t, use)
	c.allocation, c.first = a, offset-g.rank*a.pitch
	c.runs, c.width, c.apart = t.Rows, t.Cols*t.Type.Size(), t.Stride*t.Type.Size()
	if c.width == c.apart {
		c.runs, c.width = 1, c.runs*c.width
	}
}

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
