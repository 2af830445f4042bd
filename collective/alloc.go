package collective

import (
	"fmt"
	"hash/fnv"
	"unsafe"

	"lockstep/device"
)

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
