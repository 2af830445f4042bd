package collective

import "lockstep/device"

// Single returns a group of one rank. Its collectives have nothing to move.
func Single() Group {
	return &single{firstFailure: firstFailure{done: make(chan struct{})}}
}

type single struct {
	firstFailure
	allocs []allocation
}

func (g *single) Rank() int { return 0 }

func (g *single) Size() int { return 1 }

func (g *single) Hosts() []int { return []int{0} }

func (g *single) Watch() *Watch { return nil }

func (g *single) Alloc(s device.Shape, use Use) (device.Tensor, error) {
	if err := g.Err(); err != nil {
		return device.Tensor{}, err
	}
	if err := checkAlloc(s, use); err != nil {
		return device.Tensor{}, err
	}
	mem, err := mapMemory(-1, 0, wholePages(s.Bytes()))
	if err != nil {
		return device.Tensor{}, err
	}
	g.allocs = append(g.allocs, allocation{mem: mem})
	return device.HostTensor(s, mem[:s.Bytes():s.Bytes()]), nil
}

func (g *single) Broadcast(device.Tensor, int) {}

func (g *single) AllGather(device.Tensor, []int) {}

func (g *single) AllToAll(device.Tensor, []int, []int) {}

func (g *single) AllReduce(device.Tensor) {}

func (g *single) Barrier() {}

func (g *single) BroadcastBytes([]byte, int) error { return g.Err() }

func (g *single) Announce(msg []byte, _ int) ([]byte, error) { return msg, g.Err() }

func (g *single) Exchange(mine uint64, all []uint64) error {
	all[0] = mine
	return g.Err()
}

func (g *single) Abort(cause error) { g.set(&Error{Rank: 0, Cause: orNoCause(cause)}) }

func (g *single) Err() error { return g.get() }

func (g *single) Conclude(code int) (int, error) { return code, nil }

func (g *single) Close() error {
	allocs := g.allocs
	g.allocs = nil
	return release(allocs, g.Err() != nil)
}
