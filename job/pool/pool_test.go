package pool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"lockstep/internal/auth"
	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker"
)

const sourceAttempt = 7

// memory is a source that fails a test if it hears of a subtask twice.
type memory struct {
	t       *testing.T
	cancels chan string
	disk    func() error // is called before results are stored, if it is set

	mu      sync.Mutex
	pending []runner.Subtask
	results map[string]runner.Result
}

func newMemory(t *testing.T, n int) *memory {
	m := &memory{t: t, cancels: make(chan string), results: map[string]runner.Result{}}
	for i := range n {
		m.pending = append(m.pending, runner.Subtask{ID: fmt.Sprint(i), Attempt: sourceAttempt, Payload: fmt.Append(nil, "payload ", i)})
	}
	return m
}

func (m *memory) Fetch(_ context.Context, limit int) ([]runner.Subtask, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.pending) == 0 {
		return nil, io.EOF
	}
	subtasks := m.pending[:min(limit, len(m.pending))]
	m.pending = m.pending[len(subtasks):]
	return subtasks, nil
}

func (m *memory) Report(results []runner.Result) error {
	if m.disk != nil {
		if err := m.disk(); err != nil {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, r := range results {
		if _, again := m.results[r.ID]; again || r.Attempt != sourceAttempt {
			m.t.Errorf("the source was told %+v; it had a result: %v", r, again)
		}
		m.results[r.ID] = r
	}
	return nil
}

func (m *memory) Cancels() <-chan string { return m.cancels }

// outcomes counts the results by their output or their failure's code.
func (m *memory) outcomes() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	counts := map[string]int{}
	for _, r := range m.results {
		if r.Failure != nil {
			r.Output = []byte(r.Failure.Code)
		}
		counts[string(r.Output)]++
	}
	return fmt.Sprint(counts)
}

type requeuing struct {
	*memory
	lost int
}

func (r *requeuing) Requeue(subtasks []runner.Subtask) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.lost, r.pending = r.lost+len(subtasks), append(slices.Clone(r.pending), subtasks...)
	return nil
}

var key = auth.NewKey([]byte("a token for the tests of this package"), "job")

// site is a pool with a server on loopback.
type site struct {
	*Pool
	t        *testing.T
	address  string
	patience time.Duration
	silent   chan feed.Profile
}

func newSite(t *testing.T, p *Pool, patience time.Duration) *site {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	s := &site{p, t, l.Addr().String(), patience, make(chan feed.Profile, 8)}
	server := worker.ServeTLS(l, p, worker.ServerOptions{TLS: key.ServerTLS(), Patience: patience, Silent: func(w feed.Profile) { s.silent <- w }})
	t.Cleanup(func() {
		_ = p.Close(0)
		server.Close()
	})
	return s
}

func (s *site) options(rank int) worker.ClientOptions {
	return worker.ClientOptions{Profile: feed.Profile{Rank: rank, Slots: 4, Capacity: 8}, TLS: key.ClientTLS(), Patience: s.patience, Usage: func() runner.Usage { return runner.Usage{PromptTokens: 10, OutputTokens: 1} }}
}

