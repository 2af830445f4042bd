package dispatch

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"sync"

	"lockstep/internal/wake"
	"lockstep/service/store"
	"lockstep/source/worker"
)

// Interactive is the priority of a Call. Other tasks should stay below it.
const Interactive = store.MaxPriority

// mostProgressBytes bounds a partial result that is kept as progress, since heartbeats carry it.
const mostProgressBytes = 4 << 10

// ErrStreamBroken ends a Call whose partial results so far cannot be continued.
var ErrStreamBroken = errors.New("the stream was cut, because its worker or that worker's server failed; send the request again")

// Call runs a task of one stage ahead of all others, and returns it once it has ended, well or not.
// If partial is not nil, it gets each partial result once, in order, on the caller's goroutine.
// The task is cancelled if ctx ends, partial fails, or the stream breaks. It is not kept.
func (d *Dispatcher) Call(ctx context.Context, task store.Submission, partial func(data []byte) error) (ended store.Task, err error) {
	in := &inbox{arrived: wake.New()}
	task.Priority = Interactive
	if partial != nil {
		var stop func()
		task.Listener, stop = d.store.Listen(in.add)
		defer stop()
	}
	ids, err := d.store.Submit(d.open, task) // not under ctx, which could leave a task that nobody knows
	if err != nil {
		return ended, err
	}
	defer func() {
		forget := func() { _ = d.store.Forget(d.open, ids[0]) } // else a prune deletes it, once it has run
		if err != nil {
			forget()
		} else {
			go forget() // the answer need not wait for another commit
		}
	}()

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var tasks []store.Task
	waited := make(chan error, 1)
	go func() {
		var err error
		tasks, err = d.store.Wait(ctx, ids...)
		waited <- err
	}()
	var s stream
	for waiting := true; waiting && err == nil; {
		select {
		case <-in.arrived:
		case err = <-waited:
			waiting = false
		}
		if err == nil {
			err = s.pass(in.take(), partial)
		}
	}
	switch {
	case err != nil:
		return ended, err
	case partial != nil && tasks[0].Status == store.Succeeded && !s.whole(tasks[0].Stages[0].Attempt):
		return ended, ErrStreamBroken
	}
	return tasks[0], nil
}

// inbox holds partial results for a caller that may be slow. A response's size bounds it.
type inbox struct {
	arrived wake.Signal

	mu       sync.Mutex
	partials []store.Partial
}

func (in *inbox) add(p store.Partial) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.partials = append(in.partials, p)
	in.arrived.Raise()
}

func (in *inbox) take() (partials []store.Partial) {
	in.mu.Lock()
	defer in.mu.Unlock()
	partials, in.partials = in.partials, nil
	return partials
}

// stream drops the partial results that a worker has sent twice, and notices those that are
// lost. It follows the first attempt to send any, since another might say something else.
type stream struct {
	attempt int
	next    uint64
	closed  bool
}

func (s *stream) pass(partials []store.Partial, to func([]byte) error) error {
	for _, p := range partials {
		sequence, n := binary.Uvarint(p.Data)
		if s.next == 0 {
			s.attempt = max(s.attempt, p.Attempt)
		}
		switch {
		case p.Attempt < s.attempt, p.Attempt == s.attempt && sequence < s.next:
			continue
		case p.Attempt > s.attempt, sequence > s.next, n <= 0:
			return ErrStreamBroken
		}
		s.next++
		if s.closed = len(p.Data) == n; !s.closed {
			if err := to(p.Data[n:]); err != nil {
				return err
			}
		}
	}
	return nil
}

// whole reports whether all that an attempt had to say was passed on.
func (s *stream) whole(attempt int) bool { return s.closed && s.attempt == attempt }

// Relay implements worker.DurableSession. A streamed partial result carries its sequence number to the caller.
func (s *session) Relay(partials []worker.Partial) {
	var streamed []store.Partial
	s.d.locked(func() {
		for _, p := range partials {
			switch h := s.held[store.Held(p.Lease)]; {
			case h == nil:
			case h.Stream:
				data := append(binary.AppendUvarint(nil, uint64(p.Sequence)), p.Data...)
				streamed = append(streamed, store.Partial{Listener: h.Listener, Held: store.Held(p.Lease), Data: data})
			case len(p.Data) <= mostProgressBytes && json.Valid(p.Data):
				h.progress = p.Data
			}
		}
	})
	for _, p := range streamed {
		s.d.store.Tell(p)
	}
}
