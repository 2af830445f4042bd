package rank

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/runner"
)

// hooks is a Source made of functions.
type hooks struct {
	fetch, urgent func(ctx context.Context, limit int) ([]runner.Subtask, error)
	report        func([]runner.Result)
	partial       func(id string, data []byte)
	cancels       chan string
}

func (h *hooks) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return h.fetch(ctx, limit)
}

func (h *hooks) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	if h.urgent == nil {
		return nil, io.EOF
	}
	return h.urgent(ctx, limit)
}

func (h *hooks) Report(results []runner.Result) error  { h.report(results); return nil }
func (h *hooks) Cancels() <-chan string                { return h.cancels }
func (h *hooks) Partial(id string, _ int, data []byte) { h.partial(id, data) }

// numbered hands out n subtasks with one payload, and counts them in given.
func numbered(n int, payload string, given *atomic.Int64) func(context.Context, int) ([]runner.Subtask, error) {
	return func(_ context.Context, limit int) (subtasks []runner.Subtask, err error) {
		for len(subtasks) < limit && int(given.Load()) < n {
			subtasks = append(subtasks, runner.Subtask{ID: strconv.Itoa(int(given.Add(1) - 1)), Payload: []byte(payload)})
		}
		if len(subtasks) == 0 {
			return nil, io.EOF
		}
		return subtasks, nil
	}
}

func outcome(r runner.Result) string {
	if r.Failure != nil {
		return r.ID + " " + r.Failure.Code
	}
	return r.ID + " " + string(r.Output)
}

// runPair runs two ranks to a clean end, through a Relay.
func runPair(t testing.TB, patience time.Duration, source Source, newRunner func(collective.Group) runner.Runner) {
	job, errs := rand.Text(), make([]error, 2)
	var wg sync.WaitGroup
	for r := range errs {
		wg.Go(func() {
			g, err := collective.Join(t.Context(), collective.Config{Job: job, Rank: r, Size: 2, StallTimeout: patience})
			if errs[r] = err; err == nil {
				defer g.Close()
				errs[r] = Run(t.Context(), g, newRunner(g), Relay{source})
			}
		})
	}
	if wg.Wait(); errors.Join(errs...) != nil {
		t.Fatal(errs)
	}
}

func newCountdown(collective.Group) runner.Runner { return &countdown{left: map[uint64]int{}} }

func TestASlowReportGathersResultsUpToABound(t *testing.T) {
	const n = 2 * mostUnsavedResults
	var given atomic.Int64
	var sizes []int
	reported := 0
	runPair(t, 0, &hooks{fetch: numbered(n, "1", &given), report: func(results []runner.Result) {
		for len(sizes) == 0 && given.Load() < mostUnsavedResults {
			time.Sleep(time.Millisecond)
		}
		if out := int(given.Load()) - reported; out > mostUnsavedResults+2*4 {
			t.Errorf("%d subtasks were out at once", out)
		}
		sizes, reported = append(sizes, len(results)), reported+len(results)
	}}, newCountdown)
	if reported != n || sizes[0]+sizes[1] < mostUnsavedResults-4 {
		t.Errorf("%d were reported, at first %v at a time", reported, sizes[:2])
	}
}

func TestSubtasksWithFilesKeepTheirRoomUntilReported(t *testing.T) {
	var given, reported atomic.Int64
	next := numbered(100, "1", &given)
	runPair(t, 0, &hooks{
		fetch: func(ctx context.Context, limit int) ([]runner.Subtask, error) {
			subtasks, err := next(ctx, limit)
			for i := range subtasks {
				subtasks[i].Outputs = map[string]string{"video": "path"}
			}
			if out := given.Load() - reported.Load(); out > 4 {
				t.Errorf("%d subtasks are out", out)
			}
			return subtasks, err
		},
		report: func(results []runner.Result) {
			time.Sleep(time.Millisecond)
			reported.Add(int64(len(results)))
		},
	}, newCountdown)
}

