package collective

import "lockstep/device"

// copies addresses every rank's copy of one view of a Private tensor, as runs
// of contiguous bytes.
type copies struct {
	*allocation
	first              int // offset of the view in rank 0's copy
	runs, width, apart int // the number of runs, the bytes in each, and from one to the next
}

// at is bytes lo to hi-1 of a run in the given rank's copy.
func (c *copies) at(rank, run, lo, hi int) []byte {
	start := c.first + rank*c.pitch + run*c.apart
	return c.mem[start+lo : start+hi]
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

// A piece is a range of a view's bytes, counted without the gaps between its
// runs. It starts at lo, and is as long as the slice that goes with it.

func (c *copies) bytes() int { return c.runs * c.width }

// each passes f the parts of a piece in a rank's copy, with the parts of buf that match them.
func (c *copies) each(rank, lo int, buf []byte, f func(inCopy, inBuf []byte)) {
	for len(buf) > 0 {
		run, at := lo/c.width, lo%c.width
		n := min(len(buf), c.width-at)
		f(c.at(rank, run, at, at+n), buf[:n])
		lo, buf = lo+n, buf[n:]
	}
}

// place is where a piece can lie whole: in the rank's copy unless it has gaps there, or else in spare.
func (c *copies) place(rank, lo int, spare []byte) []byte {
	if len(spare) == 0 || lo%c.width+len(spare) > c.width {
		return spare
	}
	return c.at(rank, lo/c.width, lo%c.width, lo%c.width+len(spare))
}

// load returns a rank's piece, in its place.
func (c *copies) load(rank, lo int, spare []byte) []byte {
	piece := c.place(rank, lo, spare)
	c.pack(rank, lo, piece)
	return piece
}

func (c *copies) pack(rank, lo int, piece []byte) {
	c.each(rank, lo, piece, func(inCopy, inBuf []byte) { move(inBuf, inCopy) })
}

// store writes a piece to the copies of the ranks below end.
func (c *copies) store(end, lo int, piece []byte) {
	for rank := range end {
		c.each(rank, lo, piece, move)
	}
}

// add adds to sum the pieces of ranks first to end-1, in order, and leaves in each the sum so far.
func (c *copies) add(first, end, lo int, sum []byte) {
	for rank := first; rank < end; rank++ {
		c.each(rank, lo, sum, func(inCopy, inBuf []byte) {
			sumIntoBoth(device.View[float32](inBuf), device.View[float32](inCopy))
		})
	}
}

func move(dst, src []byte) {
	if &dst[0] != &src[0] {
		copy(dst, src)
	}
}
