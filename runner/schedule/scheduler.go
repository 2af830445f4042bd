// Package schedule decides what each forward pass computes: continuous
// batching, chunked prefill, paged KV with preemption, and the prefix cache.
//
// It has no clock, goroutine or I/O, and cannot fail. The same calls yield the
// same plans, so every rank runs its own Scheduler and they stay in step.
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
	Pages     int
	PageSize  int
	// Hopeful, unless it is 0, is how many sequences start in the hope that their pages will last. A
	// further one gains less than a preemption costs, so it waits until all could reach their MaxTokens.
	Hopeful int
	// Reserve is how many pages of finished sequences the prefix cache keeps before
	// it touches fresh ones. Keeping all would fill a host's memory with prompts that never return.
	Reserve int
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
	Running, Waiting  int // sequences
	PagesInUse, Pages int // of the KV cache; pages that only the prefix cache keeps are not in use
}

// Scheduler plans passes one ahead: Next, then Commit of the plan before, and so on.
type Scheduler struct {
	Counts
	// Started, if set, is called whenever a sequence of a request begins to run.
	Started func(key uint64)

	limits Limits
	emit   func(Event)
	pages  pages
	byKey  map[uint64]*family
	// Both lists have the highest priority first. Within one, running has the oldest first, and waiting the next.
	running, waiting []*sequence
	plans            [2]Plan
	turn             int
}

// New returns an idle Scheduler.
func New(l Limits, emit func(Event)) *Scheduler {
	return &Scheduler{limits: l, emit: emit, pages: newPages(l.Pages, l.Reserve), byKey: map[uint64]*family{}}
}

// Stats is the state after the last call.
func (s *Scheduler) Stats() Stats {
	return Stats{s.Counts, len(s.running), len(s.waiting), s.limits.Pages - s.pages.available(), s.limits.Pages}
}

// Add queues a request's sequences behind those of at least its priority.
func (s *Scheduler) Add(key uint64, r Request) {
	f := newFamily(key, r)
	s.byKey[key] = f
	members := make([]*sequence, len(f.members))
	for i := range members {
		members[i] = &f.members[i]
	}
	at := sort.Search(len(s.waiting), func(i int) bool { return s.waiting[i].Priority < r.Priority })
	s.waiting = slices.Insert(s.waiting, at, members...)
}

// Abort drops a request without a word. It may have ended already.
func (s *Scheduler) Abort(key uint64) {
	if f := s.byKey[key]; f != nil {
		s.waiting = slices.DeleteFunc(s.waiting, func(q *sequence) bool { return q.family == f })
		for i := range f.members {
			if q := &f.members[i]; !q.ended {
				s.stop(q)
				s.forget(q)
			}
		}
	}
}

// Drop is Abort for one choice of a request.
func (s *Scheduler) Drop(key uint64, choice int) {
	if f := s.byKey[key]; f != nil && !f.members[choice].ended {
		s.remove(&f.members[choice])
	}
}

// Busy reports whether any sequence has not ended.
func (s *Scheduler) Busy() bool { return len(s.byKey) > 0 }

