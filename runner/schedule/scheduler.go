package schedule

import (
	"slices"
	"sort"

	"lockstep/device"
)

// Limits bounds a Scheduler's plans.
type Limits struct {
	Sequences int // running at once
	Rows      int // in a batch
	Draws     int // in a batch
	PageSize  int
	// Groups has from 1 to device.MaxCacheGroups entries. A Span has a list of pages for each, in this order.
	Groups []CacheGroup
	// AvoidPreemption has a sequence wait until the cache is expected to hold it and the running ones at their peak.
	// Otherwise it starts as soon as its prompt fits.
	AvoidPreemption bool
	// Reserve is how many pages that no sequence holds the prefix cache keeps in each group
	// before it touches fresh ones. Keeping all would fill a host's memory with prompts that never return.
	Reserve int
	// Stateful says that each sequence has recurrent state, so that a Span names slots.
	Stateful bool
	// Snapshots is how many slots there are beside one for each of Sequences. With none, a stateful model reuses no prefix.
	Snapshots int
}

// Slots is the number of slots of recurrent state that plans name.
func (l Limits) Slots() int {
	if !l.Stateful {
		return 0
	}
	return l.Sequences + l.Snapshots
}

// Counts is the work since the start.
type Counts struct {
	PromptTokens int // computed or found in the cache, each once, however many samples follow it
	CachedTokens int // those of PromptTokens that were found
	OutputTokens int
	Preemptions  int
}

// Stats is the work since the start, and the present load.
type Stats struct {
	Counts
	Running, Waiting int // sequences
	// These are of the cache group that is nearest to running out. Pages that only the prefix cache keeps are not in use.
	PagesInUse, Pages int
}

// Scheduler plans passes one ahead: Next, then Commit of the plan before, and so on.
type Scheduler struct {
	Counts
	// Started, if set, is called whenever a sequence of a request begins to run.
	Started func(key uint64)

	limits Limits
	emit   func(Event)
	cache  allocator
	byKey  map[uint64]*requestGroup
	// Both lists have the highest priority first. Within one, running has the oldest first, and waiting the next.
	running, waiting []*sequence
	plans            [2]Plan
	turn             int
	// passed is how many leading sequences of waiting the plan in hand has passed over, because each awaits a snapshot.
	passed int
	forecast
}

// New returns an idle Scheduler.
func New(l Limits, emit func(Event)) *Scheduler {
	return &Scheduler{limits: l, emit: emit, cache: newAllocator(l), byKey: map[uint64]*requestGroup{}, forecast: newForecast(l)}
}

// Stats is the state after the last call.
func (s *Scheduler) Stats() Stats {
	stats := Stats{Counts: s.Counts, Running: len(s.running), Waiting: len(s.waiting)}
	stats.PagesInUse, stats.Pages = s.cache.usage()
	return stats
}

// Add queues a request's sequences behind those of at least its priority.
func (s *Scheduler) Add(key uint64, r Request) {
	// Neither recurrent state nor a window that has slid can go back.
	g := newRequestGroup(key, r, s.cache.states == nil && !s.cache.hasWindow)
	s.byKey[key] = g
	members := make([]*sequence, len(g.members))
	for i := range members {
		members[i] = &g.members[i]
	}
	at := sort.Search(len(s.waiting), func(i int) bool { return s.waiting[i].Priority < r.Priority })
	s.waiting = slices.Insert(s.waiting, at, members...)
	if s.cache.states != nil {
		s.cache.states.add(members)
	}
}

// Abort drops a request, and emits no event for it. It may have ended already.
func (s *Scheduler) Abort(key uint64) {
	if g := s.byKey[key]; g != nil {
		s.waiting = slices.DeleteFunc(s.waiting, func(q *sequence) bool { return q.requestGroup == g })
		for i := range g.members {
			if q := &g.members[i]; !q.ended {
				s.stop(q)
				s.forget(q)
			}
		}
	}
}

// Drop is Abort for one choice of a request.
func (s *Scheduler) Drop(key uint64, choice int) {
	if g := s.byKey[key]; g != nil && !g.members[choice].ended {
		s.remove(&g.members[choice])
	}
}

// Busy reports whether any sequence has not ended.
func (s *Scheduler) Busy() bool { return len(s.byKey) > 0 }

// Held is the share of the running sequences that would sit the next pass out, because
// their Guides need the picks of the plan before. Committing that plan first frees them.
func (s *Scheduler) Held() float64 {
	held := 0
	for _, q := range s.running {
		if q.awaitsMask() {
			held++
		}
	}
	return float64(held) / float64(max(len(s.running), 1))
}

// Next plans a pass, which may be empty. Only the plan before it may be uncommitted.
//
// It serves sequences by priority, and within one the running before the waiting. A waiting
// one starts only after the rows of those before it, so a prefix that they share is computed once.
func (s *Scheduler) Next() *Plan {
	s.turn ^= 1
	p := &s.plans[s.turn]
	p.reset()
	// Passes run in order, so this one may overwrite pages that the one in flight still reads.
	if s.cache.hasWindow {
		for _, q := range s.running {
			s.cache.slide(q)
		}
	}
	if s.cache.states != nil {
		s.cache.states.newPlan()
	}
	s.passed = 0
	s.newPlan(s.cache.groups[0].Pages)
	admitting := true
	for i := 0; !s.full(p); {
		if admitting && s.passed < len(s.waiting) && (i == len(s.running) || s.waiting[s.passed].Priority > s.running[i].Priority) {
			admitting = s.admit(i)
			continue
		}
		if i == len(s.running) {
			break
		}
		q := s.running[i]
		i++
		if q.exhausted() || q.awaitsMask() {
			continue
		}
		// Once pages have run out, nothing more is admitted.
		for !s.cache.canGrow(q) {
			admitting = false
			if s.preemptLast() == q {
				return p
			}
		}
		if starved := s.extend(p, q); starved {
			admitting = false
		}
	}
	return p
}

