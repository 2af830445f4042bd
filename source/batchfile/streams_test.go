package batchfile

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/internal/permanent"
	"lockstep/runner"
)

func fifo(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "pipe")
	must(t, syscall.Mkfifo(path, 0o600))
	return path
}

// piped returns a pipe that delivers content.
func piped(t *testing.T, content string) string {
	path := fifo(t)
	go func() { _ = os.WriteFile(path, []byte(content), 0o600) }() // the reader finds what is missing
	return path
}

// streamed turns o's output into a pipe. end closes the streams, and returns the lines that came through, sorted.
func streamed(t *testing.T, o *Options) (end func() []string) {
	o.Output = fifo(t)
	got := make(chan []byte, 1)
	go func(path string) {
		data, _ := os.ReadFile(path)
		got <- data
	}(o.Output)
	s, err := OpenStreams(t.Context(), *o, func() { t.Error("the stream broke") })
	must(t, err)
	o.Spool = s.Spool
	return func() []string {
		must(t, s.Close(t.Context()))
		return slices.Sorted(strings.Lines(string(<-got)))
	}
}

func TestAPipeIsSpooledPrivately(t *testing.T) {
	o := newJob(t, numbered(5)...)
	want, temporary := unbroken(t, o, jobA), t.TempDir()
	t.Setenv("TMPDIR", temporary)
	o.Input = piped(t, gzipped(read(t, o.Input)))
	s, err := OpenStreams(t.Context(), o, nil)
	must(t, err)
	o.Spool = s.Spool
	info, err := os.Stat(s.Spool.Input)
	must(t, err)
	equal(t, "mode", info.Mode(), 0o600)
	names, err := os.ReadDir(temporary)
	must(t, err)
	equal(t, "names in TMPDIR", len(names), 0)

	equal(t, "requests run", len(run(t, o, jobA, 2))+len(run(t, o, jobA, all)), 5)
	wantOnlyOutput(t, o, want)
	must(t, s.Close(t.Context()))
}

// An attempt may die after any byte of its results.
func TestEachResultIsStreamedOnceWhereverAnAttemptDies(t *testing.T) {
	job := newJob(t, append(requests("a=1", "b=bad", "a=2", "c=3"), "{")...)
	whole := unbroken(t, job, jobA)
	want := slices.Sorted(strings.Lines(whole))
	for cut := range len(whole) + 1 {
		if near := whole[max(cut-2, 0):min(cut+2, len(whole))]; cut%97 != 0 && !strings.Contains(near, "\n") {
			continue
		}
		o := job
		end := streamed(t, &o)
		must(t, os.WriteFile(o.Spool.Results, []byte(whole[:cut]), 0))
		o.Restarted = true
		run(t, o, jobA, all)
		last := open(t, o)
		equal(t, "counts", last.Counts(), Counts{Total: 5, Kept: 2, Failed: 3})
		must(t, last.Close())
		equal(t, "the stream", end(), want)
	}
}

func TestUnfinishedRequestsAreNotStreamed(t *testing.T) {
	o := newJob(t, requests("a=1", "b=2")...)
	want := slices.Sorted(strings.Lines(unbroken(t, o, jobA)))
	end := streamed(t, &o)
	f := open(t, o)
	_, err := f.Fetch(t.Context(), 2)
	must(t, err)
	must(t, f.Report([]runner.Result{{ID: "a", Failure: runner.Interrupted}, {ID: "b", Failure: &runner.Failure{Code: runner.CodeRankFailed}}}))
	must(t, f.Close())
	equal(t, "run after the restart", run(t, o, jobA, all), []string{"a", "b"})
	equal(t, "the stream", end(), want)
}

func TestARestartOfAStreamedJobNeedsTheSameJob(t *testing.T) {
	o := newJob(t, requests("a=1", "b=2")...)
	end := streamed(t, &o)
	run(t, o, jobA, 1)
	_, err := drive(t.Context(), o, jobB, all)
	wantError(t, err, permanent.ErrUsage, "seed was")
	write(t, o.Input, jsonl(requests("a=edited", "b=2")))
	_, err = drive(t.Context(), o, jobA, all)
	wantError(t, err, ErrInputChanged)
	equal(t, "results", len(end()), 1)
}

func TestAStopDoesNotWaitForAPipe(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	slow(t)
	stopped, stop := context.WithCancel(t.Context())
	stop()
	o := newJob(t)
	o.Input = fifo(t)
	_, err := OpenStreams(stopped, o, nil)
	wantError(t, err, context.Canceled)

	unread, out, err := os.Pipe()
	must(t, err)
	defer func() { _ = unread.Close() }()
	one := unbroken(t, newJob(t, requests("a")...), jobA)
	r := startRelay(strings.NewReader(strings.Repeat(one, 10_000)), func() (*os.File, error) { return out, nil }, func() {})
	wantError(t, r.drain(stopped), context.Canceled, "had not taken")
}

func TestAFullOutputStopsTheJob(t *testing.T) {
	o := newJob(t, requests("a")...)
	o.Output = "/dev/full"
	broken := make(chan struct{})
	s, err := OpenStreams(t.Context(), o, func() { close(broken) })
	must(t, err)
	o.Spool = s.Spool
	run(t, o, jobA, all)
	<-broken
	wantError(t, s.Close(t.Context()), syscall.ENOSPC, "make room")
}