// Held is the share of the running sequences that would sit the next pass out, because
// their Guides need the picks of the plan before. Committing that plan first frees them.
func (s *Scheduler) Held() float64 {
	held := 0
	for _, q := range s.running {
		if q.guide != nil && q.pending() {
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
	for i, admitting := 0, true; !s.full(p); {
		if admitting && len(s.waiting) > 0 && (i == len(s.running) || s.waiting[0].Priority > s.running[i].Priority) {
			admitting = s.admit(i)
			continue
		}
		if i == len(s.running) {
			break
		}
		q := s.running[i]
		if !q.exhausted() && (q.guide == nil || !q.pending()) {
			// Pages have run out, so nothing more is admitted.
			for ; s.pagesFor(q)-len(q.pages) > s.pages.available(); admitting = false {
				if s.preemptLast() == q {
					return p
				}
			}
			s.extend(p, q)
		}
		i++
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
		s.tell(q, Event{End: q.accept(picks[i].Token, d.Given), Pick: &picks[i], Alternatives: int(max(d.Logprobs, 0)), Scored: d.Given})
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
		s.remove(q)
	}
}

// admit ends the first waiting sequence, or makes it running[at], or reports that it must wait. It
// takes the places and pages of those from at on, which have a lower priority and no rows in this plan.
func (s *Scheduler) admit(at int) bool {
	q := s.waiting[0]
	if q.tokens == nil {
		if q.exhausted() {
			s.tell(q, Event{End: Length})
			return true
		}
		q.begin(s.limits.PageSize)
	}
	if q.pending() || q.exhausted() {
		return false // the draws that it was preempted with may yet end it
	}
	if s.pagesFor(q) > s.limits.Pages {
		s.tell(q, Event{End: NoRoom})
		return true
	}
	if at == len(s.running) && s.limits.Hopeful > 0 && at >= s.limits.Hopeful && !s.allCanFinish(q) {
		return false
	}
	for len(s.running) == s.limits.Sequences || !s.claimPrefix(q) {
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

// allCanFinish reports whether the free pages would take q and the running sequences to their MaxTokens.
func (s *Scheduler) allCanFinish(q *sequence) bool {
	growth := func(q *sequence) int { return s.pagesOf(len(q.prompt.Tokens)+q.prompt.MaxTokens) - len(q.pages) }
	left := s.pages.available() - growth(q)
	for _, other := range s.running {
		left -= growth(other)
	}
	return left >= 0
}

// claimPrefix gives q the cached pages that it starts with, if there is room for the rest of it.
func (s *Scheduler) claimPrefix(q *sequence) bool {
	// Running sequences are about to grow, and admitting one only to preempt it is waste.
	need := s.pagesFor(q) + (len(s.running)+1)/2
	// A row is computed if its logits are needed, as the last one's always are.
	reusable := len(q.tokens) - 1
	if q.scoring() {
		reusable = q.nextScore
	}
	for i := range reusable / s.limits.PageSize {
		id, ok := s.pages.byPrefix[q.prefix(i, s.limits.PageSize)]
		if !ok {
			break
		}
		q.pages = append(q.pages, id)
		if s.pages.all[id].users > 0 {
			need--
		}
	}
	if need > s.pages.available() {
		q.pages = q.pages[:0]
		return false
	}
	for _, id := range q.pages {
		s.pages.share(id)
	}
	q.named, q.planned = len(q.pages), len(q.pages)*s.limits.PageSize
	found := max(min(q.planned, len(q.prompt.Tokens))-q.counted, 0)
	q.cached, s.CachedTokens = q.cached+found, s.CachedTokens+found
	s.count(q, q.planned)
	return true
}

func (s *Scheduler) pagesFor(q *sequence) int { return s.pagesOf(q.length()) }

func (s *Scheduler) pagesOf(tokens int) int {
	return (tokens + s.limits.PageSize - 1) / s.limits.PageSize
}

// preemptLast queues the last running sequence ahead of all others of its priority, and returns it.
// Passes run in order, so its pages may be reused while the last one is still in flight.
func (s *Scheduler) preemptLast() *sequence {
	q := s.running[len(s.running)-1]
	s.stop(q)
	at := sort.Search(len(s.waiting), func(i int) bool { return s.waiting[i].Priority <= q.Priority })
	s.waiting = slices.Insert(s.waiting, at, q)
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
	s.pages.release(q.pages)
	q.pages = q.pages[:0]
	return true
}

// dequeue takes time in proportion to q's place in the queue, which is nearly always the first.
func (s *Scheduler) dequeue(q *sequence) {
	copy(s.waiting[1:], s.waiting[:slices.Index(s.waiting, q)])
	s.waiting[0], s.waiting = nil, s.waiting[1:]
}

// forget frees the memory of a sequence that is in neither list.
func (s *Scheduler) forget(q *sequence) {
	*q = sequence{family: q.family, ended: true}
	if q.alive--; q.alive == 0 {
		delete(s.byKey, q.key)
	}
}
