package collective

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"lockstep/device"
)

// The calls of a span have one shape: an island meets in its shared memory, its
// gateway trades with the other gateways for all its ranks, and it meets again.

const (
	barrierCall = iota
	exchangeCall
	announceCall
	bytesCall
	broadcastCall
	gatherCall
	reduceCall
)

var callNames = [...]string{"Barrier", "Exchange", "Announce", "BroadcastBytes", "Broadcast", "AllGather", "AllReduce"}

// pieceBytes is the most of a tensor in one frame. It is worked on while still in the cache.
const pieceBytes = 256 << 10

// begin starts a call, which end must follow.
func (g *span) begin(kind uint32) {
	if n := g.begun.Add(1); g.wires != nil {
		le.PutUint32(g.wires.label[:], uint32(n))
		le.PutUint32(g.wires.label[4:], kind)
	}
}

func (g *span) end() { g.finished.Add(1) }

// relay is a call in which a gateway runs trade while its island waits.
func (g *span) relay(kind uint32, trade func() error) error {
	g.begin(kind)
	defer g.end()
	if err := g.local.barrier(&g.local.busy); err != nil {
		return err
	}
	if g.wires != nil {
		if err := trade(); err != nil {
			return err
		}
	}
	return g.local.barrier(&g.local.busy)
}

// move completes the gateway's parcels, or returns the group's failure.
func (g *span) move() error { return g.moveAs(&g.wires.busy) }

func (g *span) moveAs(how *waiter) error {
	start, beats := now(), g.watch.beats.Load()
	island, err := g.wires.move(how, g.watch)
	g.watch.countWait(now()-start, beats)
	if err == nil {
		return nil
	}
	peer := g.islands[island].gateway()
	switch {
	case errors.Is(err, errAlarm):
		g.local.blame(&Error{Rank: g.rank, Cause: errClosed}) // unless it has failed
	case errors.Is(err, errDiverged):
		g.local.blame(&Error{Rank: peer, Cause: fmt.Errorf("%w on rank %d; give all ranks the same model and flags", err, g.rank)})
	default:
		// The link tells a rank that left from one that died.
		cause := g.loss(err)
		select {
		case <-g.links[peer].left:
			cause = errLeft
		case <-g.Done():
		case <-time.After(decideWithin):
		}
		g.local.blame(&Error{Rank: peer, Cause: cause})
	}
	return g.local.unusable()
}

func (g *span) Barrier() { _ = g.barrier() }

func (g *span) barrier() error {
	return g.relay(barrierCall, func() error { return g.swap(func(int) []byte { return nil }) })
}

// swap sends this island's part to all others, and receives theirs.
func (g *span) swap(part func(island int) []byte) error {
	g.wires.sendAll(part(g.home))
	for i := range g.islands {
		if i != g.home {
			g.wires.receive(i, part(i))
		}
	}
	return g.move()
}

func (g *span) Exchange(mine uint64, all []uint64) error {
	g.begin(exchangeCall)
	defer g.end()
	home := g.islands[g.home]
	if err := g.local.Exchange(mine, all[home.first:]); err != nil {
		return err
	}
	if g.wires != nil {
		for r := home.first; r <= g.rank; r++ {
			le.PutUint64(g.words[8*r:], all[r])
		}
		if err := g.swap(func(i int) []byte { return g.words[8*g.islands[i].first:][:8*g.islands[i].size] }); err != nil {
			return err
		}
	}
	if err := g.local.BroadcastBytes(g.words, g.local.lead()); err != nil {
		return err
	}
	for r := range g.hosts {
		all[r] = le.Uint64(g.words[8*r:])
	}
	return nil
}

func (g *span) Announce(msg []byte, root int) ([]byte, error) {
	return g.spread(announceCall, msg, root, g.local.Announce)
}

func (g *span) BroadcastBytes(buf []byte, root int) error {
	_, err := g.spread(bytesCall, buf, root, func(buf []byte, root int) ([]byte, error) { return buf, g.local.BroadcastBytes(buf, root) })
	return err
}

// spread takes root's msg to every island, in which within passes it on.
func (g *span) spread(kind uint32, msg []byte, root int, within func([]byte, int) ([]byte, error)) ([]byte, error) {
	checkRoot(root, g.Size())
	g.begin(kind)
	defer g.end()
	if g.rank == root && len(msg) > maxMessage {
		g.Abort(fmt.Errorf("a message of %d bytes is above the limit of %d between hosts", len(msg), maxMessage))
	}
	err := g.local.unusable()
	switch from := g.islandOf[root]; {
	case err != nil:
	case from == g.home:
		msg, err = within(msg, root-g.local.first)
		if err == nil && g.wires != nil {
			g.wires.sendAll(msg)
			err = g.move()
		}
	default:
		if g.wires != nil {
			msg, err = g.fetch(kind, msg, root)
		}
		if err == nil {
			msg, err = within(msg, g.local.lead())
		}
	}
	return msg, err
}

// fetch receives root's message into buf.
func (g *span) fetch(kind uint32, buf []byte, root int) ([]byte, error) {
	from, how := g.islandOf[root], &g.wires.busy
	if kind == announceCall {
		how = &g.wires.idle
	}
	p := g.wires.receive(from, nil)
	p.anyLength = true
	if err := g.moveAs(how); err != nil {
		return buf, err
	}
	n := int(p.head.length())
	if kind == bytesCall && n != len(buf) {
		g.Abort(wrongLength(len(buf), root, n))
		return buf, g.local.unusable()
	}
	buf = slices.Grow(buf[:0], n)[:n]
	g.wires.receive(from, buf).moved = frameHeader
	return buf, g.move()
}

func (g *span) Alloc(s device.Shape, use Use) (device.Tensor, error) { return g.local.alloc(g, s, use) }

func (g *span) Broadcast(t device.Tensor, root int) {
	checkRoot(root, g.Size())
	var c copies
	g.local.address(&c, &t, Private)
	from := g.islandOf[root]
	_ = g.relay(broadcastCall, func() error {
		for lo := 0; lo < c.bytes(); lo += pieceBytes {
			piece := g.wires.spare(min(pieceBytes, c.bytes()-lo))
			if from == g.home {
				piece = c.load(root-g.local.first, lo, piece)
				g.wires.sendAll(piece)
			} else {
				piece = c.place(0, lo, piece)
				g.wires.receive(from, piece)
			}
			if err := g.move(); err != nil {
				return err
			}
			c.store(g.local.size, lo, piece)
		}
		return nil
	})
}

func (g *span) AllToAll(t device.Tensor, counts, _ []int) { g.AllGather(t, counts) }

func (g *span) AllGather(t device.Tensor, counts []int) {
	checkCounts(t, counts, g.Size())
	col, most := 0, 0
	for i, island := range g.islands {
		start := col
		for _, n := range counts[island.first:][:island.size] {
			col += n
		}
		share := t.ColRange(start, col)
		g.local.address(&g.shares[i], &share, Gathered)
		most = max(most, g.shares[i].bytes())
	}
	_ = g.relay(gatherCall, func() error {
		each := min(most, pieceBytes)
		spare := g.wires.spare(each * len(g.islands))
		for lo := 0; lo < most; lo += each {
			piece := func(i int) []byte {
				return g.shares[i].place(0, lo, spare[i*each:][:min(max(g.shares[i].bytes()-lo, 0), each)])
			}
			g.shares[g.home].load(0, lo, piece(g.home))
			if err := g.swap(piece); err != nil {
				return err
			}
			for i := range g.shares {
				if i != g.home {
					g.shares[i].store(1, lo, piece(i))
				}
			}
		}
		return nil
	})
}
