package schedule

import (
	"math"
	"slices"

	"lockstep/device"
)

// states gives sequences their slots of recurrent state, and decides where they leave snapshots.
//
// A snapshot is a slot that holds the state at the end of a page, and that the pool finds by its prefix.
// Between plans a running sequence holds at most one slot: its own, or the snapshot that it goes on from.
// There are snapshots only if there are more slots than running sequences, so a plan's first span always gets one.
type states struct {
	pool
	pageSize  int
	snapshots bool // may be kept
	keep      int  // idle snapshots worth keeping before fresh memory is touched, unless they are asked for
	// asked counts, for each prefix, the waiting sequences that could start after it.
	asked map[prefix]int
	// These are the snapshots that the latest plan writes and reads. No other span of it may read
	// the first, or overwrite the second.
	written, read []int32
}

// sequenceState is what states knows of one sequence.
type sequenceState struct {
	stem []prefix // of each page before the prompt's last token; the prompt's samples share it
	asks int      // leading entries of stem that states.asked counts

	slot    int32 // holds the state before sequence.planned, unless that is 0
	holding holding
}

// holding is what kind of slot a sequence holds.
type holding uint8

const (
	noSlot holding = iota
	ownSlot
	snapshotSlot
)

// never is a position that no sequence reaches.
const never = math.MaxInt

func newStates(l Limits) *states {
	keep := l.Snapshots
	if l.Reserve >= l.Groups[0].Pages {
		keep = l.Slots() // as for pages, fresh memory is not worth sparing
	}
	return &states{pool: newPool(l.Slots(), l.Slots()), pageSize: l.PageSize, snapshots: l.Snapshots > 0, keep: keep, asked: map[prefix]int{}}
}

// add notes the prompts of new sequences, which wait.
func (s *states) add(members []*sequence) {
	if !s.snapshots {
		return
	}
	for i, q := range members {
		if i > 0 && q.prompt == members[i-1].prompt {
			q.state.stem = members[i-1].state.stem
		} else {
			q.state.stem = extendPrefixes(nil, q.prompt.Tokens, (len(q.prompt.Tokens)-1)/s.pageSize, s.pageSize)
		}
		s.ask(q)
	}
}

// ask tells running sequences which prefixes q, which waits, could skip. Rows that it must score are not among them.
func (s *states) ask(q *sequence) {
	q.state.asks = min(len(q.state.stem), q.nextScore/s.pageSize)
	for _, pre := range q.state.stem[:q.state.asks] {
		s.asked[pre]++
	}
}

// withdraw undoes ask, if q has asked.
func (s *states) withdraw(q *sequence) {
	for _, pre := range q.state.stem[:q.state.asks] {
		s.asked[pre]--
		if s.asked[pre] == 0 {
			delete(s.asked, pre)
		}
	}
	q.state.asks = 0
}

// has reports whether there is a snapshot after that many of q's pages.
func (s *states) has(q *sequence, pages int) bool {
	_, found := s.byPrefix[q.prefix(pages-1, s.pageSize)]
	return found
}

// leads reports whether the running sequence has yet to compute a page that q asks for, beyond q's first hit pages.
// It will then leave a snapshot that is worth waiting for.
func (s *states) leads(running, q *sequence, hit int) bool {
	n := max(hit, running.planned/s.pageSize)
	return n < q.state.asks && n < len(running.state.stem) && running.state.stem[n] == q.state.stem[n]
}

// start has q go on from the snapshot after that many pages, or from nothing.
func (s *states) start(q *sequence, pages int) {
	s.withdraw(q)
	if pages > 0 {
		q.state.slot, q.state.holding = s.byPrefix[q.prefix(pages-1, s.pageSize)], snapshotSlot
		s.share(q.state.slot)
	}
}

// stop takes back q's slot.
func (s *states) stop(q *sequence) {
	if q.state.holding != noSlot {
		s.release(q.state.slot)
		q.state.holding = noSlot
	}
}

// newPlan lets go of the snapshots that the plan before read. Passes run in order, so this one may overwrite them.
func (s *states) newPlan() {
	for _, id := range s.read {
		s.release(id)
	}
	s.written, s.read = s.written[:0], s.read[:0]
}

// ready reports whether q can have a span in this plan.
func (s *states) ready(q *sequence) bool {
	switch {
	case q.state.holding == ownSlot:
		return true
	case q.state.holding == snapshotSlot && slices.Contains(s.written, q.state.slot), s.available() == 0:
		return false
	}
	// Rather than evict what a waiting sequence needs, wait for the snapshots that this plan reads.
	return !s.evicts() || len(s.read) == 0 || s.askers(s.leastAsked()) == 0
}

// askers is how many waiting sequences could start after a snapshot.
func (s *states) askers(id int32) int { return s.asked[s.all[id].prefix] }

// leastAsked is the oldest of the idle snapshots with the fewest askers.
func (s *states) leastAsked() int32 {
	least := s.idle.oldest
	for id := least; id != none && s.askers(least) > 0; id = s.all[id].newer {
		if s.askers(id) < s.askers(least) {
			least = id
		}
	}
	return least
}

// nextSnapshot is the first position after q.planned, up to end, at which q should leave a snapshot, or never.
func (s *states) nextSnapshot(q *sequence, end int) int {
	for pages := q.planned/s.pageSize + 1; s.snapshots && pages*s.pageSize <= end; pages++ {
		if s.parts(q, pages) && !s.has(q, pages) {
			return pages * s.pageSize
		}
	}
	return never
}

// parts reports whether another prompt parts ways with q after that many pages:
// one that came before, one that waits, or one that q's request expects.
func (s *states) parts(q *sequence, pages int) bool {
	stem := q.state.stem
	switch {
	case pages == q.table.branch:
		return true
	case pages > len(stem):
		return false
	case pages == q.prompt.Shared/s.pageSize:
		return true
	case pages == len(stem):
		return s.asked[stem[pages-1]] > 0
	}
	return s.asked[stem[pages-1]] > s.asked[stem[pages]]
}

// step returns the slots of the next span of q, which is ready.
func (s *states) step(q *sequence) device.Slots {
	t := &q.state
	if t.holding == ownSlot {
		return device.Slots{From: t.slot, To: t.slot}
	}
	if len(s.free) == 0 && s.idle.count > 0 {
		if id := s.leastAsked(); s.evicts() || s.idle.count > s.keep && s.askers(id) == 0 {
			s.drop(id)
		}
	}
	own := s.take()
	slots := device.Slots{From: own, To: own}
	if t.holding == snapshotSlot {
		slots.From = t.slot
		s.read = append(s.read, t.slot)
	}
	t.slot, t.holding = own, ownSlot
	return slots
}

// snapshot makes a snapshot of q's own slot, whose span in this plan ends where nextSnapshot said.
func (s *states) snapshot(q *sequence) {
	s.publish(q.state.slot, q.prefix(q.planned/s.pageSize-1, s.pageSize))
	s.written = append(s.written, q.state.slot)
	q.state.holding = snapshotSlot
}