func (s *site) dial(o worker.ClientOptions) *worker.Client {
	c, err := worker.Dial(s.t.Context(), s.address, o)
	must(s.t, err)
	s.t.Cleanup(c.Close)
	return c
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expect[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

type source interface {
	Fetch(context.Context, int) ([]runner.Subtask, error)
	Report([]runner.Result) error
}

func fetch(t *testing.T, s source) []runner.Subtask {
	t.Helper()
	subtasks, err := s.Fetch(t.Context(), 8)
	must(t, err)
	return subtasks
}

func answer(subtasks []runner.Subtask, output string, f *runner.Failure) []runner.Result {
	return convert.All(subtasks, func(s runner.Subtask) runner.Result {
		return runner.Result{ID: s.ID, Attempt: s.Attempt, Output: []byte(output), Failure: f}
	})
}

func drain(t *testing.T, s source) {
	for {
		subtasks, err := s.Fetch(t.Context(), 8)
		for _, s := range subtasks {
			if string(s.Payload) != "payload "+s.ID {
				t.Errorf("got %+v", s)
			}
		}
		if err == nil {
			err = s.Report(answer(subtasks, "done", nil))
		}
		if err != nil {
			if !errors.Is(err, io.EOF) {
				t.Error(err)
			}
			return
		}
	}
}

func TestWorkersShareASource(t *testing.T) {
	m := newMemory(t, 1000)
	s := newSite(t, New(m, Options{Workers: 3, Gather: time.Hour}), time.Minute)
	var workers sync.WaitGroup
	for _, w := range []source{s.dial(s.options(0)), s.dial(s.options(1)), s.Join(feed.Profile{Rank: 2, Slots: 4, Capacity: 8})} {
		workers.Go(func() { drain(t, w) })
	}
	workers.Wait()
	must(t, s.Close(0))
	expect(t, m.outcomes(), "map[done:1000]")
	a := s.Accounts()
	if a[0].Results+a[1].Results+a[2].Results != 1000 || min(a[0].Results, a[1].Results, a[2].Results) == 0 || a[1].Usage != (runner.Usage{PromptTokens: 10, OutputTokens: 1}) {
		t.Fatalf("%+v", a)
	}
}

func TestLeasesAreFencedAndReportsMayBeRepeated(t *testing.T) {
	m := newMemory(t, 2)
	s := newSite(t, New(m, Options{}), time.Minute)
	first := s.dial(s.options(0))
	stale := fetch(t, first)
	must(t, first.Report(answer(stale, "", runner.Interrupted)))
	second := s.dial(s.options(1))
	current := fetch(t, second)
	must(t, first.Report(answer(stale, "stale", nil)))
	must(t, first.Report(answer(current, "another's", nil)))
	must(t, second.Report(answer(stale, "stale", nil)))
	for range 2 {
		must(t, second.Report(answer(current, "current", nil)))
	}
	expect(t, m.outcomes(), "map[current:2]")
}

func TestAFailedWorkersSubtasksGoToAnother(t *testing.T) {
	for name, c := range map[string]struct {
		end     func(*site, *worker.Client, []runner.Subtask)
		crashes int
	}{
		"dies":        {func(_ *site, c *worker.Client, _ []runner.Subtask) { c.Close() }, 2},
		"is replaced": {func(s *site, _ *worker.Client, _ []runner.Subtask) { s.dial(s.options(0)).Close() }, 2},
		"loses a rank": {func(s *site, c *worker.Client, held []runner.Subtask) {
			must(s.t, c.Report(answer(held, "", &runner.Failure{Code: runner.CodeRankFailed, Message: "not UTF-8: \xff"})))
		}, 2},
		"leaves with two in hand": {func(s *site, c *worker.Client, _ []runner.Subtask) { must(s.t, c.Leave()) }, 2},
		"leaves before an answer arrives": {func(s *site, _ *worker.Client, _ []runner.Subtask) {
			must(s.t, session{member: s.members[0]}.Leave(s.t.Context(), nil)) // as its client would, which holds nothing
		}, 0},
		"is interrupted": {func(s *site, c *worker.Client, held []runner.Subtask) {
			must(s.t, c.Report(answer(held, "", runner.Interrupted)))
		}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			m := &requeuing{memory: newMemory(t, 4)}
			s := newSite(t, New(m, Options{Workers: 2, Gather: time.Hour}), time.Minute)
			victim, other := s.dial(s.options(0)), s.Join(feed.Profile{Rank: 1, Slots: 4, Capacity: 8})
			c.end(s, victim, fetch(t, victim))
			drain(t, other)
			expect(t, m.outcomes(), "map[done:4]")
			expect(t, m.lost, c.crashes)
		})
	}
}

func TestASilentWorkerLosesItsLeases(t *testing.T) {
	m := newMemory(t, 4)
	s := newSite(t, New(m, Options{Workers: 2, Gather: time.Hour}), time.Second)
	o := s.options(5)
	o.Usage = func() runner.Usage { // on which its heartbeats wait
		<-t.Context().Done()
		return runner.Usage{}
	}
	other := s.Join(feed.Profile{Rank: 1, Slots: 4, Capacity: 8})
	fetch(t, s.dial(o))
	drain(t, other)
	expect(t, m.outcomes(), "map[done:4]")
	expect(t, (<-s.silent).Rank, 5)
}

func TestStalledStorageIsNotSilence(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	m := newMemory(t, 1)
	m.disk = func() error {
		time.Sleep(2 * time.Second)
		return nil
	}
	s := newSite(t, New(m, Options{}), time.Second)
	drain(t, s.dial(s.options(0)))
	expect(t, m.outcomes(), "map[done:1]")
	expect(t, len(s.silent), 0)
}

func TestCloseReportsAllThatIsUnfinished(t *testing.T) {
	m := newMemory(t, 20)
	s := newSite(t, New(m, Options{Workers: 2, Gather: time.Hour}), time.Minute)
	prompt, deaf := s.dial(s.options(0)), s.dial(s.options(1))
	held, late := fetch(t, prompt), fetch(t, deaf)
	s.Stop()
	<-prompt.Stopping()
	must(t, prompt.Report(append(answer(held[:1], "done", nil), answer(held[1:], "", runner.Interrupted)...)))
	must(t, s.Close(10*time.Millisecond))
	must(t, deaf.Report(answer(late, "late", nil)))
	expect(t, m.outcomes(), "map[done:1 interrupted:19]")
}

func TestAFailureOfTheSourceReachesTheLocalWorker(t *testing.T) {
	full := errors.New("the disk is full")
	m := newMemory(t, 4)
	m.disk = func() error { return full }
	s := newSite(t, New(m, Options{Workers: 2, Gather: time.Hour}), time.Minute)
	c, local := s.dial(s.options(0)), s.Join(feed.Profile{Rank: 1, Slots: 4, Capacity: 8})
	if err := c.Report(answer(fetch(t, c), "done", nil)); err == nil || !strings.Contains(err.Error(), full.Error()) {
		t.Fatal(err)
	}
	_, err := local.Fetch(t.Context(), 1)
	expect(t, err, full)
	expect(t, s.Close(0), full)
}

func TestCancels(t *testing.T) {
	m := newMemory(t, 20)
	s := newSite(t, New(m, Options{}), time.Minute)
	c := s.dial(s.options(0))
	held := fetch(t, c)
	m.cancels <- "19" // which waits in the pool
	m.cancels <- held[0].ID
	expect(t, <-c.Cancels(), held[0].ID)
	c.Close() // without a report, after which it must not run again
	drain(t, s.Join(feed.Profile{Rank: 1, Slots: 4, Capacity: 8}))
	expect(t, m.outcomes(), "map[cancelled:2 done:18]")
}

func TestAnotherJobsWorkerIsRefused(t *testing.T) {
	s := newSite(t, New(newMemory(t, 1), Options{}), time.Minute)
	o := s.options(0)
	o.TLS = auth.NewKey([]byte("a token for the tests of this package"), "another job").ClientTLS()
	if _, err := worker.Dial(t.Context(), s.address, o); !errors.Is(err, worker.ErrCutOff) || len(s.Accounts()) > 0 {
		t.Fatal(err, s.Accounts())
	}
}
