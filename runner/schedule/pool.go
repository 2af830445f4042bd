package schedule

import "crypto/sha256"

// prefix identifies all the tokens of a sequence up to the end of a page. The
// hash is cryptographic because a collision would hand one request another's context.
type prefix = [sha256.Size]byte

// pool allocates the pages of one cache group, and remembers which prefix each
// filled page holds, so that sequences can share it. Slots of recurrent state are the pages of one too.
type pool struct {
	limit    int
	reserve  int    // idle pages worth keeping before fresh memory is touched
	all      []page // those ever used, by number
	free     []int32
	byPrefix map[prefix]int32

	// These pages hold a prefix but no sequence. Discarded ones can still be
	// found, but are overwritten before any idle or fresh one, and so cost no memory.
	idle, discarded pageList
}

// pageList links pages, least recently used first.
type pageList struct {
	count          int
	oldest, newest int32
}

type page struct {
	users        int32
	older, newer int32
	published    bool // it is in byPrefix
	wanted       bool // a later prompt is likely to ask for it, so discard spares it
	discarded    bool // it is in that list
	prefix       prefix
}

// none ends a pageList.
const none = -1

func newPool(limit, reserve int) pool {
	empty := pageList{oldest: none, newest: none}
	return pool{limit: limit, reserve: reserve, byPrefix: map[prefix]int32{}, idle: empty, discarded: empty}
}

// available is the number of pages that take can give.
func (p *pool) available() int {
	return p.limit - len(p.all) + len(p.free) + p.idle.count + p.discarded.count
}

// evicts reports whether take would overwrite the oldest idle page.
func (p *pool) evicts() bool {
	return len(p.free) == 0 && p.discarded.count == 0 && (p.idle.count > p.reserve || len(p.all) == p.limit)
}

// take returns a page for one user. There must be one available.
func (p *pool) take() int32 {
	var id int32
	switch {
	case len(p.free) > 0:
		id = p.free[len(p.free)-1]
		p.free = p.free[:len(p.free)-1]
	case p.discarded.count > 0:
		id = p.discarded.oldest
		p.evict(id)
	case p.evicts():
		id = p.idle.oldest
		p.evict(id)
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

// publish lets other sequences find a page by its prefix, unless another has that prefix and is not discarded.
func (p *pool) publish(id int32, pre prefix) {
	if other, taken := p.byPrefix[pre]; taken {
		if !p.all[other].discarded {
			return
		}
		p.drop(other)
	}
	p.byPrefix[pre] = id
	p.all[id].published = true
	p.all[id].prefix = pre
}

// release removes a user from a page. With none left, a published page joins a list, and any other is free.
func (p *pool) release(id int32) {
	pg := &p.all[id]
	pg.users--
	switch {
	case pg.users > 0:
	case pg.published:
		p.link(id)
	default:
		p.free = append(p.free, id)
	}
}

// want publishes a page, and has discard spare whichever page holds its prefix.
func (p *pool) want(id int32, pre prefix) {
	p.publish(id, pre)
	p.all[p.byPrefix[pre]].wanted = true
}

// discard is release for a page that is not worth keeping idle, unless it is wanted, as any shared one is.
func (p *pool) discard(id int32) {
	pg := &p.all[id]
	pg.discarded = pg.published && !pg.wanted
	p.release(id)
}

// evict has the prefix cache forget a page that has no user.
func (p *pool) evict(id int32) {
	p.unlink(id)
	delete(p.byPrefix, p.all[id].prefix)
}

// drop evicts a page and frees it.
func (p *pool) drop(id int32) {
	p.evict(id)
	p.free = append(p.free, id)
}

// listOf is where a published page belongs while it has no user.
func (p *pool) listOf(pg *page) *pageList {
	if pg.discarded {
		return &p.discarded
	}
	return &p.idle
}

// link makes a page the newest of its list.
func (p *pool) link(id int32) {
	pg := &p.all[id]
	list := p.listOf(pg)
	pg.older, pg.newer = list.newest, none
	*p.after(list, list.newest) = id
	list.newest = id
	list.count++
}

// unlink takes a page off its list.
func (p *pool) unlink(id int32) {
	pg := &p.all[id]
	list := p.listOf(pg)
	*p.after(list, pg.older) = pg.newer
	if pg.newer == none {
		list.newest = pg.older
	} else {
		p.all[pg.newer].older = pg.older
	}
	list.count--
	pg.discarded = false
}

// after is the link from a page of a list to the next newer one, or from none to the oldest.
func (p *pool) after(list *pageList, id int32) *int32 {
	if id == none {
		return &list.oldest
	}
	return &p.all[id].newer
}
