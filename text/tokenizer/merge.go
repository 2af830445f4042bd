package tokenizer

// A mergeTable says which adjacent tokens merge. The lowest rank goes first.
type mergeTable struct {
	ranks   map[uint64]int32 // by pack(left, right)
	results []int32          // by rank
	// joins says, by the last byte of one token's name and the first of another's, whether any merge joins such tokens.
	joins *[256][256]bool
}

func pack(high, low int32) uint64 { return uint64(high)<<32 | uint64(low) }

// A merger is the working memory for merging one word in O(n log n) time.
type merger struct {
	links []link   // by position: the surviving neighbours
	queue []uint64 // a min-heap of pack(rank, position of the left token)
}

type link struct{ prev, next int32 }

// merge applies the table to ids in place, and returns how many remain. Among
// equal ranks the leftmost goes first.
func (w *merger) merge(table *mergeTable, ids []int32) int {
	w.links, w.queue = w.links[:0], w.queue[:0]
	for i := range int32(len(ids)) {
		w.links = append(w.links, link{i - 1, i + 1})
	}
	w.links[len(ids)-1].next = none
	rankAt := func(left int32) (int32, bool) {
		if left == none || ids[left] == none || w.links[left].next == none {
			return 0, false
		}
		rank, ok := table.ranks[pack(ids[left], ids[w.links[left].next])]
		return rank, ok
	}
	offer := func(left int32) {
		if rank, ok := rankAt(left); ok {
			w.push(pack(rank, left))
		}
	}
	for i := range int32(len(ids) - 1) {
		offer(i)
	}
	for len(w.queue) > 0 {
		entry := w.pop()
		result, left := table.results[entry>>32], int32(uint32(entry))
		// Entries go stale as their tokens merge. The tokenizers library tells by
		// the result, not the rank, which matters when two pairs share a result.
		if rank, ok := rankAt(left); !ok || table.results[rank] != result {
			continue
		}
		right := w.links[left].next
		after := w.links[right].next
		ids[left], ids[right] = result, none
		w.links[left].next = after
		if after != none {
			w.links[after].prev = left
		}
		offer(w.links[left].prev)
		offer(left)
	}
	n := 0
	for i := int32(0); i != none; i = w.links[i].next {
		ids[n] = ids[i]
		n++
	}
	return n
}

// push and pop do without container/heap, which would allocate for every entry.
func (w *merger) push(entry uint64) {
	w.queue = append(w.queue, entry)
	q, i := w.queue, len(w.queue)-1
	for ; i > 0 && q[(i-1)/2] > entry; i = (i - 1) / 2 {
		q[i] = q[(i-1)/2]
	}
	q[i] = entry
}

func (w *merger) pop() uint64 {
	q, n := w.queue, len(w.queue)-1
	top, last := q[0], q[n]
	i := 0
	for child := 1; child < n; child = 2*i + 1 {
		if child+1 < n && q[child+1] < q[child] {
			child++
		}
		if last <= q[child] {
			break
		}
		q[i], i = q[child], child
	}
	q[i] = last
	w.queue = q[:n]
	return top
}
