package dispatch

import (
	"context"
	"io"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"lockstep/internal/auth"
	"lockstep/runner"
	"lockstep/service/store"
	"lockstep/source/feed"
	"lockstep/source/worker"
	"lockstep/source/worker/workerpb"
)

func TestDrainAndStop(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	first, second, other := s.join(model("node/0")), s.join(model("node/1")), s.join(model("node2"))
	ids := s.submit(plain, 1)
	held := s.fetch(first, 1)

	n, err := worker.Order(s.ctx, s.Address, token, "node", false)
	must(t, err)
	expect(t, n, 1)
	ids = append(ids, s.submit(plain, 1)...)
	for _, c := range []*worker.Client{first, second} {
		_, err = c.Fetch(s.ctx, 1)
		expectError(t, err, io.EOF)
		expect(t, c.Orders(), feed.Orders{Drain: true})
	}
	s.report(first, held, "done", nil)
	s.report(other, s.fetch(other, 1), "done", nil)
	expect(t, s.outcomes(ids...), `map["done":2]`)

	n, err = worker.Order(s.ctx, s.Address, token, "", true)
	must(t, err)
	expect(t, n, 2)
	for _, c := range []*worker.Client{first, second, other} {
		receive(t, c.Stopping())
		c.Close()
	}
	expect(t, len(s.fleetNow()), 0)
	if _, err = worker.Order(s.ctx, s.Address, token, "node", true); err == nil || !strings.Contains(err.Error(), `worker "node": not found`) {
		t.Fatal(err)
	}
}

func TestHeartbeatsTellVitalsAndProgress(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newSite(t, newPlace(t), Options{})
	profile := model("w")
	profile.Devices = []feed.Device{{Name: "cuda", Memory: 80 << 30}}
	c := s.joinWith(worker.JoinOptions{Profile: profile, GPU: func() (float64, int64) { return 97, 5 }, Usage: func() runner.Usage { return runner.Usage{OutputTokens: 7} }})
	s.submit(plain, 1)
	held := s.fetch(c, 1)[0]
	c.Partial(held.ID, held.Attempt, []byte(`{"step":3}`))
	var w Worker
	eventually(t, "a heartbeat tells all", func() bool {
		w = s.fleetNow()[0]
		return w.Load == 1 && w.Lag > 0 && string(w.Progress[held.ID]) == `{"step":3}`
	})
	if w.State() != "busy" || w.Devices[0] != profile.Devices[0] || w.Vitals.Memory == 0 || w.GPUPercent != 97 || w.OutputTokens != 7 || w.Host == "" {
		t.Fatalf("%+v", w)
	}
}

func TestAnEmptyWorkerIsToldWhatToLoad(t *testing.T) {
	s := newSite(t, newPlace(t), Options{Models: []Model{{"idle", 1}, {"m", 10}}})
	small, large := s.join(feed.Profile{ID: "a", Assignable: true, Memory: 9}), s.join(feed.Profile{ID: "b", Assignable: true, Memory: 10})
	ids := s.submit(plain, 3)
	receive(t, large.Ordered())
	expect(t, large.Orders(), feed.Orders{Model: "m"})
	eventually(t, "all servers can know", func() bool { return s.fleetNow()[0].State()+" "+s.fleetNow()[1].State() == "unassigned loading" })
	large.Close()
	large = s.join(model("b"))
	s.report(large, s.fetch(large, 3), "done", nil)
	expect(t, s.outcomes(ids...), `map["done":3]`)
	expect(t, small.Orders(), feed.Orders{})
}

// caller is a Call under way.
type caller struct {
	partials chan string
	leave    context.CancelFunc
	ended    chan error
	task     store.Task
}

func (s *site) call() *caller {
	ctx, leave := context.WithCancel(s.ctx)
	c := &caller{partials: make(chan string, 8), leave: leave, ended: make(chan error, 1)}
	go func() {
		var err error
		c.task, err = s.Call(ctx, store.Submission{Pipeline: plain, Params: []byte("{}")}, func(data []byte) error {
			c.partials <- string(data)
			return nil
		})
		c.ended <- err
	}()
	return c
}

// testCalls has callers at one server and a worker at another, or at the same.
func testCalls(t *testing.T, front, back *site) {
	w := back.join(model("w"))
	front.submit(plain, 20)
	back.fetch(w, 8) // which fills it
	begin := func() (*caller, []runner.Subtask) {
		c := front.call()
		held, err := w.FetchUrgent(back.ctx, 8)
		must(t, err)
		expect(t, len(held) == 1 && held[0].Stream, true)
		w.Partial(held[0].ID, held[0].Attempt, []byte("first"))
		expect(t, receive(t, c.partials), "first")
		return c, held
	}

	c, held := begin()
	long := strings.Repeat("long ", 4000)
	w.Partial(held[0].ID, held[0].Attempt, []byte(long))
	back.report(w, held, "whole", nil)
	must(t, receive(t, c.ended))
	expect(t, len(c.partials) == 1 && <-c.partials == long, true)
	expect(t, string(c.task.Stages[0].Output), `"whole"`)

	c, held = begin()
	c.leave()
	expectError(t, receive(t, c.ended), context.Canceled)
	expect(t, receive(t, w.Cancels()), held[0].ID)
	back.report(w, held, "", runner.Cancelled)

	c, held = begin()
	back.report(w, held, "", runner.Interrupted)
	held = back.fetch(w, 1) // ahead of the twelve that wait
	w.Partial(held[0].ID, held[0].Attempt, []byte("first"))
	expectError(t, receive(t, c.ended), ErrStreamBroken)
	expect(t, receive(t, w.Cancels()), held[0].ID)
	expect(t, len(c.partials), 0)
}

func TestCallsGoFirstStreamAndEndWithTheirCaller(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	testCalls(t, s, s)
}

func TestOnlyHealthNeedsNoToken(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	conn, err := grpc.NewClient(s.Address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	must(t, err)
	defer conn.Close()
	health, err := grpc_health_v1.NewHealthClient(conn).Check(s.ctx, &grpc_health_v1.HealthCheckRequest{})
	must(t, err)
	expect(t, health.GetStatus(), grpc_health_v1.HealthCheckResponse_SERVING)
	_, err = workerpb.NewWorkClient(conn).Command(s.ctx, &workerpb.CommandRequest{Stop: true})
	expect(t, status.Code(err), codes.Unauthenticated)

	_, err = worker.Join(s.ctx, worker.JoinOptions{Profile: model("w"), Servers: []string{s.Address}, Token: []byte("another token")})
	expectError(t, err, worker.ErrRefused)
	expectError(t, err, auth.ErrToken)
	expect(t, s.Counts().Sessions, 0)
}
