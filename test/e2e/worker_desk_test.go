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
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

const deskToken = "a-token-for-the-tests-of-workers"

// desk is a server that does only what a test tells it to, and keeps what it hears.
type desk struct {
	t            *testing.T
	url, scratch string
	server       *worker.Server

	mu       sync.Mutex
	queue    []runner.Subtask
	seats    []*deskSeat // in order of arrival
	fetched  map[string]bool
	outcomes map[string]runner.Result
}

// deskSeat is a session.
type deskSeat struct {
	worker.Tenancy // of which no test needs the rest
	worker.Profile
	desk *desk
	line *worker.Line
	left bool
}

func newDesk(t *testing.T) *desk {
	l, err := auth.Listen("127.0.0.1:0", auth.ListenOptions{Token: []byte(deskToken)})
	fixture.Must(t, err)
	d := &desk{t: t, url: "http://" + l.Addr().String(), scratch: t.TempDir(), fetched: map[string]bool{}, outcomes: map[string]runner.Result{}}
	d.server = worker.ServeDesk(l, d, patience)
	t.Cleanup(func() {
		d.server.Close()
		l.Close()
	})
	return d
}

func (d *desk) Seat(_ context.Context, a worker.Arrival, line *worker.Line) (worker.Seat, error) {
	s := &deskSeat{Profile: a.Profile, desk: d, line: line}
	d.locked(func() { d.seats = append(d.seats, s) })
	return s, nil
}

func (d *desk) Order(_ context.Context, id string, o worker.Orders) (n int, _ error) {
	d.locked(func() {
		for _, s := range d.seats {
			if !s.left && (id == "" || id == s.ID) {
				s.line.Order(o)
				n++
			}
		}
	})
	return n, nil
}

func (s *deskSeat) Fetch(ctx context.Context, limit int) (subtasks []runner.Subtask, _ error) {
	for d := s.desk; ctx.Err() == nil; time.Sleep(2 * time.Millisecond) {
		if s.line.Orders().Any() {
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

func (*deskSeat) FetchUrgent(ctx context.Context, _ int) ([]runner.Subtask, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func (s *deskSeat) Report(results []runner.Result) error {
	s.desk.locked(func() {
		for _, r := range results {
			s.desk.outcomes[r.ID] = r
		}
	})
	return nil
}

func (s *deskSeat) Leave(context.Context, []worker.Lease) error {
	s.desk.locked(func() { s.left = true })
	return nil
}

func (*deskSeat) Heard(worker.Vitals) {}
func (*deskSeat) Used(runner.Usage)   {}
func (*deskSeat) Vacate()             {}

func (d *desk) locked(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
}

func (d *desk) command(env []string, args ...string) *process {
	return start(d.t, append([]string{auth.TokenVar + "=" + deskToken}, env...), args...)
}

func (d *desk) workerArgs(flags ...string) []string {
	return slices.Concat([]string{"worker", "--server", d.url, "--scratch-dir", d.scratch, "--device=cpu", "--threads=1", "--max-num-seqs=2"}, flags)
}

func (d *desk) worker(flags ...string) *process { return d.command(nil, d.workerArgs(flags...)...) }

func (d *desk) await(p *process, what string, happened func() bool) {
	d.t.Helper()
	waitFor(d.t, what, func() (ok bool) {
		ended := p.ended()
		if d.locked(func() { ok = happened() }); !ok && ended {
			d.t.Fatalf("the worker ended before %s\n%s", what, p.log())
		}
		return ok
	})
}

// seat waits for the nth session, from 0.
func (d *desk) seat(p *process, n int) (s *deskSeat) {
	d.t.Helper()
	d.await(p, fmt.Sprint("session ", n), func() bool { return len(d.seats) > n })
	d.locked(func() { s = d.seats[n] })
	return s
}

func (d *desk) submit(id string, line []byte) {
	d.locked(func() { d.queue = append(d.queue, runner.Subtask{ID: id, Attempt: 1, Payload: line}) })
}

// prompt submits a subtask that makes that many tokens.
func (d *desk) prompt(id string, tokens int) {
	d.submit(id, fixture.Line(id, map[string]any{"prompt": "the", "max_tokens": tokens, "ignore_eos": true}))
}

// expect waits for a subtask's result, and checks its code, which is "" for a success.
func (d *desk) expect(p *process, id, code string) (r runner.Result) {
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
func (d *desk) occupy(p *process, id string) {
	d.t.Helper()
	d.prompt(id, endless)
	d.prompt(id+"'s witness", 1)
	d.expect(p, id+"'s witness", "")
}
