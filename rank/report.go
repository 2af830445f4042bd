package rank

import "lockstep/runner"

// report gives the source all that has ended since it last did, until all is settled or the collector has given up.
func (l *lead) report() {
	defer close(l.done)
	for last := false; !last; {
		select {
		case <-l.toSave:
		case <-l.collected:
			last = true
		}
		l.feeding.Lock()
		l.mu.Lock()
		ended := l.ended
		l.ended = nil
		l.mu.Unlock()
		l.feeding.Unlock()
		l.save(ended)
		if l.settle() {
			l.news.raise()
			return
		}
	}
}

func (l *lead) save(ended []*entry) {
	if len(ended) == 0 {
		return
	}
	results := make([]runner.Result, len(ended))
	for i, e := range ended {
		results[i] = e.result
	}
	// A source that has failed is still told of the rest, but the first error is the one to tell.
	since := l.observer.Now()
	if err := l.source.Report(results); err == nil {
		l.observer.Reported(results)
	} else if l.err == nil {
		l.err = err
		l.g.Abort(err)
	}
	l.observer.Spent(Report, since)

	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range ended {
		if l.byID[e.ID] == e { // else it has been fetched again
			delete(l.byID, e.ID)
		}
		l.unsaved -= len(e.result.Output)
		if e.HasFiles() {
			e.lane.taken--
		}
	}
	l.owed -= len(ended)
	for _, ln := range l.lanes {
		ln.room.raise()
	}
}

// settle reports whether the loop has done all that it had to.
func (l *lead) settle() bool {
	select {
	case <-l.fetched:
	default:
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.settled = l.owed == 0 && l.g.Err() == nil
	return l.settled
}
