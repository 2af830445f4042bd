// Package handler is the runner.Runner that hands subtasks to a user's own program.
//
// Each rank keeps one copy of the program alive, and gives it the same batches in the same order
// over two pipes. docs/reference/handlers.md describes the protocol. The ranks share what their copies say,
// so all of them reach the same verdict on every subtask.
//
// When a copy crashes, overruns or falls out of step, every copy is replaced, and the ranks go on.
// The subtasks of that batch run again one at a time, so that only the guilty one fails.
// A copy may ask to work on the batches before and after as well: see overlap.go.
package handler

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/collective"
	"lockstep/internal/permanent"
	"lockstep/runner"
	"lockstep/runner/crash"
)

// The defaults of Options.
const (
	DefaultTimeout    = time.Hour
	DefaultGrace      = 30 * time.Second
	DefaultMaxCrashes = 10
)

// The codes of a subtask's failure.
const (
	CodeError   = "handler_error"   // the handler reported it
	CodeInvalid = "invalid_request" // likewise, as the fault of the subtask
	CodeCrashed = "handler_crashed"
	CodeTimeout = "handler_timeout"
)

// Options must be the same on all ranks, but for Env, Output and Log. Only Command and Env are required.
type Options struct {
	Command string // for /bin/sh
	// Env gives the environment of a copy, which holds until release. All ranks call it for each start, and it may use the group.
	Env func() (env []string, release func(), err error)

	BatchSize    int           // most subtasks in a batch
	Prefetch     int           // subtasks to hold beyond one batch
	Adapt        bool          // in place of Prefetch, for a source that gives an interrupted subtask to another
	StartTimeout time.Duration // until all copies are ready
	Timeout      time.Duration // of a batch
	Grace        time.Duration // for a batch that was cancelled to stop
	MaxCrashes   int           // subtasks in a row that may crash or time out

	Files   Files     // for a source that gives its subtasks none
	Modules *Modules  // if the copies are to name the user's own code
	Output  io.Writer // for all that the copy prints; standard error by default
	Log     hclog.Logger
}

// BrokenError says that the handler cannot start, or can run nothing. One rank, usually
// the lead, returns it and must then abort the group, for which the other ranks wait.
type BrokenError struct {
	error
	Refused bool // the handler has said that it is wrongly written
}

// Unwrap gives the mark that ends the job. It passes on only the text of the cause, so that Refused alone decides the exit code.
func (e BrokenError) Unwrap() error {
	return &permanent.Error{Err: errors.New(e.Error()), Usage: e.Refused}
}

// Runner is one rank's part in running a handler.
type Runner struct {
	o     Options
	g     collective.Host
	child *child // nil while the copies are down

	queue    []*item
	batch    []*item          // that the copies have; nil if none
	admitted map[uint64]*item // those of both and of behind, by key
	guilty   map[string]bool  // the subtasks that have brought the copies down since they last finished a batch
	cause    string           // of the last such fall

	meeting
	overlap
	request []byte

	// These are the lead's.
	tell    func(key uint64, data []byte)
	started func(key uint64)
	warned  bool      // that the ranks repeat each other
	logged  int       // failures
	began   time.Time // of the batch
	pace    pace
}

var _ interface {
	runner.Runner
	runner.Blocking
} = (*Runner)(nil)

// item is an admitted subtask.
type item struct {
	key     uint64
	work    []byte // a subtask, in the protocol's form
	queued  bool
	since   time.Time    // when it was admitted
	shown   bool         // the copies have seen it, as part of the next batch
	alone   bool         // a batch that it was in has failed
	crashes crash.Record // only those in which it was alone

	// These are what the batch in hand has made of it.
	failure *runner.Failure
	dropped bool // it has failed, or was cancelled
}

// Start starts this rank's copy, and returns when those of all ranks are ready. Aborting the group ends the wait.
func Start(g collective.Host, o Options) (*Runner, error) {
	o.BatchSize, o.MaxCrashes = max(o.BatchSize, 1), cmp.Or(o.MaxCrashes, DefaultMaxCrashes)
	o.StartTimeout, o.Timeout, o.Grace = cmp.Or(o.StartTimeout, DefaultTimeout), cmp.Or(o.Timeout, DefaultTimeout), cmp.Or(o.Grace, DefaultGrace)
	if o.Output == nil {
		o.Output = os.Stderr
	}
	r := &Runner{o: o, g: g, admitted: map[uint64]*item{}, guilty: map[string]bool{}, meeting: newMeeting(g.Size())}
	r.pace.set(unproven)
	if o.Log == nil || !r.leads() {
		r.o.Log = hclog.NewNullLogger()
	}
	return r, r.start()
}

func (r *Runner) leads() bool { return r.g.Rank() == r.g.Size()-1 }

