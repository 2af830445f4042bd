package batchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"testing"

	"lockstep/runner"
)

// crashKind is what a File hears of a crash.
type crashKind string

const (
	leadKilled crashKind = "nothing, as its own process dies"
	rankFailed crashKind = "a report, and then it is closed"
	requeued   crashKind = "a requeue, and it stays open"
)

func eachCrashKind(t *testing.T, test func(*testing.T, crashKind)) {
	for name, kind := range map[string]crashKind{"lead": leadKilled, "rank": rankFailed, "replica": requeued} {
		t.Run(name, func(t *testing.T) { t.Parallel(); test(t, kind) })
	}
}

// supervised is a job under a supervisor, on a group that crashes on certain batches.
type supervised struct {
	o           Options
	kind        crashKind
	width       int // of a batch
	maxRestarts int
	crashesOn   func(batch []runner.Subtask) bool

	batches [][]string // the ids that ran together
	crashes int
}

func poisoned(batch []runner.Subtask) bool {
	return slices.ContainsFunc(batch, func(s runner.Subtask) bool { return bytes.Contains(s.Payload, []byte("poison")) })
}

// run reports whether the job finished before its restarts ran out.
func (s *supervised) run(t *testing.T) bool {
	t.Helper()
	o, left := s.o, s.maxRestarts
	o.Progress = func() { left = s.maxRestarts }
	for f := open(t, o); ; {
		batch, err := f.Fetch(t.Context(), s.width)
		if errors.Is(err, io.EOF) {
			must(t, errors.Join(f.Finish(t.Context()), f.Close()))
			return true
		}
		must(t, err)
		var ids []string
		var answers, failures []runner.Result
		for _, subtask := range batch {
			ids, answers = append(ids, subtask.ID), append(answers, answer(subtask, jobA))
			failures = append(failures, runner.Result{ID: subtask.ID, Failure: &runner.Failure{Code: runner.CodeRankFailed}})
		}
		if s.batches = append(s.batches, ids); !s.crashesOn(batch) {
			must(t, f.Report(answers))
			continue
		}

		s.crashes++
		switch s.kind {
		case leadKilled:
			atDeath := image(t, o)
			maps.DeleteFunc(atDeath, func(name, _ string) bool { return strings.Contains(name, leaseSuffix) })
			must(t, f.Close())
			atDeath.restore(t, o)
		case rankFailed:
			must(t, errors.Join(f.Report(failures), f.Close()))
		case requeued:
			must(t, f.Requeue(batch))
		}
		if left--; left < 0 {
			must(t, f.Close())
			return false
		}
		if s.kind != requeued {
			o.Restarted = true
			f = open(t, o)
		}
	}
}

func condemnedIDs(t *testing.T, text string) (ids []string) {
	t.Helper()
	for _, l := range parseOutput(t, text) {
		if l.Error != nil && l.Error.Code == codeRequestCrashed {
			ids = append(ids, *l.CustomID)
		}
	}
	return ids
}

func TestOneCrashChangesNothing(t *testing.T) {
	eachCrashKind(t, func(t *testing.T, kind crashKind) {
		s := &supervised{o: newJob(t, numbered(6)...), kind: kind, width: 3, maxRestarts: 1}
		s.crashesOn = func([]runner.Subtask) bool { return s.crashes == 0 }
		equal(t, "finished", s.run(t), true)
		equal(t, "batches", s.batches, [][]string{{"r0", "r1", "r2"}, {"r0", "r1", "r2"}, {"r3", "r4", "r5"}})
		wantOnlyOutput(t, s.o, unbroken(t, s.o, jobA))
	})
}

func TestOnlyTheGuiltyAreCondemned(t *testing.T) {
	for name, tc := range map[string]struct {
		requests, width int
		guilty          []int
	}{
		"first":               {6, 3, []int{0}},
		"last, with no other": {4, 3, []int{3}},
		"a whole batch":       {12, 5, []int{5, 6, 7, 8, 9}},
		"in a wide batch":     {500, 400, []int{123}},
	} {
		t.Run(name, func(t *testing.T) {
			eachCrashKind(t, func(t *testing.T, kind crashKind) {
				lines := numbered(tc.requests)
				var guilty []string
				for _, i := range tc.guilty {
					guilty = append(guilty, fmt.Sprint("r", i))
					lines[i] = requestLine(fmt.Sprint("r", i), "poison")
				}
				s := &supervised{o: newJob(t, lines...), kind: kind, width: tc.width, maxRestarts: 2, crashesOn: poisoned}
				equal(t, "finished", s.run(t), true)
				got, want := digest(t, read(t, s.o.Output)), digest(t, unbroken(t, s.o, jobA))
				for n, i := range tc.guilty {
					want[i] = fmt.Sprintf("%d %s !%s", i+1, guilty[n], codeRequestCrashed)
					alone := slices.DeleteFunc(slices.Clone(s.batches), func(b []string) bool { return !slices.Equal(b, guilty[n:n+1]) })
					if len(alone) < 2 {
						t.Errorf("%s ran alone %d times", guilty[n], len(alone))
					}
				}
				equal(t, "output", got, want)
				if len(s.batches) > 100 {
					t.Errorf("it took %d batches", len(s.batches))
				}
			})
		})
	}
}

