package collectivetest

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"lockstep/collective"
	"lockstep/device"
)

// window is a view of a tensor: the unit that a case moves, with the rest of
// the tensor as its guard.
type window struct{ row, rows, col, cols int }

func (w window) of(t device.Tensor) device.Tensor {
	return t.RowRange(w.row, w.row+w.rows).ColRange(w.col, w.col+w.cols)
}

// layouts are the shapes and views that each collective is tried on.
var layouts = []struct {
	rows, cols, stride int
	window
}{
	{1, 1, 1, window{0, 1, 0, 1}},
	{1, 67, 67, window{0, 1, 1, 65}},
	{0, 8, 8, window{0, 0, 0, 8}},
	{3, 8, 8, window{1, 2, 4, 0}},
	{9, 33, 33, window{1, 7, 0, 33}},
	{9, 33, 64, window{0, 9, 0, 33}},
	{9, 33, 64, window{2, 4, 0, 33}},
	{40, 50, 53, window{3, 31, 7, 3}},
	{4, 5003, 5024, window{1, 3, 2, 4999}},
	{1, 70001, 70001, window{0, 1, 0, 70001}},
}

// pattern is n bytes that any rank can work out for any other. As float32 they
// are finite, and so varied in size that a sum depends on its order.
func pattern(step, rank, n int) []byte {
	rng := rand.NewPCG(uint64(step), uint64(rank))
	words := make([]uint32, (n+3)/4)
	for i := range words {
		bits := rng.Uint64()
		words[i] = uint32(bits)&0x807fffff | (120+uint32(bits>>60))<<23
	}
	return device.Raw(words)[:n]
}

// coarsen leaves so few digits in a pattern that the sum of up to 8 is exact, in any order.
func coarsen(pattern []byte) {
	words := device.View[uint32](pattern)
	for i := range words {
		words[i] &^= 1<<19 - 1
	}
}

func denseBytes(t device.Tensor) int { return t.Rows * t.Cols * t.Type.Size() }

// whole views all of an allocation, the gaps between its rows too.
func whole(t device.Tensor) device.Tensor {
	t.Cols = t.Stride
	return t
}

func same(what string, got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%s: got %d bytes, want %d, and they differ from byte %d", what, len(got), len(want), at)
}

// private fills the Private tensor t, runs op on a window of it, and expects
// there what result makes of the ranks' rows, and elsewhere no change.
func private(b Backend, g collective.Group, t device.Tensor, w window, step int,
	coarse bool, op func(device.Tensor), result func(rows [][]byte) []byte,
) error {
	before := make([]device.Tensor, g.Size())
	for r := range before {
		before[r] = device.HostTensor(t.Shape, pattern(step, r, t.Bytes()))
		if coarse {
			coarsen(before[r].Mem.(device.HostMemory))
		}
	}
	mine := before[g.Rank()].Mem.(device.HostMemory)
	want := device.HostTensor(t.Shape, slices.Clone(mine))
	rows := make([][]byte, g.Size())
	for i := range w.rows {
		for r := range rows {
			rows[r] = w.of(before[r]).Row(i)
		}
		copy(w.of(want).Row(i), result(rows))
	}

	b.Write(g, whole(t), mine)
	op(w.of(t))
	got := b.Read(g, whole(t))
	if err := g.Err(); err != nil {
		return err
	}
	if b.MovesPadding && w.cols == t.Cols {
		padding := window{w.row, max(w.rows-1, 0), t.Cols, t.Stride - t.Cols}
		for i := range padding.rows {
			copy(padding.of(whole(want)).Row(i), padding.of(whole(device.HostTensor(t.Shape, got))).Row(i))
		}
	}
	return same(fmt.Sprintf("step %d, %+v of %+v", step, w, t.Shape), got, want.Mem.(device.HostMemory))
}

func broadcast(b Backend, g collective.Group, t device.Tensor, w window, step, root int) error {
	return private(b, g, t, w, step, false,
		func(v device.Tensor) { g.Broadcast(v, root) },
		func(rows [][]byte) []byte { return rows[root] })
}

func allReduce(b Backend, g collective.Group, t device.Tensor, w window, step int) error {
	return private(b, g, t, w, step, b.AnySumOrder, g.AllReduce, func(rows [][]byte) []byte {
		sum := slices.Clone(device.View[float32](rows[0]))
		for _, row := range rows[1:] {
			for i, x := range device.View[float32](row) {
				sum[i] += x
			}
		}
		return device.Raw(sum)
	})
}

// allGather splits the view t at random, so that some ranks have no columns.
func allGather(b Backend, g collective.Group, t device.Tensor, step int) error {
	return gather(b, g, t, step, false)
}