func TestAnUrgentSubtaskNeedsNoRoom(t *testing.T) {
	var given atomic.Int64
	var got []string
	asked, h := false, &hooks{fetch: numbered(4, "-1", &given), cancels: make(chan string, 4)}
	h.urgent = func(ctx context.Context, _ int) ([]runner.Subtask, error) {
		if asked {
			<-ctx.Done()
			return nil, ctx.Err()
		}
		for asked = true; given.Load() < 4; {
			time.Sleep(time.Millisecond)
		}
		return []runner.Subtask{{ID: "chat", Payload: []byte("2")}}, nil
	}
	h.report = func(results []runner.Result) {
		for _, r := range results {
			got = append(got, outcome(r))
		}
		for i := 0; i < 4 && len(got) == 1; i++ {
			h.cancels <- strconv.Itoa(i)
		}
	}
	runPair(t, 0, h, newCountdown)
	if want := []string{"chat done", "0 cancelled", "1 cancelled", "2 cancelled", "3 cancelled"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestACancelThatOvertakesItsSubtaskIsKeptForAMoment(t *testing.T) {
	l := &lead{observer: unobserved{}, held: map[uint64]*entry{}, byID: map[string]*entry{}, early: map[string]time.Time{}}
	l.cancel("fresh")
	l.early["fresh"], l.early["stale"] = l.early["fresh"].Add(time.Hour), time.Now().Add(-2*earlyCancel)
	held := l.hold(&lane{}, []runner.Subtask{{ID: "fresh"}, {ID: "stale"}})
	if len(held) != 1 || held[0].ID != "stale" || len(l.ended) != 1 || outcome(l.ended[0].result) != "fresh cancelled" {
		t.Fatalf("held %v, ended %v", held, l.ended)
	}
	if l.cancel("fresh"); len(l.early) > 0 || len(l.ended) != 1 {
		t.Error("a repeated cancel was kept for the next attempt")
	}
}

// waiter is a Blocking runner. In its first tick the lead tells of progress and waits
// until the cancel that follows has been reported. The other rank then dawdles.
type waiter struct {
	countdown
	g         collective.Group
	dawdle    time.Duration
	tell      func(uint64, []byte)
	reported  chan struct{}
	firstTick []uint64
}

func (w *waiter) Attach(tell func(uint64, []byte)) { w.tell = tell }

func (w *waiter) Step(emit runner.Emit) (uint64, error) {
	if w.firstTick == nil {
		w.firstTick = slices.Clone(w.admitted)
		if IsLead(w.g) {
			w.tell(w.admitted[1], []byte("half way"))
			<-w.reported
		}
		if err := w.g.Exchange(0, make([]uint64, 2)); err != nil {
			return 0, err
		}
		if !IsLead(w.g) {
			time.Sleep(w.dawdle)
		}
	}
	return w.countdown.Step(emit)
}

func TestABlockingTickTellsHearsAndIsNotBlamed(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	const patience = 3 * time.Second
	var given atomic.Int64
	var got []string
	h := &hooks{fetch: numbered(3, "1", &given), cancels: make(chan string, 1)}
	h.partial = func(id string, data []byte) {
		got = append(got, id+" "+string(data))
		h.cancels <- id
	}
	reported := make(chan struct{}, 3)
	h.report = func(results []runner.Result) {
		for _, r := range results {
			got = append(got, outcome(r))
		}
		reported <- struct{}{}
	}
	var waiters [2]*waiter
	runPair(t, patience, h, func(g collective.Group) runner.Runner {
		waiters[g.Rank()] = &waiter{countdown: countdown{left: map[uint64]int{}}, g: g, dawdle: patience * 3 / 2, reported: reported}
		return waiters[g.Rank()]
	})
	slices.Sort(got[2:])
	if want := []string{"1 half way", "1 cancelled", "0 done", "2 done"}; !slices.Equal(got, want) || len(waiters[0].firstTick) != 3 {
		t.Errorf("got %q, with %v in the first tick", got, waiters[0].firstTick)
	}
}

// roomy is a countdown with the capacity of a model.
type roomy struct{ countdown }

func (*roomy) Capacity() int { return 256 }

// BenchmarkNoOp is the loop's own cost on two ranks, with a source that takes as long to report as a disk to sync.
func BenchmarkNoOp(b *testing.B) {
	var given atomic.Int64
	runPair(b, 0, &hooks{fetch: numbered(b.N, "1", &given), report: func([]runner.Result) { time.Sleep(10 * time.Millisecond) }},
		func(collective.Group) runner.Runner { return &roomy{countdown{left: map[uint64]int{}}} })
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "subtasks/s")
}

// slowOpener is a countdown whose Open of "slow" lasts until its subtask is no longer wanted.
type slowOpener struct {
	countdown
	gaveUp chan struct{}
}

func (*slowOpener) OpensConcurrently() {}

func (o *slowOpener) Open(s runner.Subtask) ([]byte, runner.Collector, *runner.Failure) {
	if string(s.Payload) != "slow" {
		return o.countdown.Open(s)
	}
	<-s.Context().Done()
	close(o.gaveUp)
	return nil, nil, &runner.Failure{Code: "too late to count"}
}

func TestASlowOpenHoldsUpNoOtherAndCanBeCancelled(t *testing.T) {
	var got []string
	source, gaveUp := &hooks{cancels: make(chan string, 1)}, make(chan struct{})
	source.fetch = func(context.Context, int) ([]runner.Subtask, error) {
		return []runner.Subtask{{ID: "a", Payload: []byte("slow")}, {ID: "b", Payload: []byte("1")}}, io.EOF
	}
	source.report = func(results []runner.Result) {
		for _, r := range results {
			if got = append(got, outcome(r)); r.ID == "b" {
				source.cancels <- "a"
			}
		}
	}
	runPair(t, 0, source, func(collective.Group) runner.Runner {
		return &slowOpener{countdown{left: map[uint64]int{}}, gaveUp}
	})
	<-gaveUp
	if want := []string{"b done", "a cancelled"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
