package worker

import (
	"container/list"
	"maps"
	"slices"
	"strings"

	"lockstep/runner"
)

// ticket is a subtask from the source that has no result yet.
type ticket struct {
	runner.Subtask // with the source's attempt
	family         *family
	holder         *hand // nil while it waits
	lease          int   // the attempt that its holder knows
	sent           bool  // its holder has fetched it
	cancelled      bool  // by the source, which its holder is told
}

// family is the tickets that have one key.
type family struct {
	key           uint64
	size, waiting int
	homes         []*hand // that have been dealt one, and so have its prefix cached
}

// hand is what one worker holds.
type hand struct {
	Profile
	load      int
	unsent    []*ticket      // dealt, and not yet fetched
	cancel    func(...Lease) // tells the worker, without waiting
	dismissed bool
}

// queue decides which worker runs which subtask. It has no clock, lock or I/O.
type queue struct {
	expected int  // workers to leave a share for, present or not
	scarce   bool // the source has no more, for now or for good

	hands    []*hand
	tickets  map[string]*ticket
	waiting  list.List // of *ticket, oldest first
	bytes    int       // of the waiting payloads
	families map[uint64]*family
	leases   int // given so far
}

func newQueue(expected int) *queue {
	return &queue{expected: expected, tickets: map[string]*ticket{}, families: map[uint64]*family{}}
}

// add queues a subtask. With the key 0 it is related to no other.
func (q *queue) add(s runner.Subtask, key uint64) {
	f := q.families[key]
	if f == nil {
		if f = (&family{key: key}); key != 0 {
			q.families[key] = f
		}
	}
	t := &ticket{Subtask: s, family: f}
	f.size++
	q.tickets[s.ID] = t
	q.waiting.PushBack(t)
	q.count(t, 1)
}

func (q *queue) count(t *ticket, waiting int) {
	t.family.waiting += waiting
	q.bytes += waiting * len(t.Payload)
}

// deal gives out waiting subtasks one at a time, each to the least loaded worker that will take one.
func (q *queue) deal() {
	workers := max(q.expected, len(q.hands), 1)
	share := (len(q.tickets) + workers - 1) / workers
	for open := slices.Clone(q.hands); len(open) > 0 && q.waiting.Len() > 0; {
		h := slices.MinFunc(open, func(a, b *hand) int { return a.load*b.Slots - b.load*a.Slots })
		// A backlog hides the time that fetching takes, but near the end it would wait behind a slow worker.
		most := h.Capacity
		if q.scarce {
			most = h.Slots
		}
		var next *list.Element
		if h.load < min(most, share) {
			next = q.pick(h)
		}
		if next == nil {
			open = slices.DeleteFunc(open, func(other *hand) bool { return other == h })
			continue
		}
		t := q.waiting.Remove(next).(*ticket)
		q.count(t, -1)
		q.leases++
		t.holder, t.lease = h, q.leases
		h.load, h.unsent = h.load+1, append(h.unsent, t)
		if t.family.key != 0 && !slices.Contains(t.family.homes, h) {
			t.family.homes = append(t.family.homes, h)
		}
	}
}

// pick finds the oldest subtask whose family lives with h or nowhere. Rather than leave
// a slot empty it splits another's family: the largest, over which a second prefill costs least.
func (q *queue) pick(h *hand) *list.Element {
	var largest *list.Element
	most := 0
	for e := q.waiting.Front(); e != nil; e = e.Next() {
		f := e.Value.(*ticket).family
		if len(f.homes) == 0 || slices.Contains(f.homes, h) {
			return e
		}
		if f.waiting > most && h.load < h.Slots {
			largest, most = e, f.waiting
		}
	}
	return largest
}

// leased returns the ticket that h holds under that lease, or nil.
func (q *queue) leased(h *hand, id string, lease int) *ticket {
	if t := q.tickets[id]; t != nil && t.holder == h && t.sent && t.lease == lease {
		return t
	}
	return nil
}

// release takes a ticket from its holder, or out of the line.
func (q *queue) release(t *ticket) {
	if h := t.holder; h != nil {
		h.load, h.unsent = h.load-1, slices.DeleteFunc(h.unsent, func(other *ticket) bool { return other == t })
		t.holder, t.sent = nil, false
		return
	}
	e := q.waiting.Front()
	for e.Value != t {
		e = e.Next()
	}
	q.waiting.Remove(e)
	q.count(t, -1)
}

// putBack ends a lease, and puts its subtask first in line.
func (q *queue) putBack(t *ticket) {
	q.release(t)
	q.waiting.PushFront(t)
	q.count(t, 1)
}

// remove forgets a ticket, and returns r as its result for the source.
func (q *queue) remove(t *ticket, r runner.Result) runner.Result {
	q.release(t)
	delete(q.tickets, t.ID)
	if t.family.size--; t.family.size == 0 {
		delete(q.families, t.family.key)
	}
	r.ID, r.Attempt = t.ID, t.Attempt
	return r
}

// dismiss deals no more to h, and takes back what it has not fetched.
func (q *queue) dismiss(h *hand) {
	if h.dismissed {
		return
	}
	is := func(other *hand) bool { return other == h }
	h.dismissed, q.hands = true, slices.DeleteFunc(q.hands, is)
	for _, f := range q.families {
		f.homes = slices.DeleteFunc(f.homes, is)
	}
	for len(h.unsent) > 0 {
		q.putBack(h.unsent[len(h.unsent)-1])
	}
}

// heldBy lists the tickets of h, oldest lease first.
func (q *queue) heldBy(h *hand) (held []*ticket) {
	for _, t := range q.tickets {
		if t.holder == h {
			held = append(held, t)
		}
	}
	slices.SortFunc(held, func(a, b *ticket) int { return a.lease - b.lease })
	return held
}

// anySent reports whether some worker has fetched a subtask and not reported it.
func (q *queue) anySent() bool {
	for _, t := range q.tickets {
		if t.sent {
			return true
		}
	}
	return false
}

// clear empties the queue, after which it deals no more, and returns its tickets by id.
func (q *queue) clear() []*ticket {
	all := slices.SortedFunc(maps.Values(q.tickets), func(a, b *ticket) int { return strings.Compare(a.ID, b.ID) })
	for _, h := range q.hands {
		h.unsent = nil
	}
	q.hands = nil
	q.waiting.Init()
	clear(q.tickets)
	return all
}