// gather is AllToAll if the rows are dealt.
func gather(b Backend, g collective.Group, t device.Tensor, step int, dealt bool) error {
	rng := rand.New(rand.NewPCG(uint64(step), 0))
	want := device.HostTensor(device.Dense(t.Type, t.Rows, t.Cols), make([]byte, denseBytes(t)))
	counts := make([]int, g.Size())
	for r, col := 0, 0; r < g.Size(); r++ {
		if r == g.Size()-1 {
			counts[r] = t.Cols - col
		} else if rng.IntN(4) > 0 {
			counts[r] = rng.IntN(t.Cols - col + 1)
		}
		part := want.ColRange(col, col+counts[r])
		data := pattern(step, r, denseBytes(part))
		SharedMemory().Write(g, part, data)
		if r == g.Rank() {
			b.Write(g, t.ColRange(col, col+counts[r]), data)
		}
		col += counts[r]
	}
	lo, hi := 0, t.Rows
	if dealt {
		rows := make([]int, g.Size())
		for range t.Rows {
			rows[rng.IntN(1+rng.IntN(g.Size()))]++
		}
		for _, n := range rows[:g.Rank()] {
			lo += n
		}
		hi = lo + rows[g.Rank()]
		g.AllToAll(t, counts, rows)
	} else {
		g.AllGather(t, counts)
	}
	got := b.Read(g, t.RowRange(lo, hi))
	if err := g.Err(); err != nil {
		return err
	}
	width := t.Cols * t.Type.Size()
	return same(fmt.Sprintf("step %d, gather %v into rows %d:%d of %+v", step, counts, lo, hi, t.Shape), got, want.Mem.(device.HostMemory)[lo*width:hi*width])
}

// announce passes buf as the buffer to reuse, and returns the next one.
func announce(g collective.Group, buf []byte, step, n, root int) ([]byte, error) {
	want := pattern(step, root, n)
	if g.Rank() == root {
		buf = slices.Clone(want)
	}
	buf, err := g.Announce(buf, root)
	if err != nil {
		return nil, err
	}
	return buf, same(fmt.Sprintf("step %d, announcement from rank %d", step, root), buf, want)
}

func broadcastBytes(g collective.Group, step, n, root int) error {
	buf := pattern(step, g.Rank(), n)
	if err := g.BroadcastBytes(buf, root); err != nil {
		return err
	}
	return same(fmt.Sprintf("step %d, bytes from rank %d", step, root), buf, pattern(step, root, n))
}

func exchange(g collective.Group, step int) error {
	word := func(rank int) uint64 { return math.MaxUint64 - uint64(step)<<8 - uint64(rank) }
	all := make([]uint64, g.Size())
	if err := g.Exchange(word(g.Rank()), all); err != nil {
		return err
	}
	for r, got := range all {
		if got != word(r) {
			return fmt.Errorf("step %d: rank %d's word is %#x, want %#x", step, r, got, word(r))
		}
	}
	return nil
}

// eachLayout allocates a tensor for each layout and type, and passes it to check.
func eachLayout(g collective.Group, use collective.Use, types []device.DType,
	check func(t device.Tensor, w window, step int) error,
) error {
	for i, l := range layouts {
		for j, typ := range types {
			t, err := g.Alloc(device.Shape{Type: typ, Rows: l.rows, Cols: l.cols, Stride: l.stride}, use)
			if err != nil {
				return err
			}
			if err := check(t, l.window, i*len(types)+j); err != nil {
				return err
			}
		}
	}
	return nil
}

var bothWidths = []device.DType{device.F32, device.BF16}

