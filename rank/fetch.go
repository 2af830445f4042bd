package rank

import (
	"context"
	"errors"
	"io"
	"sync"

	"lockstep/runner"
)

// Fetching stops while this much waits to be reported.
const (
	mostUnsavedResults = 4096
	mostUnsavedBytes   = 64 << 20
)

// lane is one way to fetch subtasks, with room for the runner's capacity.
type lane struct {
	fetch    func(ctx context.Context, limit int) ([]runner.Subtask, error)
	taken    int // of its room, under the lead's lock
	room     signal
	unopened chan []*entry
}

func (l *lead) startLanes(ctx context.Context, stopFetching func()) {
	l.lanes = []*lane{{fetch: l.source.Fetch}}
	if urgent, ok := l.source.(UrgentSource); ok {
		l.lanes = append(l.lanes, &lane{fetch: urgent.FetchUrgent})
	}
	var fetchers sync.WaitGroup
	for i, ln := range l.lanes {
		ln.room, ln.unopened = make(signal, 1), make(chan []*entry, l.r.Capacity())
		if _, concurrent := l.r.(runner.ConcurrentOpener); concurrent {
			go l.openOvertaking(ln)
		} else {
			go l.openInTurn(ln)
		}
		fetchers.Go(func() {
			l.fetch(ctx, ln)
			if i == 0 {
				stopFetching()
			}
		})
	}
	go func() {
		fetchers.Wait()
		close(l.fetched)
		l.toSave.raise()
	}()
}

func (l *lead) fetch(ctx context.Context, ln *lane) {
	defer close(ln.unopened)
	for ctx.Err() == nil {
		room := l.room(ln)
		if room <= 0 {
			select {
			case <-ln.room:
			case <-ctx.Done():
			}
			continue
		}
		since := l.observer.Now()
		subtasks, err := ln.fetch(ctx, room)
		if len(subtasks) > 0 {
			if ln == l.lanes[0] { // the other waits at the same time
				l.observer.Spent(Fetch, since)
			}
			select {
			case ln.unopened <- l.hold(ln, subtasks):
			case <-l.g.Done():
			}
		}
		if err != nil {
			if !errors.Is(err, io.EOF) && ctx.Err() == nil {
				l.g.Abort(err)
			}
			return
		}
	}
}

func (l *lead) room(ln *lane) int {
	l.feeding.Lock()
	defer l.feeding.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.owed-len(l.held) >= mostUnsavedResults || l.unsaved >= mostUnsavedBytes {
		return 0
	}
	return l.r.Capacity() - ln.taken
}

// hold takes charge of subtasks, and returns those that have not been cancelled already.
func (l *lead) hold(ln *lane, subtasks []runner.Subtask) []*entry {
	entries := make([]*entry, 0, len(subtasks))
	l.mu.Lock()
	defer l.mu.Unlock()
	ln.taken, l.owed = ln.taken+len(subtasks), l.owed+len(subtasks)
	l.observer.Fetched(len(subtasks))
	times := Milestones{Fetched: l.observer.Now()}
	for _, s := range subtasks {
		l.lastKey++
		e := &entry{Subtask: s, key: l.lastKey, lane: ln, times: times}
		l.byID[s.ID] = e
		if l.cancelledEarly(s.ID) {
			l.finish(e, nil, runner.Cancelled)
		} else {
			l.held[e.key], entries = e, append(entries, e)
		}
	}
	return entries
}
