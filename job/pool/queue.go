package pool

import (
	"container/list"
	"maps"
	"slices"
	"strings"

	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/source/balance"
	"lockstep/source/worker"
)

// ticket is a subtask from the source that has no result yet.
type ticket struct {
	runner.Subtask // with the source's attempt
	group          *prefixGroup
	holder         *workerLoad // nil while it waits
	lease          int         // the attempt that its holder knows
	sent           bool        // its holder has fetched it
	cancelled      bool        // by the source, which its holder is told
}

// prefixGroup is the tickets that have one key.
type prefixGroup struct {
	key           uint64
	size, waiting int
	homes         []*workerLoad // that have been dealt one, and so have its prefix cached
}

// workerLoad is what one worker holds.
type workerLoad struct {
	balance.Load
	unsent    []*ticket             // dealt, and not yet fetched
	cancel    func(...worker.Lease) // tells the worker, without waiting
	dismissed bool
}

func newWorkerLoad(slots, capacity int) workerLoad {
	return workerLoad{Load: balance.Load{Slots: slots, Capacity: capacity}}
}

// queue decides which worker runs which subtask. It has no clock, lock or I/O.
type queue struct {
	expected int  // workers to leave a share for, present or not
	scarce   bool // the source has no more, for now or for good

	workers []*workerLoad
	tickets map[string]*ticket
	waiting list.List // of *ticket, oldest first
	bytes   int       // of the waiting payloads
	groups  map[uint64]*prefixGroup
	leases  int // given so far
}

func newQueue(expected int) *queue {
	return &queue{expected: expected, tickets: map[string]*ticket{}, groups: map[uint64]*prefixGroup{}}
}

// add queues a subtask. With the key 0 it is related to no other.
func (q *queue) add(s runner.Subtask, key uint64) {
	g := q.groups[key]
	if g == nil {
		g = &prefixGroup{key: key}
		if key != 0 {
			q.groups[key] = g
		}
	}
	t := &ticket{Subtask: s, group: g}
	g.size++
	q.tickets[s.ID] = t
	q.waiting.PushBack(t)
	q.count(t, 1)
}

func (q *queue) count(t *ticket, waiting int) {
	t.group.waiting += waiting
	q.bytes += waiting * len(t.Payload)
}

// deal gives out waiting subtasks one at a time, each to the least loaded worker that will take one.
func (q *queue) deal() {
	if q.waiting.Len() == 0 {
		return
	}
	workers := max(q.expected, len(q.workers), 1)
	share := (len(q.tickets) + workers - 1) / workers
	loads := convert.All(q.workers, func(w *workerLoad) *balance.Load { return &w.Load })
	balance.Deal(loads, q.scarce, func(i int) int {
		w := q.workers[i]
		if w.Held >= share {
			return 0
		}
		next := q.pick(w)
		if next == nil {
			return 0
		}
		q.lease(q.waiting.Remove(next).(*ticket), w)
		return 1
	})
}

// lease gives w a ticket that has just left the waiting list. balance.Deal counts it as held.
func (q *queue) lease(t *ticket, w *workerLoad) {
	q.count(t, -1)
	q.leases++
	t.holder = w
	t.lease = q.leases
	w.unsent = append(w.unsent, t)
	if t.group.key != 0 && !slices.Contains(t.group.homes, w) {
		t.group.homes = append(t.group.homes, w)
	}
}

// pick finds the oldest subtask whose group lives with w or nowhere. Rather than leave
// a slot empty it splits another's group: the largest, over which a second prefill costs least.
func (q *queue) pick(w *workerLoad) *list.Element {
	var largest *list.Element
	most := 0
	for e := q.waiting.Front(); e != nil; e = e.Next() {
		g := e.Value.(*ticket).group
		if len(g.homes) == 0 || slices.Contains(g.homes, w) {
			return e
		}
		if g.waiting > most && w.Held < w.Slots {
			largest, most = e, g.waiting
		}
	}
	return largest
}

// leased returns the ticket that w holds under that lease, or nil.
func (q *queue) leased(w *workerLoad, id string, lease int) *ticket {
	if t := q.tickets[id]; t != nil && t.holder == w && t.sent && t.lease == lease {
		return t
	}
	return nil
}

// release takes a ticket from its holder, or off the waiting list.
func (q *queue) release(t *ticket) {
	if w := t.holder; w != nil {
		w.Held--
		w.unsent = slices.DeleteFunc(w.unsent, func(other *ticket) bool { return other == t })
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

// putBack ends a lease, and puts its subtask first on the waiting list.
func (q *queue) putBack(t *ticket) {
	q.release(t)
	q.waiting.PushFront(t)
	q.count(t, 1)
}

// remove forgets a ticket, and returns r as its result for the source.
func (q *queue) remove(t *ticket, r runner.Result) runner.Result {
	q.release(t)
	delete(q.tickets, t.ID)
	t.group.size--
	if t.group.size == 0 {
		delete(q.groups, t.group.key)
	}
	r.ID, r.Attempt = t.ID, t.Attempt
	return r
}

// dismiss deals no more to w, and takes back what it has not fetched.
func (q *queue) dismiss(w *workerLoad) {
	if w.dismissed {
		return
	}
	is := func(other *workerLoad) bool { return other == w }
	w.dismissed = true
	q.workers = slices.DeleteFunc(q.workers, is)
	for _, g := range q.groups {
		g.homes = slices.DeleteFunc(g.homes, is)
	}
	for len(w.unsent) > 0 {
		q.putBack(w.unsent[len(w.unsent)-1])
	}
}

// heldBy lists the tickets of w, oldest lease first.
func (q *queue) heldBy(w *workerLoad) (held []*ticket) {
	for _, t := range q.tickets {
		if t.holder == w {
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
	for _, w := range q.workers {
		w.unsent = nil
	}
	q.workers = nil
	q.waiting.Init()
	clear(q.tickets)
	return all
}
