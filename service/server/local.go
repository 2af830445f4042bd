package server

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/retry"
	"lockstep/observe/metrics"
	"lockstep/service/dispatch"
	"lockstep/service/store"
	"lockstep/source/feed"
)

const (
	// localPrefix starts the name of a local worker.
	localPrefix = "local-"
	joinPoll    = 20 * time.Millisecond
	// steady is how long a worker must last for its next restart to be prompt again.
	steady = time.Minute

	firstRestartPause   = 500 * time.Millisecond
	longestRestartPause = time.Minute
)

// Local is the worker that a server runs beside itself.
type Local struct {
	Model string // empty for a handler
	// Start starts the worker under a name. stop asks it to end, and ended tells how it did.
	Start func(server, name string) (stop func(), ended <-chan error, err error)
	// Ranks reads the figures of its ranks. It may be nil.
	Ranks func() metrics.Report
}

// supervisor keeps the Local running, if there is one.
type supervisor struct {
	*Local
	name    string // lasts over restarts, so that a new process frees the leases of the last at once
	fleet   *dispatch.Dispatcher
	log     hclog.Logger
	awaited atomic.Bool
}

func newSupervisor(o Options, fleet *dispatch.Dispatcher) *supervisor {
	s := &supervisor{Local: o.Local, name: localPrefix + feed.NewID(), fleet: fleet, log: o.Log}
	s.awaited.Store(o.Local != nil)
	return s
}

// dismissLocal queues again, at no cost in attempts, what the local worker of a killed server held.
// It is for a store that no other server shares.
func dismissLocal(ctx context.Context, state *store.Store) error {
	workers, err := state.Workers(ctx)
	for _, w := range workers {
		if err == nil && strings.HasPrefix(w.ID, localPrefix) {
			var session store.Session
			if session, _, err = state.Join(ctx, w.ID, w.Info, nil); err == nil {
				err = state.Leave(ctx, session, nil)
			}
		}
	}
	return err
}

func (s *supervisor) starting() (model string, starting bool) {
	if !s.awaited.Load() {
		return "", false
	}
	return s.Model, true
}

// run restarts the worker whenever it fails, until stopping is closed, and ends it when ctx ends. One
// that fails before it has ever joined would do so again, so that is an error. One that is drained stays away.
func (s *supervisor) run(ctx context.Context, stopping <-chan struct{}, server string) error {
	defer s.awaited.Store(false)
	pauses := retry.Pauses(firstRestartPause, longestRestartPause)
	for proven := false; s.Local != nil; {
		started := time.Now()
		joined, err := s.once(ctx, server)
		s.awaited.Store(err != nil)
		select {
		case <-stopping: // a signal to the whole job reaches the worker too
			return nil
		default:
		}
		if proven = proven || joined; err == nil {
			s.log.Info("the local worker has left, as it was told to")
			return nil
		} else if !proven {
			return fmt.Errorf("the local worker could not start: %w", err)
		}
		if time.Since(started) > steady {
			pauses.Reset()
		}
		pause := pauses.NextBackOff()
		s.log.Warn("the local worker has failed; restarting it", "error", err, "after", pause.Round(time.Millisecond))
		select {
		case <-time.After(pause):
		case <-stopping:
			return nil
		}
	}
	return nil
}

func (s *supervisor) once(ctx context.Context, server string) (joined bool, err error) {
	before := s.sessions(ctx)
	stop, ended, err := s.Start(server, s.name)
	if err != nil {
		return false, err
	}
	defer context.AfterFunc(ctx, stop)()
	for poll := time.Tick(joinPoll); ; {
		select {
		case err := <-ended:
			return joined, err
		case <-poll:
			if joined = slices.ContainsFunc(s.sessions(ctx), func(t time.Time) bool { return !slices.ContainsFunc(before, t.Equal) }); joined {
				poll = nil
				s.awaited.Store(false)
			}
		}
	}
}

// sessions is when each of the worker's replicas joined. Those of a process that was killed linger.
func (s *supervisor) sessions(ctx context.Context) (joined []time.Time) {
	workers, _ := s.fleet.Workers(ctx) // the next poll asks again
	for _, w := range workers {
		if w.Name() == s.name {
			joined = append(joined, w.Joined)
		}
	}
	return joined
}
