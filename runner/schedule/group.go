package schedule

// CacheGroup is the KV cache of the layers that keep the same positions. Each group has its own pages.
type CacheGroup struct {
	// Window is how many positions a token attends to, with its own. 0 is all of them: a full group.
	Window int
	Pages  int
}

// Need is the most pages that a sequence of that many tokens must hold at once.
// A pass that computes many rows of a prompt also holds the pages of those rows.
func (g CacheGroup) Need(tokens, pageSize int) int {
	pages := pagesOf(tokens, pageSize)
	if g.Window == 0 {
		return pages
	}
	return min(pages, g.windowPages(pageSize))
}

// windowPages is how many pages a window spans at most, which it does when it ends at the start of a page.
func (g CacheGroup) windowPages(pageSize int) int { return 1 + pagesOf(g.Window-1, pageSize) }

// firstPage is the index of the earliest page that the row at a position reads.
func (g CacheGroup) firstPage(position, pageSize int) int {
	if g.Window == 0 {
		return 0
	}
	return max(position-g.Window+1, 0) / pageSize
}

// pagesOf is how many pages that many positions take.
func pagesOf(positions, pageSize int) int { return (positions + pageSize - 1) / pageSize }
