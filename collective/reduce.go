package collective

import "lockstep/device"

// swapBytes is the most that a gateway receives in an AllReduce of one hop.
// Beyond that, fewer bytes save more time than fewer hops.
const swapBytes = 128 << 10

// AllReduce adds in rank order, so only the first island can sum its ranks
// before it has heard from the others.
func (g *span) AllReduce(t device.Tensor) {
	checkSummable(t.Type)
	var c copies
	g.local.address(&c, &t, Private)
	_ = g.relay(reduceCall, func() error {
		if others := g.Size() - g.islands[0].size; others == 1 || others*c.bytes() <= swapBytes {
			return g.reduceBySwap(&c)
		}
		return g.reduceByChain(&c)
	})
}

// reduceBySwap takes one hop. Every gateway gets all the terms, and adds them up:
// the first island's sum, and then the copy of each later rank.
func (g *span) reduceBySwap(c *copies) error {
	summed, home := g.islands[0].size, g.islands[g.home]
	for lo := 0; lo < c.bytes(); lo += pieceBytes {
		n := min(pieceBytes, c.bytes()-lo)
		spare := g.wires.spare(n * (1 + g.Size() - summed))
		var mine []byte
		terms := func(i int) []byte {
			switch {
			case i == g.home && mine != nil:
				return mine
			case i == 0:
				return spare[:n]
			}
			return spare[n*(1+g.islands[i].first-summed):][:n*g.islands[i].size]
		}
		mine = terms(g.home)
		if g.home == 0 || home.size == 1 {
			mine = c.load(0, lo, mine)
			c.add(1, home.size, lo, mine)
		} else {
			for r := range home.size {
				c.pack(r, lo, mine[r*n:][:n])
			}
		}
		if err := g.swap(terms); err != nil {
			return err
		}
		sum, last := terms(0), []byte(nil)
		for i := 1; i < len(g.islands); i++ {
			for rest := terms(i); len(rest) > 0; rest = rest[n:] {
				last = rest[:n]
				sumIntoBoth(device.View[float32](sum), device.View[float32](last))
			}
		}
		if g.home != 0 {
			sum = last // the same values, and in place if they are this rank's
		}
		c.store(home.size, lo, sum)
	}
	return nil
}

// reduceByChain passes a running sum up through the islands, and the total back
// down, piece behind piece. No gateway sends the tensor more than twice.
func (g *span) reduceByChain(c *copies) error {
	at, top, ranks := g.home, len(g.islands)-1, g.local.size
	each := min(pieceBytes, c.bytes())
	pieces, spare := (c.bytes()+each-1)/each, g.wires.spare(4*each)
	// room is one of four buffers, cut to the size of piece i, or nil if there is no such piece.
	room := func(buffer, i int) []byte {
		if i < 0 || i >= pieces {
			return nil
		}
		return spare[buffer*each:][:min(each, c.bytes()-i*each)]
	}
	for step := range pieces + 2*top - 1 {
		up, down := step-at, step-(2*top-at) // the pieces that leave; the next of each arrives
		if sum := room(up&1, up); sum != nil && at < top {
			if at == 0 {
				sum = c.load(0, up*each, sum)
				c.add(1, ranks, up*each, sum)
			}
			g.wires.send(at+1, sum)
		}
		if total := room(2, down); total != nil && at > 0 {
			g.wires.send(at-1, c.load(0, down*each, total))
		}
		up, down = up+1, down+1
		var sum, total []byte
		if at > 0 {
			sum = room(up&1, up)
			if sum != nil {
				g.wires.receive(at-1, sum)
			}
		}
		if at < top {
			total = room(3, down)
			if total != nil {
				total = c.place(0, down*each, total)
				g.wires.receive(at+1, total)
			}
		}
		if err := g.move(); err != nil {
			return err
		}
		c.add(0, ranks, up*each, sum)
		if at == top {
			c.store(ranks-1, up*each, sum) // adding has left it in the last copy
		}
		c.store(ranks, down*each, total)
	}
	return nil
}
