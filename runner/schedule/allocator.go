package schedule

import (
	"slices"
	"sort"

	"lockstep/device"
)

// allocator gives sequences their pages in every cache group. The rest of the
// Scheduler asks it about sequences, and never sees a group or a page.
//
// A full group gives a sequence the pages of all its known tokens at once, and keeps them until it
// stops. A window group gives it pages pass by pass, and takes back those that the window has left.
type allocator struct {
	pageSize  int
	groups    []group
	hasWindow bool    // some group has one
	states    *states // nil unless the model has recurrent state
}

type group struct {
	CacheGroup
	pool
	// selective says that the prefix cache holds on to only the wanted ones of the pages that leave a
	// window. Keeping all would have one long sequence touch the whole of the pool's reserve.
	selective bool
}

// pageTable is the pages of one sequence. Page i holds the positions from i*pageSize on.
type pageTable struct {
	pages     device.PageTable           // empty while the sequence waits
	first     [device.MaxCacheGroups]int // for each group, how many leading pages are device.NoPage
	published int                        // leading pages that have been offered to the prefix cache
	branch    int                        // leading pages that the full groups had when the sequence started
	room      int                        // leading positions that have been given a page in every group
	prefixes  []prefix                   // of the filled pages, as far as they were needed
}

func newAllocator(l Limits) allocator {
	a := allocator{pageSize: l.PageSize}
	// Only a full group remembers where prompts part ways, and so which pages of a window are wanted.
	hasFull := slices.ContainsFunc(l.Groups, func(g CacheGroup) bool { return g.Window == 0 })
	for _, g := range l.Groups {
		a.groups = append(a.groups, group{CacheGroup: g, pool: newPool(g.Pages, l.Reserve), selective: hasFull && l.Reserve < g.Pages})
		a.hasWindow = a.hasWindow || g.Window > 0
	}
	if l.Stateful {
		a.states = newStates(l)
	}
	return a
}

// newTable returns an empty table with room for that many tokens.
func (a *allocator) newTable(tokens int) *pageTable {
	t := &pageTable{prefixes: make([]prefix, 0, tokens/a.pageSize)}
	for i := range a.groups {
		t.pages[i] = make([]int32, 0, tokens/a.pageSize+1)
	}
	return t
}

// usage is the pages in use and in all, of the group that is nearest to running out.
func (a *allocator) usage() (inUse, pages int) {
	for i := range a.groups {
		g := &a.groups[i]
		if used := g.Pages - g.available(); i == 0 || used*pages > inUse*g.Pages {
			inUse, pages = used, g.Pages
		}
	}
	return inUse, pages
}

// fitsAlone reports whether an empty cache would hold q as it is now.
func (a *allocator) fitsAlone(q *sequence) bool {
	for i := range a.groups {
		if g := &a.groups[i]; g.Need(q.length(), a.pageSize) > g.Pages {
			return false
		}
	}
	return true
}

// sharedStart is how many of q's first hit pages in a group others hold already, so that q gets them for nothing.
func (a *allocator) sharedStart(q *sequence, g *group, hit int) (pages int) {
	for n := g.firstPage(hit*a.pageSize, a.pageSize); n < hit; n++ {
		if id := g.byPrefix[q.prefix(n, a.pageSize)]; g.all[id].users > 0 {
			pages++
		}
	}
	return pages
}

// ownPages is how many of q's pages in group i no other sequence holds. They are its last ones.
func (a *allocator) ownPages(q *sequence, i int) int {
	held := q.table.pages[i][q.table.first[i]:]
	return len(held) - sort.Search(len(held), func(n int) bool { return a.groups[i].all[held[n]].users == 1 })
}

// start gives a waiting sequence what the prefix cache has of its reusable positions, and returns how
// many those are. It refuses, and takes nothing, unless each group has room for the rest of q and for spare pages.
func (a *allocator) start(q *sequence, spare int) (cached int, ok bool) {
	hit, branch := a.longestHit(q, q.reusable()/a.pageSize)
	cached = hit * a.pageSize
	for i := range a.groups {
		g := &a.groups[i]
		if g.Need(q.length(), a.pageSize)+spare-a.sharedStart(q, g, hit) > g.available() {
			return 0, false
		}
	}

	t := q.table
	for i := range a.groups {
		g := &a.groups[i]
		t.first[i] = g.firstPage(cached, a.pageSize)
		for n := range hit {
			id := int32(device.NoPage)
			if n >= t.first[i] {
				id = g.byPrefix[q.prefix(n, a.pageSize)]
				g.share(id)
			}
			t.pages[i] = append(t.pages[i], id)
		}
	}
	t.published = hit
	t.branch = branch
	if a.states != nil {
		a.states.start(q, hit)
	}
	return cached, true
}

