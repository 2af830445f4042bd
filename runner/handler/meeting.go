package handler

import (
	"cmp"
	"slices"
	"time"
)

const (
	// roundTime is the longest that a rank listens to its copy before it hears from the other ranks.
	roundTime = 50 * time.Millisecond
	// tickTime is how long quick batches share a tick, and so the cost of storing their results.
	// Behind a long queue, where a result has waited far longer already, it is tickShare for each subtask, up to longTick.
	tickTime, tickShare, longTick = 4 * time.Millisecond, 30 * time.Microsecond, 30 * time.Millisecond
	// A gap between rounds that is longer than suspension is the job's, and does not count towards a timeout.
	suspension = 10 * time.Second
	// strandedAfter is how long a copy may go on with a batch that has failed on another rank.
	strandedAfter = 5 * time.Second
)

// ending is how a meeting ended.
type ending uint8

const (
	open     ending = iota
	together        // all copies said the same kind of thing
	fallen          // one is gone, or failed to start
	apart           // they said different kinds of things, or some failed and the rest said nothing
	late            // the deadline passed
	ignored         // the batch was cancelled, and they went on
)

// In each round a rank gives a word: a kind in its low byte, the lead's ending in the next, and these flags.
const (
	endingShift = 8
	hasLine     = 1 << 16 // it will announce its copy's message
	hasProgress = 1 << 17 // rank 0 will announce its copy's progress
	endsTick    = 1 << 18 // the lead wants the ranks back in their loop
	handsBack   = 1 << 19 // the lead has found that subtasks wait too long
	hasFinished = 1 << 20 // rank 0 will announce the results that its copy had put off
	overlaps    = 1 << 21 // its copy's message has Overlap
	putsOff     = 1 << 22 // likewise Later
	repeats     = 1 << 23 // likewise Repeats
)

// meeting is what the ranks know of their copies' answers to one request. All know the same.
type meeting struct {
	said    []message // by rank
	culprit int       // the first rank whose copy is gone, or else the first whose copy failed; or -1

	words    []uint64
	progress []byte // the latest, which rank 0 has yet to announce

	// Only the lead heeds these.
	deadline, failedAt, cancelledAt, lookedAt time.Time
}

func newMeeting(ranks int) meeting {
	return meeting{said: make([]message, ranks), words: make([]uint64, ranks)}
}

// silent is the first rank whose copy has said nothing.
func (m *meeting) silent() int {
	return slices.IndexFunc(m.said, func(said message) bool { return said.kind == silence })
}

// convene begins a meeting.
func (m *meeting) convene() {
	clear(m.said)
	m.culprit, m.lookedAt = -1, time.Now()
}

// round has each rank listen to its copy for a while, and then tell the others. No rank
// waits for good, since a copy that waits for a dead one in a collective would never answer.
// A meeting stays open until every copy has answered, or it is no use to wait.
func (r *Runner) round(tickEnds time.Time) (ending, error) {
	var word uint64
	if own := &r.said[r.g.Rank()]; own.kind == silence {
		var err error
		if *own, err = r.listen(roundTime); err != nil {
			return open, err
		}
		word = uint64(own.kind) | flag(own.Overlap, overlaps) | flag(own.Later, putsOff) | flag(own.Repeats, repeats)
		if own.isNews(r.g.Rank()) {
			word |= hasLine
		}
	} else if r.g.Rank() == 0 && r.behind != nil && own.kind == check {
		// The batch before need not wait for the other ranks' checks.
		m, err := r.listen(time.Millisecond)
		if err != nil {
			return open, err
		}
		if m.kind != silence {
			*own, word = lost(cmp.Or(m.Error, "it did not wait for the answer to its check")), uint64(gone)|hasLine
		}
	}
	if r.progress != nil {
		word |= hasProgress
	}
	word |= flag(r.finished.kind == finished, hasFinished)
	if r.leads() {
		now := time.Now()
		word |= uint64(r.overdue(now)) << endingShift
		if now.After(tickEnds) {
			word |= endsTick
		}
		if r.heldTooLong(now) {
			word |= handsBack
		}
	}
	if err := r.g.Exchange(word, r.words); err != nil {
		return open, err
	}
	if err := r.share(); err != nil {
		return open, err
	}
	how := r.judge(r.batch == nil)
	// Checks do not stop the clock.
	if overdue := ending(r.leadsWord() >> endingShift); overdue != open && (how == open || how == together && r.said[0].kind == check) {
		return overdue, nil
	}
	return how, nil
}