func checkAlloc(b Backend, g collective.Group) error {
	if _, err := g.Alloc(device.Shape{Type: device.F32, Rows: 2, Cols: 8, Stride: 7}, collective.Private); err == nil {
		return errors.New("allocated rows that overlap")
	}
	for _, use := range []collective.Use{collective.Private, collective.Gathered} {
		err := eachLayout(g, use, bothWidths, func(t device.Tensor, _ window, step int) error {
			if err := same("new tensor", b.Read(g, whole(t)), make([]byte, t.Bytes())); err != nil {
				return err
			}
			if use == collective.Private { // a later tensor that overlaps this one will not be zero
				b.Write(g, whole(t), pattern(step, g.Rank(), t.Bytes()))
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func checkBroadcast(b Backend, g collective.Group) error {
	return eachLayout(g, collective.Private, bothWidths, func(t device.Tensor, w window, step int) error {
		return broadcast(b, g, t, w, step, step%g.Size())
	})
}

func checkAllReduce(b Backend, g collective.Group) error {
	return eachLayout(g, collective.Private, []device.DType{device.F32}, func(t device.Tensor, w window, step int) error {
		return allReduce(b, g, t, w, step)
	})
}

func checkAllGather(b Backend, g collective.Group) error { return checkGathers(b, g, false) }

func checkAllToAll(b Backend, g collective.Group) error { return checkGathers(b, g, true) }

func checkGathers(b Backend, g collective.Group, dealt bool) error {
	return eachLayout(g, collective.Gathered, bothWidths, func(t device.Tensor, w window, step int) error {
		if err := gather(b, g, w.of(t), step, dealt); err != nil {
			return err
		}
		rest := device.HostTensor(t.Shape, b.Read(g, whole(t)))
		for i := range w.rows {
			clear(w.of(rest).Row(i))
		}
		return same("around the gathered view", rest.Mem.(device.HostMemory), make([]byte, t.Bytes()))
	})
}

// checkSumOrder sums 2^24, ones, and -2^24. In rank order every one is rounded
// away; any that is added to something else first survives.
func checkSumOrder(b Backend, g collective.Group) error {
	t, err := g.Alloc(device.Dense(device.F32, 1, 1001), collective.Private)
	if err != nil {
		return err
	}
	x := float32(1)
	switch g.Rank() {
	case 0:
		x = 1 << 24
	case g.Size() - 1:
		x = -(1 << 24)
	}
	b.Write(g, t, device.Raw(slices.Repeat([]float32{x}, t.Cols)))
	g.AllReduce(t)
	return same("sum in rank order", b.Read(g, t), make([]byte, t.Bytes()))
}

func checkMessages(_ Backend, g collective.Group) (err error) {
	var buf []byte
	for step, n := range []int{0, 1, 4097, 0, 1 << 18, 1<<18 + 1, 1<<20 + 3, 5} {
		root := step % g.Size()
		if buf, err = announce(g, buf, step, n, root); err != nil {
			return err
		}
		if err := broadcastBytes(g, step, n, root); err != nil {
			return err
		}
	}
	return nil
}

// checkRandomSequence runs the calls in an order seeded by the group's size,
// while ranks fall behind at random, to catch one call's buffers in use by the next.
func checkRandomSequence(b Backend, g collective.Group) error {
	shape := device.Padded(device.F32, 5, 131)
	var tensors [3]device.Tensor // two to gather into by turns, as the contract demands
	for i, use := range []collective.Use{collective.Gathered, collective.Gathered, collective.Private} {
		var err error
		if tensors[i], err = g.Alloc(shape, use); err != nil {
			return err
		}
	}
	script := rand.New(rand.NewPCG(uint64(g.Size()), 0))
	lag := rand.New(rand.NewPCG(uint64(g.Size()), uint64(g.Rank())+1))
	var buf []byte
	for step := range 300 {
		if lag.IntN(50) == 0 {
			time.Sleep(time.Duration(lag.IntN(3000)) * time.Microsecond)
		}
		w := window{row: script.IntN(shape.Rows), col: script.IntN(shape.Cols)}
		w.rows, w.cols = 1+script.IntN(shape.Rows-w.row), script.IntN(shape.Cols-w.col+1)
		root, n := script.IntN(g.Size()), script.IntN(2000)
		var err error
		switch script.IntN(7) {
		case 0:
			err = broadcast(b, g, tensors[2], w, step, root)
		case 1:
			err = allReduce(b, g, tensors[2], w, step)
		case 2:
			err = allGather(b, g, w.of(tensors[step%2]), step)
		case 3:
			buf, err = announce(g, buf, step, n, root)
		case 4:
			err = broadcastBytes(g, step, n, root)
		case 5:
			err = exchange(g, step)
		case 6:
			g.Barrier()
		}
		if err != nil {
			return err
		}
	}
	return g.Err()
}

func testBarrierWaits(s *stage) {
	for size := 2; size <= s.maxRanks(); size++ {
		s.group(size, func(g collective.Group) error {
			probe, err := g.Alloc(device.Dense(device.F32, 1, 1), collective.Private)
			if err != nil {
				return err
			}
			for late := range size {
				if g.Rank() == late {
					time.Sleep(5 * time.Millisecond)
				}
				if _, err := s.note("arrived"); err != nil {
					return err
				}
				g.Barrier()
				s.Read(g, probe)
				arrivals, err := s.notes()
				if got, want := len(arrivals), (late+1)*size; got < want {
					return errors.Join(fmt.Errorf("passed a barrier after %d arrivals, want %d", got, want), err)
				}
			}
			return g.Err()
		})
	}
}