// Commit takes the picks of a plan's Draws. A pick for a sequence that has ended is dropped.
func (s *Scheduler) Commit(p *Plan, picks []device.Pick) {
	for i, q := range p.owners {
		if q.ended {
			continue
		}
		d := &p.Draws[i]
		if !d.Given {
			s.OutputTokens++
		}
		end := q.accept(picks[i].Token, d.Given)
		s.tell(q, Event{End: end, Pick: &picks[i], Alternatives: int(max(d.Logprobs, 0)), Scored: d.Given})
	}
}

// tell emits an event of q, and removes q if that is its end.
func (s *Scheduler) tell(q *sequence, e Event) {
	e.Key, e.Choice, e.Cached = q.key, q.choice, q.cached
	s.emit(e)
	if e.End == Length {
		s.count(q, len(q.prompt.Tokens)) // a prompt that nothing follows is not computed to its end
	}
	if e.End != NotEnded {
		if s.limits.AvoidPreemption && q.drawn > 0 {
			s.remember(q)
		}
		s.remove(q)
	}
}

// admit ends the next waiting sequence, passes over it, or makes it running[at], or else reports that it must wait.
// It takes the places and pages of those from at on, which have a lower priority and no rows in this plan.
func (s *Scheduler) admit(at int) bool {
	q := s.waiting[s.passed]
	if q.tokens == nil {
		if q.exhausted() {
			s.tell(q, Event{End: Length})
			return true
		}
		q.begin(&s.cache)
		q.quantile = s.nextQuantile()
	}
	if q.pending() || q.exhausted() {
		return false // the draws that it was preempted with may yet end it
	}
	if !s.cache.fitsAlone(q) {
		s.tell(q, Event{End: NoRoom})
		return true
	}
	if s.limits.AvoidPreemption && at == len(s.running) && at > 0 && at < s.limits.Sequences && !s.mayStart(q) {
		return false
	}
	// A sequence that is passed over keeps a place, in which it starts while its snapshot is fresh.
	if len(s.running)+s.passed < s.limits.Sequences && s.cache.awaitsSnapshot(q, s.running[:at]) {
		s.passed++
		return true
	}
	for len(s.running)+s.passed == s.limits.Sequences || !s.claimPrefix(q) {
		if at == len(s.running) {
			return false
		}
		s.preemptLast()
	}
	s.dequeue(q)
	s.running = slices.Insert(s.running, at, q)
	if s.Started != nil {
		s.Started(q.key)
	}
	return true
}

// claimPrefix gives q the cached pages that it starts with, if there is room for the rest of it.
func (s *Scheduler) claimPrefix(q *sequence) bool {
	// Running sequences are about to grow, and admitting one only to preempt it is waste.
	spare := (len(s.running) + 1) / 2
	cached, ok := s.cache.start(q, spare)
	if !ok {
		return false
	}
	q.planned = cached
	found := max(min(cached, len(q.prompt.Tokens))-q.counted, 0)
	q.cached += found
	s.CachedTokens += found
	s.count(q, cached)
	return true
}

// preemptLast queues the last running sequence ahead of all others of its priority, and returns it.
// Passes run in order, so its pages may be reused while the last one is still in flight.
func (s *Scheduler) preemptLast() *sequence {
	q := s.running[len(s.running)-1]
	s.stop(q)
	at := sort.Search(len(s.waiting), func(i int) bool { return s.waiting[i].Priority <= q.Priority })
	s.waiting = slices.Insert(s.waiting, at, q)
	if s.cache.states != nil {
		s.cache.states.ask(q)
	}
	s.Preemptions++
	return q
}

func (s *Scheduler) remove(q *sequence) {
	if !s.stop(q) {
		s.dequeue(q)
	}
	s.forget(q)
}

// stop takes q's place and pages, and reports whether it was running.
func (s *Scheduler) stop(q *sequence) bool {
	i := slices.Index(s.running, q)
	if i < 0 {
		return false
	}
	s.running = slices.Delete(s.running, i, i+1)
	s.cache.release(q)
	return true
}

// dequeue takes time in proportion to q's place in the queue, which is nearly always the first.
func (s *Scheduler) dequeue(q *sequence) {
	copy(s.waiting[1:], s.waiting[:slices.Index(s.waiting, q)])
	s.waiting[0] = nil
	s.waiting = s.waiting[1:]
}

// forget frees the memory of a sequence that is in neither list.
func (s *Scheduler) forget(q *sequence) {
	if s.cache.states != nil {
		s.cache.states.withdraw(q)
	}
	*q = sequence{requestGroup: q.requestGroup, ended: true}
	q.alive--
	if q.alive == 0 {
		delete(s.byKey, q.key)
	}
}