func flag(set bool, bit uint64) uint64 {
	if set {
		return bit
	}
	return 0
}

func (m *meeting) leadsWord() uint64 { return m.words[len(m.words)-1] }

// listen returns what this rank's copy says within wait.
func (r *Runner) listen(wait time.Duration) (message, error) {
	items := len(r.batch)
	if r.batch == nil {
		items = starting
	}
	for until := time.Now().Add(wait); ; {
		m := r.child.receive(items, until)
		if why := r.misfit(m); why != "" {
			return lost(why), nil
		}
		switch {
		case !m.isAside():
			return m, nil
		case m.kind == finished:
			r.finished = m
			return message{}, nil
		case m.kind == progress && r.g.Rank() == 0:
			r.progress = slices.Concat([]byte(`{"progress":`), m.Progress, []byte("}"))
		case m.kind == modules && r.o.Modules != nil:
			if err := r.o.Modules.add(m.Files); err != nil {
				return message{}, BrokenError{error: err}
			}
		}
		if time.Now().After(until) {
			return message{}, nil
		}
	}
}

// overdue says how the meeting must end because time has run out, or open if it has not.
// Only the lead calls it, and tells the other ranks.
func (r *Runner) overdue(now time.Time) ending {
	if gap := now.Sub(r.lookedAt); gap > suspension {
		r.deadline = r.deadline.Add(gap)
	}
	r.lookedAt = now
	switch {
	case r.behind != nil && !now.After(r.deadline):
		// Rank 0 answers only after the batch before, which a restart would lose. So the shorter waits start then.
		if r.failedAt = now; !r.cancelledAt.IsZero() {
			r.cancelledAt = now
		}
		return open
	case r.culprit >= 0 && now.Sub(r.failedAt) > min(strandedAfter, r.o.Grace):
		return apart
	case r.culprit >= 0:
		return open
	case !r.cancelledAt.IsZero() && now.Sub(r.cancelledAt) > r.o.Grace:
		return ignored
	case now.After(r.deadline):
		return late
	}
	return open
}

// share passes on what the words of a round promise.
func (r *Runner) share() (err error) {
	if r.words[0]&hasProgress != 0 {
		if r.progress, err = r.g.Announce(r.progress, 0); err != nil {
			return err
		}
		for _, it := range r.batch {
			if r.tell != nil && !it.dropped {
				r.tell(it.key, r.progress)
			}
		}
		r.progress = nil
	}
	if r.words[0]&hasFinished != 0 {
		if err := r.hearFinished(); err != nil {
			return err
		}
	}
	for rank, word := range r.words {
		if kind(word) != silence {
			if err := r.hear(rank, word); err != nil {
				return err
			}
		}
	}
	return nil
}

// hear takes in what one rank's copy has just said.
func (r *Runner) hear(rank int, word uint64) error {
	m := &r.said[rank]
	if word&hasLine != 0 {
		line, err := r.g.Announce(m.line, rank)
		if err == nil && rank != r.g.Rank() {
			err = decode(line, m)
		}
		if err != nil {
			return err
		}
	}
	m.kind, m.Overlap, m.Later, m.Repeats = kind(word), word&overlaps != 0, word&putsOff != 0, word&repeats != 0
	dropFailed(r.batch, m.Items, rank)
	if m.kind == failed && r.culprit < 0 || m.kind == gone && (r.culprit < 0 || r.said[r.culprit].kind != gone) {
		r.culprit, r.failedAt = rank, time.Now()
	}
	return nil
}

// dropFailed marks the items for which a rank's copy has named an error.
func dropFailed(batch []*item, outcomes []outcome, rank int) {
	for i, o := range outcomes {
		if it := batch[i]; o.Error != nil && !it.dropped {
			it.failure, it.dropped = reported(rank, *o.Error, o.Invalid), true
		}
	}
}

func (m *meeting) judge(loading bool) ending {
	switch {
	case m.culprit >= 0 && (loading || m.said[m.culprit].kind == gone):
		return fallen
	case m.silent() >= 0:
		return open
	// Copies that failed differently may have stopped at different collectives.
	case slices.ContainsFunc(m.said, func(s message) bool {
		return s.kind != m.said[0].kind || s.kind == failed && s.Error != m.said[0].Error
	}):
		return apart
	}
	return together
}