func (r *Runner) start() error {
	env, release, err := r.o.Env()
	if err != nil {
		return err
	}
	env = append(env, "LOCKSTEP_OVERLAP=1")
	if r.o.Modules != nil {
		env = append(env, "LOCKSTEP_REPORT_MODULES=1")
	}
	if r.child, err = startChild(r.o.Command, env, r.o.Output, release); err != nil {
		return err
	}
	r.convene()
	how := open
	for r.deadline = time.Now().Add(r.o.StartTimeout); how == open && err == nil; {
		how, err = r.round(r.deadline)
	}
	if err == nil && how == together {
		r.child.output.release()
		r.wanted = slices.ContainsFunc(r.said, func(m message) bool { return m.Overlap })
		return nil
	}
	if how == late {
		r.culprit = r.silent()
		r.said[r.culprit].Error = fmt.Sprintf("it was not ready within %v, which is --handler-start-timeout", r.o.StartTimeout)
	}
	if r.culprit == r.g.Rank() {
		r.child.output.release()
	}
	r.kill()
	if err != nil {
		return err
	}
	said := r.said[r.culprit]
	return r.giveUp(BrokenError{fmt.Errorf("the handler failed to start on rank %d: %s", r.culprit, clip(said.Error)), said.Invalid})
}

func (r *Runner) giveUp(cause BrokenError) error {
	if r.leads() {
		return cause
	}
	<-r.g.Done()
	return r.g.Err()
}

func (r *Runner) kill() {
	r.child.stop(0)
	r.child, r.overlap = nil, overlap{}
}

// Close ends this rank's copy. Unless the group has failed, that may first exit by itself.
func (r *Runner) Close() {
	if r.child != nil && r.g.Err() == nil {
		r.child.stop(r.o.Grace)
	} else if r.child != nil {
		r.kill()
	}
}

// Capacity implements runner.Runner.
func (r *Runner) Capacity() int { return r.o.BatchSize + r.o.Prefetch + int(r.pace.ahead.Load()) }

// Admit implements runner.Runner.
func (r *Runner) Admit(key uint64, work []byte) error {
	it := &item{key: key, work: slices.Clone(work), queued: true, since: time.Now()}
	r.queue, r.admitted[key] = append(r.queue, it), it
	return nil
}

// Abort implements runner.Runner. The copies hear of it at their next check.
func (r *Runner) Abort(key uint64) {
	it := r.admitted[key]
	delete(r.admitted, key)
	if it == nil {
		return
	}
	it.dropped = true
	if it.queued {
		r.queue = slices.DeleteFunc(r.queue, func(other *item) bool { return other == it })
	} else if slices.Contains(r.batch, it) && !slices.ContainsFunc(r.batch, func(other *item) bool { return !other.dropped }) {
		r.cancelledAt = time.Now()
	}
}

// Attach implements runner.Blocking.
func (r *Runner) Attach(tell func(key uint64, data []byte)) { r.tell = tell }

// Busy implements runner.Runner.
func (r *Runner) Busy() bool {
	return len(r.queue) > 0 || r.batch != nil || r.behind != nil || r.child == nil
}

// Step implements runner.Runner. It replaces the copies, or runs batches for a moment: a long one spans many ticks.
func (r *Runner) Step(emit runner.Emit) (digest uint64, err error) {
	if r.child == nil {
		if r.handBack(emit) { // first, since a restart may take long
			return uint64(len(r.queue)), nil
		}
		return 0, r.restart()
	}
	length := min(max(tickTime, time.Duration(len(r.queue))*tickShare), longTick)
	for ends, more := time.Now().Add(length), true; more && r.child != nil && r.Busy(); more = r.leadsWord()&endsTick == 0 {
		if r.batch == nil {
			r.begin()
		}
		how, err := r.round(ends)
		if err == nil {
			r.concludeBehind(emit)
		}
		if err == nil && how != open {
			err = r.advance(how, emit)
		}
		if err != nil {
			return 0, err
		}
		if r.leadsWord()&handsBack != 0 {
			r.handBack(emit)
		}
	}
	return uint64(len(r.queue)), nil
}

func (r *Runner) restart() error {
	if len(r.guilty) >= r.o.MaxCrashes {
		return r.giveUp(BrokenError{error: fmt.Errorf("%d subtasks in a row brought the handler down (raise --handler-max-crashes if they are at fault); the last time, %s",
			len(r.guilty), r.cause)})
	}
	began := time.Now()
	err := r.start()
	if broken, ok := errors.AsType[BrokenError](err); ok {
		return broken.error // it has started before, so new ranks may fare better
	} else if err == nil {
		r.o.Log.Info("handler restarted", "took", time.Since(began).Round(time.Millisecond).String())
	}
	return err
}
