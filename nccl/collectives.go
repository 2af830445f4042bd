//go:build cuda

package nccl

import (
	"fmt"
	"slices"

	"lockstep/collective"
	"lockstep/device"
)

// partAlign keeps the parts of a gather where NCCL moves them by whole vectors.
const partAlign = 16

// Broadcast implements collective.Group.
func (g *Group) Broadcast(t device.Tensor, root int) {
	g.checkRoot(root)
	g.contiguous(t, func(p uintptr, bytes int) { g.link.broadcast(p, bytes, root) })
}

// AllReduce implements collective.Group.
func (g *Group) AllReduce(t device.Tensor) {
	if t.Type != device.F32 && t.Type != device.BF16 {
		panic(fmt.Sprintf("nccl: AllReduce of %v", t.Type))
	}
	g.contiguous(t, func(p uintptr, bytes int) { g.link.allReduce(p, bytes/t.Type.Size(), t.Type) })
}

// contiguous gives op the Private view t as runs of memory: t itself if it is
// whole rows, and otherwise each of its tiles, by way of staging.
func (g *Group) contiguous(t device.Tensor, op func(p uintptr, bytes int)) {
	if g.idle(t) {
		return
	}
	size := t.Type.Size()
	if a := g.owner(t, collective.Private); t.Rows == 1 || t.Cols == t.Stride || t.Stride == a.Stride && t.Cols >= a.Cols {
		op(g.d.Pointer(t), ((t.Rows-1)*t.Stride+t.Cols)*size)
		return
	}
	rows, cols := tile(t.Rows, t.Cols, g.staging.Bytes()/size)
	for row := 0; row < t.Rows; row += rows {
		for col := 0; col < t.Cols; col += cols {
			part := window(t, row, rows, col, cols)
			packed := g.staged(part, 0)
			g.d.Copy(packed, part)
			op(g.d.Pointer(packed), packed.Bytes())
			g.d.Copy(part, packed)
		}
	}
}

// AllGather implements collective.Group. NCCL gathers equal, contiguous parts,
// so others are packed into slots of staging that fit the widest.
func (g *Group) AllGather(t device.Tensor, counts []int) {
	g.checkCounts(counts, t.Cols, "columns")
	if g.idle(t) {
		return
	}
	g.owner(t, collective.Gathered)
	size, widest := t.Type.Size(), slices.Max(counts)
	if t.Rows == 1 && widest*g.Size() == t.Cols {
		g.link.allGather(g.d.Pointer(t), widest*size)
		return
	}
	g.inSlots(t.Rows, widest, size, g.Size(), func(row, rows, col, cols, slot int) {
		if mine := window(partOf(t, counts, g.Rank()), row, rows, col, cols); mine.Cols > 0 {
			g.d.Copy(g.staged(mine, g.Rank()*slot), mine)
		}
		g.link.allGather(g.d.Pointer(g.staging), slot)
		for r := range counts {
			if theirs := window(partOf(t, counts, r), row, rows, col, cols); r != g.Rank() && theirs.Cols > 0 {
				g.d.Copy(theirs, g.staged(theirs, r*slot))
			}
		}
	})
}

// inSlots visits the tiles of a matrix, whose elements have a size. Staging holds so many of each, in slots of so many bytes.
func (g *Group) inSlots(height, width, size, slots int, visit func(row, rows, col, cols, slot int)) {
	rows, cols := tile(height, width, g.staging.Bytes()/slots&^(partAlign-1)/size)
	for row := 0; row < height; row += rows {
		for col := 0; col < width; col += cols {
			visit(row, rows, col, cols, (min(rows, height-row)*min(cols, width-col)*size+partAlign-1)&^(partAlign-1))
		}
	}
}

// AllToAll implements collective.Group. Staging has a slot to send to each rank, and then one to receive from each.
func (g *Group) AllToAll(t device.Tensor, counts, rowCounts []int) {
	g.checkCounts(counts, t.Cols, "columns")
	g.checkCounts(rowCounts, t.Rows, "rows")
	if g.idle(t) {
		return
	}
	g.owner(t, collective.Gathered)
	g.inSlots(slices.Max(rowCounts), slices.Max(counts), t.Type.Size(), 2*g.Size(), func(row, rows, col, cols, slot int) {
		block := func(from, to int) device.Tensor {
			first := sum(rowCounts[:to])
			return window(partOf(t, counts, from).RowRange(first, first+rowCounts[to]), min(row, rowCounts[to]), rows, col, cols)
		}
		for r := range counts {
			if out := block(g.Rank(), r); r != g.Rank() {
				g.d.Copy(g.staged(out, r*slot), out)
			}
		}
		g.link.exchange(g.d.Pointer(g.staging), slot)
		for r := range counts {
			if in := block(r, g.Rank()); r != g.Rank() {
				g.d.Copy(in, g.staged(in, (g.Size()+r)*slot))
			}
		}
	})
}

func (g *Group) checkCounts(counts []int, total int, what string) {
	if len(counts) != g.Size() || sum(counts) != total || slices.Min(counts) < 0 {
		panic(fmt.Sprintf("nccl: %d ranks divide %d %s by %d counts that add to %d", g.Size(), total, what, len(counts), sum(counts)))
	}
}

func sum(counts []int) (total int) {
	for _, count := range counts {
		total += count
	}
	return total
}

// Barrier implements collective.Group.
func (g *Group) Barrier() {
	if !g.idle(g.token) {
		g.link.allReduce(g.d.Pointer(g.token), 1, device.F32)
	}
}

// BroadcastBytes implements collective.Group. It cannot be captured.
//
// It queues behind the pass in flight, and so waits for that. NCCL runs one
// communicator's work in order on whatever stream, and a second communicator
// that overlapped the pass could deadlock with it over the GPU's multiprocessors.
func (g *Group) BroadcastBytes(buf []byte, root int) error {
	g.checkRoot(root)
	for g.link != nil && len(buf) > 0 && g.Err() == nil {
		n := min(len(buf), len(g.message))
		words := g.staging.ColRange(0, (n+3)/4)
		message := g.message[:4*words.Cols]
		if g.Rank() == root {
			copy(message, buf[:n])
			g.d.Write(words, message)
		}
		g.link.broadcast(g.d.Pointer(words), n, root)
		if g.Rank() != root {
			g.d.Read(message, words)
		}
		if g.sync() == nil && g.Rank() != root {
			copy(buf[:n], message)
		}
		buf = buf[n:]
	}
	return g.Err()
}

// idle reports whether a collective on t has nothing to do.
func (g *Group) idle(t device.Tensor) bool {
	return g.link == nil || t.Rows == 0 || t.Cols == 0 || g.host.Err() != nil
}

func (g *Group) checkRoot(root int) {
	if root < 0 || root >= g.Size() {
		panic(fmt.Sprintf("nccl: root %d in a group of %d", root, g.Size()))
	}
}

// tile is the extent of the largest piece of a matrix, by whole rows if it can be, within limit elements.
func tile(rows, cols, limit int) (tileRows, tileCols int) {
	tileCols = min(cols, limit)
	return min(rows, limit/tileCols), tileCols
}

// window views as much of a tile as lies within t.
func window(t device.Tensor, row, rows, col, cols int) device.Tensor {
	return t.RowRange(row, min(row+rows, t.Rows)).ColRange(min(col, t.Cols), min(col+cols, t.Cols))
}

// partOf views the columns that a rank gives to a gather.
func partOf(t device.Tensor, counts []int, rank int) device.Tensor {
	first := sum(counts[:rank])
	return t.ColRange(first, first+counts[rank])
}