// awaitsSnapshot reports whether q, which waits, will skip more of its prompt once one of the running sequences has gone on.
func (a *allocator) awaitsSnapshot(q *sequence, running []*sequence) bool {
	if q.state.asks == 0 {
		return false
	}
	hit, _ := a.longestHit(q, q.reusable()/a.pageSize)
	return slices.ContainsFunc(running, func(other *sequence) bool { return a.states.leads(other, q, hit) })
}

// longestHit is the most leading pages of q, up to limit, that need not be computed: every group has all the pages
// that the row after them reads, and any recurrent state has a snapshot there. branch is as many as the full groups have.
func (a *allocator) longestHit(q *sequence, limit int) (hit, branch int) {
	// A miss at page n rules out each hit whose next row would read n.
	shortest := 0
	for n := range limit {
		for i := range a.groups {
			g := &a.groups[i]
			if _, found := g.byPrefix[q.prefix(n, a.pageSize)]; found {
				continue
			}
			if g.Window == 0 {
				return hit, n
			}
			shortest = max(shortest, n+g.windowPages(a.pageSize))
		}
		if n+1 >= shortest && (a.states == nil || a.states.has(q, n+1)) {
			hit = n + 1
		}
	}
	return hit, limit
}

// slide takes back the pages that no row of q from q.planned on will read.
// It is for the start of a plan only, when all rows before q.planned are in earlier passes.
func (a *allocator) slide(q *sequence) {
	t := q.table
	for i := range a.groups {
		g := &a.groups[i]
		for first := g.firstPage(q.planned, a.pageSize); t.first[i] < first; t.first[i]++ {
			n := t.first[i]
			switch id := t.pages[i][n]; {
			case !g.selective:
				g.release(id)
			case a.wanted(q, g, n):
				g.want(id, q.prefix(n, a.pageSize))
				g.release(id)
			default:
				g.discard(id)
			}
			t.pages[i][n] = device.NoPage
		}
	}
}

// wanted reports whether page n of q is in a window from which another sequence is likely to go on. One ends
// with q's prompt, for its other samples. The other ends where q left an earlier prompt, as the next may too.
func (a *allocator) wanted(q *sequence, g *group, n int) bool {
	inWindowBefore := func(end int) bool { return g.firstPage(end*a.pageSize, a.pageSize) <= n && n < end }
	return inWindowBefore((len(q.prompt.Tokens)-1)/a.pageSize) || inWindowBefore(q.table.branch)
}

// missing is how many more pages q must get in group i before its next row can be computed.
func (a *allocator) missing(q *sequence, i int) int {
	tokens := q.length()
	if a.groups[i].Window > 0 {
		tokens = q.planned + 1
	}
	return pagesOf(tokens, a.pageSize) - len(q.table.pages[i])
}

// canGrow reports whether there are pages for q's next row.
func (a *allocator) canGrow(q *sequence) bool {
	if q.length() <= q.table.room {
		return true
	}
	for i := range a.groups {
		if a.missing(q, i) > a.groups[i].available() {
			return false
		}
	}
	return true
}

// grow gives q, which canGrow, pages for its rows before end, and returns where those pages end if that is
// sooner. Beyond what its next row needs, a window group gives it none of its last spare pages.
func (a *allocator) grow(q *sequence, end, spare int) int {
	t := q.table
	if q.length() <= t.room {
		return end // as for most tokens of an answer
	}
	for i := range a.groups {
		if g := &a.groups[i]; g.Window > 0 {
			more := max(g.available()-spare, a.missing(q, i), 0)
			end = min(end, (len(t.pages[i])+more)*a.pageSize)
		}
	}
	for i := range a.groups {
		g := &a.groups[i]
		tokens := q.length()
		if g.Window > 0 {
			tokens = end
		}
		for len(t.pages[i])*a.pageSize < tokens {
			t.pages[i] = append(t.pages[i], g.take())
		}
	}
	t.room = pagesOf(end, a.pageSize) * a.pageSize
	return end
}

// publish offers the prefix cache the pages that q's first tokens fill.
func (a *allocator) publish(q *sequence, tokens int) {
	for t := q.table; (t.published+1)*a.pageSize <= tokens; t.published++ {
		pre := q.prefix(t.published, a.pageSize)
		for i := range a.groups {
			// A tiny window can leave a page before the host knows its last token.
			if t.published >= t.first[i] {
				a.groups[i].publish(t.pages[i][t.published], pre)
			}
		}
	}
}

// release takes back all of q's pages, and its slot. The last pages go first, so that a prefix is evicted from its end.
func (a *allocator) release(q *sequence) {
	t := q.table
	for i := range a.groups {
		for _, id := range slices.Backward(t.pages[i][t.first[i]:]) {
			a.groups[i].release(id)
		}
		t.pages[i] = t.pages[i][:0]
		t.first[i] = 0
	}
	t.room = 0
	if a.states != nil {
		a.states.stop(q)
	}
}
