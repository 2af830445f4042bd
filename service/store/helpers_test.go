package store

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/test/fixture"
)

const silenceLimit = 20 * time.Second

var (
	noop      = pipeline.Single(pipeline.Handler("h"))
	noopOffer = []Offer{{Runner: pipeline.Handler("h")}}
	crash     = &runner.Failure{Code: runner.CodeRankFailed, Message: "rank 1 died"}
	mistake   = &runner.Failure{Code: "bad_value", Message: "no such voice", Param: "voice", Invalid: true}
	hiccup    = &runner.Failure{Code: "handler_error", Message: "out of memory"}
)

// place makes an empty place for state, on one engine.
type place func(testing.TB) Options

func inFolder(t testing.TB) Options { return Options{Dir: t.TempDir()} }

// rig is a store with a clock that moves only when told. On PostgreSQL, peer is a second server.
type rig struct {
	*Store
	t       testing.TB
	ctx     context.Context
	peer    *Store
	options Options
	clock   *atomic.Int64
}

func newRig(t testing.TB, o Options) *rig {
	r := &rig{t: t, ctx: t.Context(), options: o, clock: new(atomic.Int64)}
	r.options.Now = func() time.Time { return time.Unix(1_800_000_000, r.clock.Load()) }
	r.restart()
	return r
}

// restart replaces the servers with new ones.
func (r *rig) restart() {
	open := func(old *Store) *Store {
		if old != nil {
			r.must(old.Close())
		}
		s, err := Open(r.ctx, r.options)
		r.must(err)
		r.t.Cleanup(func() { s.Close() })
		return s
	}
	if r.Store = open(r.Store); r.shared {
		r.peer = open(r.peer)
	} else {
		r.peer = r.Store
	}
}

func (r *rig) skipIfShort() {
	if testing.Short() {
		r.t.Skip("it makes thousands of commits")
	}
}

func (r *rig) pass(d time.Duration) { r.clock.Add(int64(d)) }

func (r *rig) must(err error) {
	r.t.Helper()
	fixture.Must(r.t, err)
}

func (r *rig) equal(got, want any) {
	r.t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), cmpopts.IgnoreUnexported(runner.Subtask{})); diff != "" {
		r.t.Fatalf("(-want +got)\n%s", diff)
	}
}

func (r *rig) refused(err, kind error, words string) {
	r.t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) {
		r.t.Fatalf("got %v, want %q with %q", err, kind, words)
	}
}

func errOf[T any](_ T, err error) error { return err }

// parse reads stages in YAML.
func (r *rig) parse(text string) *pipeline.Pipeline {
	r.t.Helper()
	all, err := pipeline.Parse("p.yaml", []byte(text), []string{"m"})
	r.must(err)
	return all[0]
}

// submit queues n tasks, and returns the first id.
func (r *rig) submit(p *pipeline.Pipeline, n, priority int) int64 {
	r.t.Helper()
	ids, err := r.Submit(r.ctx, slices.Repeat([]Submission{{Pipeline: p, Params: []byte(`{}`), Priority: priority}}, n)...)
	r.must(err)
	return ids[0]
}

func (r *rig) join(worker string) Session {
	r.t.Helper()
	session, _, err := r.peer.Join(r.ctx, worker, nil, nil)
	r.must(err)
	return session
}

func (r *rig) claim(s Session, limit int, offers ...Offer) []Lease {
	r.t.Helper()
	if offers == nil {
		offers = noopOffer
	}
	leases, _, err := r.peer.Claim(r.ctx, s, offers, limit)
	r.must(err)
	return leases
}

// report ends leases with a failure, or with their own ids as outputs.
func (r *rig) report(s Session, f *runner.Failure, leases ...Lease) []Verdict {
	r.t.Helper()
	results := make([]runner.Result, len(leases))
	for i, l := range leases {
		results[i] = runner.Result{ID: l.ID, Attempt: l.Attempt, Output: fmt.Appendf(nil, `"%s#%d"`, l.ID, l.Attempt), Failure: f}
	}
	verdicts, err := r.peer.Report(r.ctx, s.Worker, results)
	r.must(err)
	return verdicts
}

func (r *rig) task(id int64) Task {
	r.t.Helper()
	task, err := r.Task(r.ctx, id)
	r.must(err)
	return task
}

// dataOf is the name under which a task's files lie.
func (r *rig) dataOf(task int64) string {
	r.t.Helper()
	var salt string
	r.must(r.engine.query(r.ctx, `SELECT salt FROM tasks WHERE id = $1`, []any{task}, into(&salt)))
	return taskData(task, salt)
}

// is checks the status of a task and of its stages, as in "failed: succeeded failed skipped".
func (r *rig) is(id int64, want string) {
	r.t.Helper()
	r.equal(summary(r.task(id)), want)
}

func summary(task Task) string {
	text := string(task.Status) + ":"
	for _, s := range task.Stages {
		text += " " + string(s.Status)
	}
	return text
}

// names gives leases as in "1.0#2 3.0#1".
func names(leases []Lease) string {
	var all []string
	for _, l := range leases {
		all = append(all, fmt.Sprintf("%s#%d", l.ID, l.Attempt))
	}
	return strings.Join(all, " ")
}

// watchSilence sweeps for d, while only the given workers beat.
func (r *rig) watchSilence(d time.Duration, alive ...Session) {
	r.t.Helper()
	for r.must(r.Sweep(r.ctx, silenceLimit)); d > 0; d -= silenceLimit / 4 {
		r.pass(silenceLimit / 4)
		for _, s := range alive {
			r.must(errOf(r.peer.Heartbeat(r.ctx, Beat{Session: s})))
		}
		r.must(r.Sweep(r.ctx, silenceLimit))
	}
}

// overhear returns a function that waits until s has told of changes that pass a test.
func (r *rig) overhear(s *Store) func(func(Changes) bool) {
	var mu sync.Mutex
	var heard []Changes
	r.t.Cleanup(s.Watch(func(c Changes) {
		mu.Lock()
		defer mu.Unlock()
		heard = append(heard, c)
	}))
	return func(test func(Changes) bool) {
		r.t.Helper()
		for deadline := time.Now().Add(time.Minute); ; time.Sleep(time.Millisecond) {
			mu.Lock()
			all := heard
			mu.Unlock()
			if slices.ContainsFunc(all, test) {
				return
			} else if time.Now().After(deadline) {
				r.t.Fatalf("heard only %+v", all)
			}
		}
	}
}

// startBatch makes a batch that expects total lines.
func (r *rig) startBatch(id string, total int) {
	r.t.Helper()
	r.must(errOf(r.AddFile(r.ctx, File{ID: id + "-in", Purpose: "batch"})))
	r.must(errOf(r.CreateBatch(r.ctx, Batch{ID: id, InputFile: id + "-in"})))
	r.must(r.StartBatch(r.ctx, id, total))
}

func lines(from, to int) (all []Line) {
	for i := from; i < to; i++ {
		all = append(all, Line{CustomID: fmt.Sprint("line-", i), Runner: pipeline.Handler("h"), Payload: fmt.Appendf(nil, `{"n":%d}`, i)})
	}
	return all
}

func (r *rig) batch(id string) Batch {
	r.t.Helper()
	b, err := r.Batch(r.ctx, id)
	r.must(err)
	return b
}

func (r *rig) results(id string) (all []LineResult) {
	r.t.Helper()
	for line, err := range r.Results(r.ctx, id) {
		r.must(err)
		all = append(all, line)
	}
	return all
}
