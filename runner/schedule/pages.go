package schedule

import "crypto/sha256"

// prefix identifies all the tokens of a sequence up to the end of a page. The
// hash is cryptographic because a collision would hand one request another's context.
type prefix = [sha256.Size]byte

// pages allocates the KV cache's pages, and remembers which prefix each full
// one holds, so that sequences can share it.
type pages struct {
	limit    int
	reserve  int    // idle pages worth keeping before fresh memory is touched
	all      []page // those ever used, by number
	free     []int32
	byPrefix map[prefix]int32

	// Idle pages hold a prefix but no sequence. They form a list, least recently used first.
	idle           int
	oldest, newest int32
}

type page struct {
	users        int32
	older, newer int32
	named        bool
	prefix       prefix
}

const none = -1

func newPages(limit, reserve int) pages {
	return pages{limit: limit, reserve: reserve, byPrefix: map[prefix]int32{}, oldest: none, newest: none}
}

// available is the number of pages that take can give.
func (p *pages) available() int { return p.limit - len(p.all) + len(p.free) + p.idle }

// take returns a page for one user. There must be one available.
func (p *pages) take() int32 {
	var id int32
	switch {
	case len(p.free) > 0:
		id, p.free = p.free[len(p.free)-1], p.free[:len(p.free)-1]
	case p.idle > p.reserve || len(p.all) == p.limit:
		id = p.oldest
		p.unlink(id)
		delete(p.byPrefix, p.all[id].prefix)
	default:
		id, p.all = int32(len(p.all)), append(p.all, page{})
	}
	p.all[id] = page{users: 1}
	return id
}

// share adds a user to a page that holds a prefix.
func (p *pages) share(id int32) {
	if p.all[id].users == 0 {
		p.unlink(id)
	}
	p.all[id].users++
}

// name records a page's prefix, unless another page has it.
func (p *pages) name(id int32, pre prefix) {
	if _, taken := p.byPrefix[pre]; !taken {
		p.byPrefix[pre] = id
		p.all[id].named, p.all[id].prefix = true, pre
	}
}

// release ends a sequence's use of its pages. The last go first, so that a prefix is evicted from its end.
func (p *pages) release(ids []int32) {
	for i := len(ids) - 1; i >= 0; i-- {
		id := ids[i]
		pg := &p.all[id]
		switch pg.users--; {
		case pg.users > 0:
		case pg.named:
			pg.older, pg.newer = p.newest, none
			*p.after(p.newest), p.newest = id, id
			p.idle++
		default:
			p.free = append(p.free, id)
		}
	}
}

func (p *pages) unlink(id int32) {
	pg := &p.all[id]
	*p.after(pg.older) = pg.newer
	if pg.newer == none {
		p.newest = pg.older
	} else {
		p.all[pg.newer].older = pg.older
	}
	p.idle--
}

// after is the link from an idle page to the next newer one, or from none to the oldest.
func (p *pages) after(id int32) *int32 {
	if id == none {
		return &p.oldest
	}
	return &p.all[id].newer
}
