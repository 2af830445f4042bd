package dispatch

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lockstep/internal/convert"
	"lockstep/runner"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/feed"
	"lockstep/source/staging"
	"lockstep/source/worker"
)

// staged is a pipeline of one stage for the model, without retries.
func staged(stage pipeline.Stage) *pipeline.Pipeline {
	stage.Name, stage.Runner = "run", pipeline.Model("m")
	return &pipeline.Pipeline{Name: "test", Inputs: stage.Inputs, Stages: []pipeline.Stage{stage}}
}

func TestWorkGoesToTheLeastLoadedWorkerThatCanDoIt(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	loaded, idle := s.join(model("loaded")), s.join(model("idle"))
	unable := s.join(feed.Profile{ID: "unable", Handler: "m", Slots: 8, Capacity: 8})
	s.submit(plain, 2)
	s.fetch(loaded, 2)

	got := make(chan int, 3)
	for i, c := range []*worker.Client{loaded, idle, unable} {
		go func() {
			subtasks, _ := c.Fetch(s.ctx, 6)
			got <- 10*i + len(subtasks)
		}()
	}
	eventually(t, "all wait", func() (all bool) {
		s.locked(func() {
			all = len(s.sessions["loaded"].wants)+len(s.sessions["idle"].wants)+len(s.sessions["unable"].wants) == 3
		})
		return all
	})
	s.submit(plain, 4)
	first, second := receive(t, got), receive(t, got)
	expect(t, [2]int{min(first, second), max(first, second)}, [2]int{1, 13})
}

func TestAWorkerThatEndsGivesUpItsLeasesAtOnce(t *testing.T) {
	for name, c := range map[string]struct {
		end  func(*site, *worker.Client, []runner.Subtask)
		want string
	}{
		"is interrupted": {func(s *site, c *worker.Client, held []runner.Subtask) { s.report(c, held, "", runner.Interrupted) }, `map["other":2]`},
		"leaves":         {func(_ *site, c *worker.Client, _ []runner.Subtask) { c.Close() }, "map[worker_lost:2]"},
		"starts again": {func(s *site, c *worker.Client, _ []runner.Subtask) {
			s.join(model("first"))
			receive(s.t, c.Alive().Done())
			expectError(s.t, context.Cause(c.Alive()), worker.ErrRefused)
		}, "map[worker_lost:2]"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSite(t, newPlace(t), Options{})
			ids, first := s.submit(staged(pipeline.Stage{}), 2), s.join(model("first"))
			c.end(s, first, s.fetch(first, 2))
			if strings.Contains(c.want, "other") {
				other := s.join(model("other"))
				s.report(other, s.fetch(other, 2), "other", nil)
			}
			expect(t, s.outcomes(ids...), c.want)
		})
	}
}

func TestASilentWorkerLosesItsLeases(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	ids := s.submit(staged(pipeline.Stage{}), 1)
	session, _, err := s.store.Join(s.ctx, "silent", []byte("{}"), nil)
	must(t, err)
	_, _, err = s.store.Claim(s.ctx, session, offers(model("silent")), 1)
	must(t, err)
	s.close()
	s = newSite(t, s.place, Options{LeaseTimeout: 200 * time.Millisecond})
	expect(t, s.outcomes(ids...), "map[worker_lost:1]")
	expect(t, len(s.fleetNow()), 0)
}

func TestAWorkerThatHangsUpLosesItsLeasesUnlessItReturns(t *testing.T) {
	s := newSite(t, newPlace(t), Options{Rejoin: time.Millisecond})
	attend := func(a worker.Arrival) *session {
		found, err := s.Open(s.ctx, a, new(worker.Notifier))
		must(t, err)
		return found.(*session)
	}
	ids, first := s.submit(staged(pipeline.Stage{}), 2), attend(worker.Arrival{Profile: model("w")})
	held, err := first.Fetch(s.ctx, 2)
	must(t, err)
	second := attend(worker.Arrival{Profile: model("w"), Resumed: true,
		Held: convert.All(held, func(s runner.Subtask) worker.Lease { return worker.Lease{ID: s.ID, Attempt: s.Attempt} })})
	first.awaitReturn()
	must(t, second.Report(results(held[:1], "kept", nil)))
	second.Close()
	expect(t, s.outcomes(ids...), `map["kept":1 worker_lost:1]`)
	expect(t, len(s.fleetNow()), 0)
}

func TestACancelReachesTheWorkerAndResumeRunsTheTaskAgain(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	ids, c := s.submit(plain, 1), s.join(model("w"))
	stale := s.fetch(c, 1)
	must(t, s.store.Cancel(s.ctx, ids[0]))
	expect(t, receive(t, c.Cancels()), stale[0].ID)
	expect(t, s.outcomes(ids...), "map[cancelled:1]")

	// The new attempt is leased while the old one runs, and must wait for it.
	must(t, s.store.Resume(s.ctx, ids[0]))
	fetched := make(chan []runner.Subtask, 1)
	go func() {
		subtasks, _ := c.Fetch(s.ctx, 1)
		fetched <- subtasks
	}()
	eventually(t, "it is leased", func() bool { return s.Counts().Leased == 2 })
	expect(t, len(fetched), 0)
	s.report(c, stale, "stale", nil)
	current := receive(t, fetched)
	s.report(c, current, "current", nil)
	s.report(c, current, "repeated", nil)
	expect(t, s.outcomes(ids...), `map["current":1]`)
	counts := s.Counts()
	expect(t, [3]int64{counts.Stored, counts.Stale, counts.Repeated}, [3]int64{1, 1, 1})
}

