package generate

import "sync"

// drops carries, from the lead's collectors to every rank, the choices that a stop string has ended.
// The rank loop can abort only a whole request, and the other choices of theirs go on.
type drops struct {
	expected map[uint64]bool // the admitted requests that may have some; equal on all ranks
	told     []byte

	mu      sync.Mutex
	pending []byte
}

func (d *drops) add(key uint64, choice int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pending = order.AppendUint64(order.AppendUint64(d.pending, key), uint64(choice))
}

// applyDrops costs a tick one message, and only while some request may have drops.
func (r *Runner) applyDrops() (err error) {
	d := &r.drops
	if len(d.expected) == 0 {
		return nil
	}
	d.mu.Lock()
	d.told, d.pending = d.pending, d.told[:0]
	d.mu.Unlock()
	if d.told, err = r.Group.Announce(d.told, r.Group.Size()-1); err != nil {
		return err
	}
	for rest := d.told; len(rest) > 0; rest = rest[16:] {
		r.scheduler.Drop(order.Uint64(rest), int(order.Uint64(rest[8:])))
	}
	return nil
}
