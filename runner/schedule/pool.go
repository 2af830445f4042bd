package schedule

import "crypto/sha256"

// prefix identifies all the tokens of a sequence up to the end of a page. The
// hash is cryptographic because a collision would hand one request another's context.
type prefix = [sha256.Size]byte

// pool allocates the pages of one cache group, and remembers which prefix each
// filled page holds, so that sequences can share it.
type pool struct {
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
	published    bool // it is in byPrefix
	wanted       bool // a later prompt is likely to ask for it, so discard spares it
	prefix       prefix
}

// none ends the list of idle pages.
const none = -1

func newPool(limit, reserve int) pool {
	return pool{limit: limit, reserve: reserve, byPrefix: map[prefix]int32{}, oldest: none, newest: none}
}

// available is the number of pages that take can give.
func (p *pool) available() int { return p.limit - len(p.all) + len(p.free) + p.idle }

// take returns a page for one user. There must be one available.
func (p *pool) take() int32 {
	var id int32
	switch {
	case len(p.free) > 0:
		id = p.free[len(p.free)-1]
		p.free = p.free[:len(p.free)-1]
	case p.idle > p.reserve || len(p.all) == p.limit:
		id = p.oldest
		p.unlink(id)
		delete(p.byPrefix, p.all[id].prefix)
	default:
		id = int32(len(p.all))
		p.all = append(p.all, page{})
	}
	p.all[id] = page{users: 1}
	return id
}

// share adds a user to a published page.
func (p *pool) share(id int32) {
	if p.all[id].users == 0 {
		p.unlink(id)
	}
	p.all[id].users++
	p.all[id].wanted = true
}

// publish lets other sequences find a page by its prefix, unless another page has that prefix.
func (p *pool) publish(id int32, pre prefix) {
	if _, taken := p.byPrefix[pre]; !taken {
		p.byPrefix[pre] = id
		p.all[id].published = true
		p.all[id].prefix = pre
	}
}

// release removes a user from a page. With none left, a published page becomes idle, and any other free.
func (p *pool) release(id int32) {
	pg := &p.all[id]
	pg.users--
	switch {
	case pg.users > 0:
	case pg.published:
		pg.older, pg.newer = p.newest, none
		*p.after(p.newest) = id
		p.newest = id
		p.idle++
	default:
		p.free = append(p.free, id)
	}
}

// want publishes a page, and has discard spare whichever page holds its prefix.
func (p *pool) want(id int32, pre prefix) {
	p.publish(id, pre)
	p.all[p.byPrefix[pre]].wanted = true
}

// discard is release for a page that is not worth keeping idle, unless it is wanted.
func (p *pool) discard(id int32) {
	if pg := &p.all[id]; pg.published && !pg.wanted {
		delete(p.byPrefix, pg.prefix)
		pg.published = false
	}
	p.release(id)
}

// unlink takes a page off the list of idle ones.
func (p *pool) unlink(id int32) {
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
func (p *pool) after(id int32) *int32 {
	if id == none {
		return &p.oldest
	}
	return &p.all[id].newer
}