func TestACondemnedRequestStaysFailedUntilItIsEdited(t *testing.T) {
	eachCrashKind(t, func(t *testing.T, kind crashKind) {
		s := &supervised{o: newJob(t, requests("a", "b=poison", "c")...), kind: kind, width: 3, maxRestarts: 3, crashesOn: poisoned}
		equal(t, "finished", s.run(t), true)
		o, first := s.o, read(t, s.o.Output)
		watched := o
		watched.afterStep = func(step string) {
			if !strings.HasPrefix(step, "remove") {
				t.Errorf("a finished job took the step %q", step)
			}
		}
		equal(t, "ran", run(t, watched, jobA, all), nil)
		wantOnlyOutput(t, o, first)

		write(t, o.Output, strings.Join(slices.Delete(strings.SplitAfter(first, "\n"), 1, 2), ""))
		equal(t, "ran once its line is deleted", run(t, o, jobA, all), []string{"b"})
		write(t, o.Output, first)

		write(t, o.Input, jsonl(requests("d", "e", "c", "b=poison", "a")))
		equal(t, "ran", run(t, o, jobA, 1), []string{"d"})
		equal(t, "ran", run(t, o, jobA, all), []string{"e"})
		equal(t, "line 4", digest(t, read(t, o.Output))[3], "4 b !"+codeRequestCrashed)

		write(t, o.Input, jsonl(requests("d", "e", "c", "b=mended", "a")))
		equal(t, "ran", run(t, o, jobA, all), []string{"b"})
		wantOnlyOutput(t, o, unbroken(t, o, jobA))
	})
}

func TestAGroupThatCrashesOnEverythingCondemnsNobodyAndEnds(t *testing.T) {
	for _, earlier := range []int{0, 2} {
		eachCrashKind(t, func(t *testing.T, kind crashKind) {
			o := newJob(t, numbered(5)...)
			run(t, o, jobA, earlier)
			for range 2 {
				s := &supervised{o: o, kind: kind, width: 3, maxRestarts: 9, crashesOn: func([]runner.Subtask) bool { return true }}
				equal(t, "finished", s.run(t), false)
				equal(t, "crashes", s.crashes, 10)
			}
			mended := &supervised{o: o, kind: kind, width: 3, crashesOn: poisoned}
			equal(t, "finished", mended.run(t), true)
			wantOnlyOutput(t, o, unbroken(t, o, jobA))
		})
	}
}

func TestKillsOfTheWholeJobCountForNothing(t *testing.T) {
	for _, kind := range []crashKind{leadKilled, rankFailed} { // the lead may see another rank die first
		s := &supervised{o: newJob(t, requests("a", "b", "c=poison", "d")...), kind: kind, width: 2, crashesOn: poisoned}
		for range 8 {
			equal(t, "finished", s.run(t), false)
			equal(t, "the last batch", s.batches[len(s.batches)-1], []string{"c", "d"})
		}
		run(t, s.o, jobA, all)
		equal(t, "condemned", condemnedIDs(t, read(t, s.o.Output)), nil)
	}
}

func TestATrialWaitsForAllElseAndAllElseForIt(t *testing.T) {
	f := open(t, newJob(t, numbered(4)...))
	fetch := func(want string) []runner.Subtask {
		t.Helper()
		got, err := f.Fetch(t.Context(), 1)
		must(t, err)
		equal(t, "fetched", got[0].ID, want)
		return got
	}
	// blockedUntil checks that Fetch returns want only once a subtask has been answered.
	blockedUntil := func(answered []runner.Subtask, want string) []runner.Subtask {
		t.Helper()
		ctx, cancel := context.WithTimeout(t.Context(), syncInterval/10)
		defer cancel()
		_, err := f.Fetch(ctx, 1)
		wantError(t, err, context.DeadlineExceeded)
		reported := make(chan error)
		go func() { reported <- f.Report([]runner.Result{answer(answered[0], jobA)}) }()
		defer func() { must(t, <-reported) }()
		return fetch(want)
	}
	elsewhere := fetch("r0")
	must(t, f.Requeue(fetch("r1")))
	must(t, f.Requeue(fetch("r1")))
	equal(t, "counts", f.Counts(), Counts{Total: 4, Running: 1, Pending: 3})
	blockedUntil(blockedUntil(elsewhere, "r1"), "r2")
}

func FuzzLedger(f *testing.F) {
	f.Add("start 1f 1\ncrash 1f 1\nalone 1f 1\nstart 2 2\nstop 2 2\nsettled 3 3\nstart 4\x00\x00", true)
	f.Fuzz(func(t *testing.T, text string, restarted bool) {
		first, second := ledger{requests: map[uint64]history{}}, ledger{requests: map[uint64]history{}}
		must(t, first.replay(strings.NewReader(text), restarted))
		must(t, second.replay(bytes.NewReader(first.summary()), restarted))
		if !maps.Equal(first.requests, second.requests) {
			t.Fatalf("%v is summed up as %v", first.requests, second.requests)
		}
	})
}