func TestATimeoutEndsTheLease(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	ids, c := s.submit(staged(pipeline.Stage{Timeout: time.Millisecond}), 1), s.join(model("w"))
	held := s.fetch(c, 1)
	expect(t, receive(t, c.Cancels()), held[0].ID)
	expect(t, s.outcomes(ids...), "map[timeout:1]")
}

func TestABatchGoesWhenFullOrAtItsDeadline(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	c := s.join(model("w"))
	for _, step := range []struct {
		deadline     time.Duration
		queued, want int
	}{{50 * time.Millisecond, 2, 2}, {time.Hour, 4, 3}} {
		s.submit(staged(pipeline.Stage{BatchSize: 3, BatchDeadline: step.deadline}), step.queued)
		batch, err := c.Fetch(s.ctx, 8)
		must(t, err)
		expect(t, len(batch), step.want)
	}
}

func TestOnlyWhatCanWaitIsLeasedBeyondAHandlersCapacity(t *testing.T) {
	for name, c := range map[string]struct {
		stage pipeline.Stage
		want  int
	}{
		"plain":       {pipeline.Stage{Retries: 1}, 8},
		"one attempt": {pipeline.Stage{}, 2},
		"timeout":     {pipeline.Stage{Retries: 1, Timeout: time.Hour}, 2},
		"files":       {pipeline.Stage{Retries: 1, Outputs: []string{"video"}}, 2},
		"limited":     {pipeline.Stage{Retries: 1, Concurrency: 5}, 2},
	} {
		s, p := newSite(t, newPlace(t), Options{}), staged(c.stage)
		p.Stages[0].Runner = pipeline.Handler("h")
		s.submit(p, 8)
		s.submit(pipeline.Single(pipeline.Handler("h")), 8) // which must not pass them
		held, err := s.join(feed.Profile{ID: "w", Handler: "h", Slots: 1, Capacity: 2}).Fetch(s.ctx, 8)
		if must(t, err); len(held) != c.want {
			t.Errorf("%s: %d were leased, want %d", name, len(held), c.want)
		}
	}
}

func TestAWorkerRidesOutARestart(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	ids, c := s.submit(staged(pipeline.Stage{Outputs: []string{"video"}}), 3), s.join(model("w"))
	held := s.fetch(c, 3)
	s.close()
	must(t, c.Report(results(held[:1], "meanwhile", nil)))

	// While it is away, another server on the same state cancels one of its tasks.
	elsewhere := newSite(t, place{Dir: s.Dir, Address: reservePort(t)}, Options{})
	must(t, elsewhere.store.Cancel(s.ctx, ids[2]))
	elsewhere.close()

	s = newSite(t, s.place, Options{})
	expect(t, receive(t, c.Cancels()), held[2].ID)
	must(t, c.Put(s.ctx, file(held[1], "video"), write(t, "frames")))
	s.report(c, held[1:], "after", nil)
	expect(t, s.outcomes(ids...), `map["after":1 "meanwhile":1 cancelled:1]`)
	c.Close()
}

func TestAWorkerGivesUpAfterTheOutage(t *testing.T) {
	s := newPlace(t)
	_, err := worker.Join(t.Context(), worker.JoinOptions{Profile: model("w"), Servers: []string{s.Address}, Token: token, Outage: time.Millisecond})
	if expectError(t, err, worker.ErrCutOff); errors.Is(err, worker.ErrRefused) || !strings.Contains(err.Error(), s.Address) {
		t.Fatal(err)
	}
}

func file(s runner.Subtask, name string) staging.File {
	return staging.File{ID: s.ID, Attempt: s.Attempt, Name: name}
}

func write(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func TestFilesAreFencedByTheLease(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	image, upload := strings.Repeat("pixels ", 100_000), store.File{ID: "upload", Purpose: "task"}
	_, err := s.data.Put(s.ctx, upload.Blob(), strings.NewReader(image), -1)
	must(t, err)
	_, err = s.store.AddFile(s.ctx, upload)
	must(t, err)
	p := staged(pipeline.Stage{Inputs: []string{"image"}, Outputs: []string{"video"}})
	ids, err := s.store.Submit(s.ctx, store.Submission{Pipeline: p, Params: []byte("{}"), Inputs: map[string]string{"image": upload.ID}})
	must(t, err)

	first, second := s.join(model("first")), s.join(model("second"))
	stale := s.fetch(first, 1)
	s.report(first, stale, "", runner.Interrupted)
	source := staging.New(s.ctx, second, second, t.TempDir())
	current, err := source.Fetch(s.ctx, 1)
	must(t, err)
	input, err := os.ReadFile(current[0].Inputs["image"])
	must(t, err)

	path, sessions := write(t, "stale"), s.Counts().Sessions
	for want, err := range map[string]error{
		"no longer holds":         first.Put(s.ctx, file(stale[0], "video"), path),
		"longer holds":            first.Get(s.ctx, file(current[0], "image"), path),
		`no output "image"`:       second.Put(s.ctx, file(current[0], "image"), path),
		`no input "files/upload"`: second.Get(s.ctx, file(current[0], upload.Blob()), path),
		"is a directory":          second.Put(s.ctx, file(current[0], "video"), t.TempDir()),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}

	must(t, os.WriteFile(current[0].Outputs["video"], append(input, "moving"...), 0o600))
	must(t, source.Report(results(current, "done", nil)))
	tasks, err := s.store.Wait(s.ctx, ids...)
	must(t, err)
	stored, _, err := s.data.Get(s.ctx, tasks[0].Stages[0].Files["video"])
	must(t, err)
	defer stored.Close()
	video, err := io.ReadAll(stored)
	must(t, err)
	expect(t, string(video) == image+"moving", true)
	expect(t, s.Counts().Sessions, sessions) // a file's fault is not its session's
}
