package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"lockstep/internal/auth"
	"lockstep/internal/blob"
	"lockstep/internal/convert"
	"lockstep/launcher"
	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/feed"
	"lockstep/source/worker"
)

// patience bounds every wait of a test.
const patience = 2 * time.Minute

var token = []byte("a token for the tests of this package")

// place is where a server keeps its state and listens.
type place struct {
	Dir, Database, Address string // without a Database, the queue is in Dir
}

func newPlace(t testing.TB) place { return place{Dir: t.TempDir(), Address: reservePort(t)} }

// reservePort keeps a port from all but a server that names it, even while that server is away.
func reservePort(t testing.TB) string {
	port, release, err := launcher.ReservePort()
	must(t, err)
	t.Cleanup(release)
	return fmt.Sprint("127.0.0.1:", port)
}

// server is a dispatcher with all that it needs.
type server struct {
	*Dispatcher
	port *auth.Listener
}

func (p place) serve(o Options) (*server, error) {
	where := store.Options{URL: p.Database}
	if p.Database == "" {
		where.Dir = p.Dir
	}
	s, err := store.Open(context.Background(), where)
	if err != nil {
		return nil, err
	}
	data, err := blob.OpenFolder(filepath.Join(p.Dir, "data"), 0o700)
	if err != nil {
		return nil, err
	}
	port, err := auth.Listen(p.Address, auth.ListenOptions{Token: token})
	if err != nil {
		return nil, err
	}
	return &server{Start(s, data, port, o), port}, nil
}

func (s *server) close() {
	if s.open.Err() == nil {
		s.port.Close()
		s.Close()
		s.store.Close()
	}
}

// site is a server in the test's process. Unless a test says otherwise, no worker is ever found silent.
type site struct {
	*server
	place
	t   testing.TB
	ctx context.Context
}

func newSite(t testing.TB, p place, o Options) *site {
	o.LeaseTimeout = cmp.Or(o.LeaseTimeout, time.Hour)
	s, err := p.serve(o)
	must(t, err)
	t.Cleanup(s.close)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return &site{s, p, t, ctx}
}

var plain = pipeline.Single(pipeline.Model("m"))

func model(id string) feed.Profile {
	return feed.Profile{ID: id, Model: "m", Fingerprint: "weights", Slots: 4, Capacity: 8}
}

func (s *site) join(w feed.Profile, others ...string) *worker.Client {
	return s.joinWith(worker.JoinOptions{Profile: w, Servers: others})
}

func (s *site) joinWith(o worker.JoinOptions) *worker.Client {
	o.Servers, o.Token = append([]string{"http://" + s.Address}, o.Servers...), token
	c, err := worker.Join(s.ctx, o)
	must(s.t, err)
	s.t.Cleanup(c.Close)
	return c
}

func (s *site) submit(p *pipeline.Pipeline, n int) []int64 {
	tasks := make([]store.Submission, n)
	for i := range tasks {
		tasks[i] = store.Submission{Pipeline: p, Params: fmt.Appendf(nil, `{"n":%d}`, i)}
	}
	ids, err := s.store.Submit(s.ctx, tasks...)
	must(s.t, err)
	return ids
}

func (s *site) fetch(c *worker.Client, n int) (subtasks []runner.Subtask) {
	s.t.Helper()
	for len(subtasks) < n {
		more, err := c.Fetch(s.ctx, n-len(subtasks))
		must(s.t, err)
		subtasks = append(subtasks, more...)
	}
	return subtasks
}

// report waits for the acknowledgement.
func (s *site) report(c *worker.Client, subtasks []runner.Subtask, output string, f *runner.Failure) {
	s.t.Helper()
	must(s.t, c.Report(results(subtasks, output, f)))
	must(s.t, c.Flush(s.ctx))
}

func results(subtasks []runner.Subtask, output string, f *runner.Failure) []runner.Result {
	return convert.All(subtasks, func(s runner.Subtask) runner.Result {
		return runner.Result{ID: s.ID, Attempt: s.Attempt, Output: fmt.Appendf(nil, "%q", output), Failure: f}
	})
}

// outcomes waits for tasks, and counts them by their last output or their failure's code.
func (s *site) outcomes(ids ...int64) string {
	s.t.Helper()
	tasks, err := s.store.Wait(s.ctx, ids...)
	must(s.t, err)
	counts := map[string]int{}
	for _, task := range tasks {
		switch task.Status {
		case store.Succeeded:
			counts[string(task.Stages[len(task.Stages)-1].Output)]++
		case store.Failed:
			counts[task.Failure.Code]++
		default:
			counts[string(task.Status)]++
		}
	}
	return fmt.Sprint(counts)
}

func (s *site) fleetNow() []Worker {
	fleet, err := s.Workers(s.ctx)
	must(s.t, err)
	return fleet
}

func eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until", what)
		}
	}
}

func receive[T any](t testing.TB, from <-chan T) (got T) {
	t.Helper()
	select {
	case got = <-from:
	case <-time.After(patience):
		t.Fatal("nothing came")
	}
	return got
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect[T comparable](t testing.TB, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func expectError(t testing.TB, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}
