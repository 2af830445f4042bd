package rank

import (
	"context"
	"time"

	"lockstep/runner"
)

// A lane opens its subtasks one after another, which keeps their order. If the runner allows it,
// an Open that outlasts slowOpen is left to finish beside the later ones, up to maxOpens at once.
const (
	slowOpen = 50 * time.Millisecond
	maxOpens = 4
)

// opened is a subtask that is ready for the ranks.
type opened struct {
	*entry
	work      []byte
	collector runner.Collector
}

// openInTurn opens a lane's subtasks for a runner that takes one at a time.
func (l *lead) openInTurn(ln *lane) {
	var ready []opened
	for entries := range ln.unopened {
		for _, e := range entries {
			l.opening.Lock()
			ready = l.open(ready, e)
			l.opening.Unlock()
			if l.blocking == nil {
				ready = l.offer(ready)
			}
		}
		ready = l.offer(ready)
	}
}

// openOvertaking opens a lane's subtasks for a runner.ConcurrentOpener.
func (l *lead) openOvertaking(ln *lane) {
	queue, slots := make(chan *entry, cap(ln.unopened)), make(chan struct{}, maxOpens)
	defer close(queue)
	go l.drain(queue, slots)
	for entries := range ln.unopened {
		for _, e := range entries {
			queue <- e
		}
	}
}

// drain opens what is in the queue until one Open is slow. Another drain then takes over the queue.
func (l *lead) drain(queue <-chan *entry, slots chan struct{}) {
	slots <- struct{}{}
	defer func() { <-slots }()
	var ready []opened
	for e := range queue {
		takeOver := time.AfterFunc(slowOpen, func() { l.drain(queue, slots) })
		ready = l.offer(l.open(ready, e))
		if !takeOver.Stop() {
			return
		}
	}
}

// open adds a subtask to ready, unless it is refused or no longer wanted.
func (l *lead) open(ready []opened, e *entry) []opened {
	ctx, stop := context.WithCancel(context.Background())
	defer stop()
	l.mu.Lock()
	wanted := l.held[e.key] != nil
	e.stopOpening = stop
	l.mu.Unlock()
	if !wanted || l.g.Err() != nil {
		return ready
	}

	since := l.observer.Now()
	work, collector, failure := l.r.Open(e.WithContext(ctx))
	l.observer.Spent(Prepare, since)
	if failure != nil {
		l.end(e.key, nil, failure)
		return ready
	}
	return append(ready, opened{e, work, collector})
}

// offer puts subtasks in the next plan, and returns the list emptied.
func (l *lead) offer(ready []opened) []opened {
	if len(ready) == 0 {
		return ready
	}
	l.mu.Lock()
	for _, o := range ready {
		if l.held[o.key] != nil { // else it was cancelled meanwhile
			o.entry.collector, o.Payload = o.collector, nil
			l.work.add(o.key, o.work)
			if !l.queues {
				l.start(o.entry)
			}
		}
	}
	l.mu.Unlock()
	l.news.raise()
	clear(ready)
	return ready[:0]
}
