//go:build cuda

package nccl

import (
	"cmp"
	"fmt"
	"hash/fnv"

	"lockstep/collective"
	"lockstep/device"
)

const (
	// messageBytes is the least staging, and how much of BroadcastBytes passes at a time.
	messageBytes = 1 << 20
	// maxStaging bounds the memory that staging takes from the KV cache. A larger view passes in tiles.
	maxStaging = 32 << 20
)

// warmth is a kind of collective that NCCL prepares for by itself.
type warmth struct {
	use  collective.Use
	sums device.DType
}

// allocation is a tensor from Alloc.
type allocation struct {
	device.Shape
	start uintptr
	use   collective.Use
}

// Alloc implements collective.Group. The memory is the device's, and lives until
// that is closed. Alloc waits for the stream, so it cannot be captured.
func (g *Group) Alloc(s device.Shape, use collective.Use) (device.Tensor, error) {
	digest := fnv.New64a()
	_, _ = fmt.Fprint(digest, s, use)
	if err := g.agree(digest.Sum64(), "it allocated a different tensor than the lead; give all ranks the same model and flags"); err != nil {
		return device.Tensor{}, err
	}
	if use > collective.Gathered || s.Type == 0 || s.Rows < 0 || s.Cols < 0 || s.Stride < s.Cols {
		return device.Tensor{}, fmt.Errorf("allocate %+v for use %d: not a valid tensor", s, use)
	}
	t, err := g.d.Alloc(s)
	if err == nil && g.link != nil && s.Bytes() > 0 {
		g.tensors = append(g.tensors, allocation{s, g.d.Pointer(t), use})
		err = g.link.whileConnecting(func() error { return g.prepare(t, use) })
	}
	if err != nil {
		return device.Tensor{}, g.fail(fmt.Errorf("allocate %+v: %w", s, err))
	}
	return t, nil
}

// prepare checks t's collectives at every scale that they may meet. NCCL picks an
// algorithm by size, and connects it on first use, which allocates memory and
// waits for the other ranks. That must happen neither during a capture nor after
// the KV cache has taken what is free.
func (g *Group) prepare(t device.Tensor, use collective.Use) error {
	bytes := t.Bytes()
	if use == collective.Gathered {
		bytes = min(2*bytes, maxStaging) // parts are padded to the widest
		if err := g.growStaging(bytes); err != nil {
			return err
		}
	}
	kind := warmth{use, device.F32}
	if use == collective.Private && t.Type == device.BF16 {
		kind.sums = t.Type
	}
	for g.warm[kind] < bytes {
		warm := min(max(2*g.warm[kind], 1<<10), bytes)
		g.warm[kind] = warm
		var err error
		if use == collective.Gathered {
			err = cmp.Or(g.checkAllGather(max(warm/4/g.Size(), 1)), g.checkExchange(max(warm/8/g.Size(), 1)))
		} else if count := warm / kind.sums.Size(); count > 0 {
			err = g.checkAllReduce(device.Tensor{Shape: device.Dense(kind.sums, 1, count), Mem: t.Mem, Offset: t.Offset})
		}
		if err != nil {
			return err
		}
	}
	return g.sync()
}

// growStaging keeps the smaller buffer allocated, since a graph may use it.
func (g *Group) growStaging(bytes int) error {
	if g.staging.Mem != nil && bytes <= g.staging.Bytes() {
		return nil
	}
	size := messageBytes
	for size < bytes {
		size *= 2
	}
	t, err := g.d.Alloc(device.Dense(device.F32, 1, size/4))
	if err == nil {
		g.staging = t
	}
	return err
}

// staged views staging, from an offset in bytes, as a dense matrix of t's type and extent.
func (g *Group) staged(t device.Tensor, offset int) device.Tensor {
	return device.Tensor{Shape: device.Dense(t.Type, t.Rows, t.Cols), Mem: g.staging.Mem, Offset: g.staging.Offset + offset}
}

// owner finds the allocation that t, which is not empty, is a view of.
func (g *Group) owner(t device.Tensor, use collective.Use) allocation {
	p := g.d.Pointer(t)
	for _, a := range g.tensors {
		if p >= a.start && p < a.start+uintptr(a.Bytes()) && a.use == use {
			return a
		}
	}
	panic("nccl: the tensor is not from this group's Alloc for this use")
}
