package e2e

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"testing"
	"time"

	"lockstep/internal/auth"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

const fakeServerToken = "a-token-for-the-tests-of-workers"

// fakeServer is a server that does only what a test tells it to, and keeps what it hears.
type fakeServer struct {
	t            *testing.T
	url, scratch string
	server       *worker.Server

	mu       sync.Mutex
	queue    []runner.Subtask
	sessions []*fakeSession // in order of arrival
	fetched  map[string]bool
	outcomes map[string]runner.Result
}

// fakeSession is a session.
type fakeSession struct {
	worker.DurableSession // of which no test needs the rest
	feed.Profile
	fakeServer *fakeServer
	notifier   *worker.Notifier
	left       bool
}

func newFakeServer(t *testing.T) *fakeServer {
	l, err := auth.Listen("127.0.0.1:0", auth.ListenOptions{Token: []byte(fakeServerToken)})
	fixture.Must(t, err)
	d := &fakeServer{t: t, url: "http://" + l.Addr().String(), scratch: t.TempDir(), fetched: map[string]bool{}, outcomes: map[string]runner.Result{}}
	d.server = worker.Serve(l, d, patience)
	t.Cleanup(func() {
		d.server.Close()
		l.Close()
	})
	return d
}

func (d *fakeServer) Open(_ context.Context, a worker.Arrival, notifier *worker.Notifier) (worker.Session, error) {
	s := &fakeSession{Profile: a.Profile, fakeServer: d, notifier: notifier}
	d.locked(func() { d.sessions = append(d.sessions, s) })
	return s, nil
}

func (d *fakeServer) Order(_ context.Context, id string, o feed.Orders) (n int, _ error) {
	d.locked(func() {
		for _, s := range d.sessions {
			if !s.left && (id == "" || id == s.ID) {
				s.notifier.Order(o)
				n++
			}
		}
	})
	return n, nil
}

func (s *fakeSession) Fetch(ctx context.Context, limit int) (subtasks []runner.Subtask, _ error) {
	for d := s.fakeServer; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		if s.notifier.Orders().Any() {
			return nil, io.EOF
		}
		d.locked(func() {
			n := min(limit, len(d.queue))
			subtasks, d.queue = d.queue[:n], d.queue[n:]
			for _, subtask := range subtasks {
				d.fetched[subtask.ID] = true
			}
		})
		if len(subtasks) > 0 {
			return subtasks, nil
		}
	}
	return nil, ctx.Err()
}

func (*fakeSession) FetchUrgent(ctx context.Context, _ int) ([]runner.Subtask, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func (s *fakeSession) Report(results []runner.Result) error {
	s.fakeServer.locked(func() {
		for _, r := range results {
			s.fakeServer.outcomes[r.ID] = r
		}
	})
	return nil
}

func (s *fakeSession) Leave(context.Context, []worker.Lease) error {
	s.fakeServer.locked(func() { s.left = true })
	return nil
}

func (*fakeSession) Heard(worker.Vitals) {}
func (*fakeSession) Used(runner.Usage)   {}
func (*fakeSession) Close()              {}

func (d *fakeServer) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *fakeServer) command(env []string, args ...string) *process {
	return start(d.t, append([]string{auth.TokenVar + "=" + fakeServerToken}, env...), args...)
}

func (d *fakeServer) workerArgs(flags ...string) []string {
	return slices.Concat([]string{"worker", "--server", d.url, "--scratch-dir", d.scratch, "--device=cpu", "--threads=1", "--max-num-seqs=2"}, flags)
}

func (d *fakeServer) worker(flags ...string) *process {
	return d.command(nil, d.workerArgs(flags...)...)
}

func (d *fakeServer) await(p *process, what string, happened func() bool) {
	d.t.Helper()
	waitFor(d.t, what, func() (ok bool) {
		ended := p.ended()
		if d.locked(func() { ok = happened() }); !ok && ended {
			d.t.Fatalf("the worker ended before %s\n%s", what, p.log())
		}
		return ok
	})
}

// session waits for the nth session, from 0.
func (d *fakeServer) session(p *process, n int) (s *fakeSession) {
	d.t.Helper()
	d.await(p, fmt.Sprint("session ", n), func() bool { return len(d.sessions) > n })
	d.locked(func() { s = d.sessions[n] })
	return s
}

func (d *fakeServer) submit(id string, line []byte) {
	d.locked(func() { d.queue = append(d.queue, runner.Subtask{ID: id, Attempt: 1, Payload: line}) })
}

// prompt submits a subtask that makes that many tokens.
func (d *fakeServer) prompt(id string, tokens int) {
	d.submit(id, fixture.Line(id, map[string]any{"prompt": "the", "max_tokens": tokens, "ignore_eos": true}))
}

// expect waits for a subtask's result, and checks its code, which is "" for a success.
func (d *fakeServer) expect(p *process, id, code string) (r runner.Result) {
	d.t.Helper()
	d.await(p, "the result of "+id, func() (ok bool) { r, ok = d.outcomes[id]; return ok })
	if r.Failure == nil && code != "" || r.Failure != nil && r.Failure.Code != code {
		d.t.Fatalf("%s ended with %v, want %q\n%s", id, r.Failure, code, p.log())
	}
	return r
}

// endless is more tokens than any test waits for, in a model whose context allows them.
const endless = 1 << 19

func endlessModel(t *testing.T) string {
	return fixture.Copy(t, tiny, "config.json", map[string]any{"max_position_embeddings": 2 * endless})
}

// occupy returns once the one replica of a worker is running an endless subtask.
func (d *fakeServer) occupy(p *process, id string) {
	d.t.Helper()
	d.prompt(id, endless)
	d.prompt(id+"'s witness", 1)
	d.expect(p, id+"'s witness", "")
}
