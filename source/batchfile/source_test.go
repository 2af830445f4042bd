package batchfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"

	"lockstep/internal/permanent"
	"lockstep/runner"
	"lockstep/source/lease"
)

func numbered(n int) []string {
	lines := make([]string, n)
	for i := range lines {
		lines[i] = requestLine("r"+strconv.Itoa(i), "p"+strconv.Itoa(i))
	}
	return lines
}

func TestLineShapes(t *testing.T) {
	o := newJob(t, requestLine("ok", "x"), requestLine("long", "bad"), "{oops", requestLine("gone", "x"), requestLine("garbled", "x"))
	f := open(t, o)
	subtasks, err := f.Fetch(t.Context(), 10)
	must(t, err)
	equal(t, "payload", string(subtasks[0].Payload), requestLine("ok", "x"))
	must(t, f.Report([]runner.Result{
		{ID: "garbled", Output: []byte(`{"a":`)},
		{ID: "gone", Failure: &runner.Failure{Code: runner.CodeCancelled, Message: "said \"no\"\n\xff"}},
		answer(subtasks[1], jobA),
		{ID: "ok", Output: []byte("{\"t\": {\"<\":1,\n\"<\":2.50}}\n")},
	}))
	must(t, f.Finish(t.Context()))
	equal(t, "counts", f.Counts(), Counts{Total: 5, Succeeded: 1, Failed: 4})
	must(t, f.Close())

	got := strings.Split(regexp.MustCompile(`[0-9a-f]{16}`).ReplaceAllString(read(t, o.Output), "H"), "\n")
	stamp := func(line int) string {
		return fmt.Sprintf(`,"lockstep":{"version":2,"line":%d,"request_hash":"H","job_hash":"seed=0,weights=aaaaaaaaaaaa"}}`, line)
	}
	equal(t, "success", got[0], `{"id":"batch_req_H","custom_id":"ok","response":{"status_code":200,"request_id":"req_H","body":{"t":{"<":1,"<":2.50}}},"error":null`+stamp(1))
	equal(t, "rejection", got[1], `{"id":"batch_req_H","custom_id":"long","response":{"status_code":400,"request_id":"req_H","body":{"error":{"message":"input line 2: too long","type":"invalid_request_error","param":"prompt","code":"context_length_exceeded"}}},"error":{"code":"context_length_exceeded","message":"input line 2: too long"}`+stamp(2))
	equal(t, "other failure", got[3], `{"id":"batch_req_H","custom_id":"gone","response":null,"error":{"code":"cancelled","message":"input line 4: said \"no\"\n`+"\ufffd"+`"}`+stamp(4))
	equal(t, "all", digest(t, read(t, o.Output)), []string{"1 ok ", "2 long !context_length_exceeded", "3 null !invalid_json", "4 gone !cancelled", "5 garbled !invalid_output"})
}

func TestInterruptedRequestsAreWrittenAndBlockFinish(t *testing.T) {
	for _, code := range []string{runner.CodeInterrupted, runner.CodeRankFailed} {
		o := newJob(t, requests("a", "b")...)
		f := open(t, o)
		wantError(t, f.Finish(t.Context()), ErrIncomplete, "2 of 2")
		subtasks, err := f.Fetch(t.Context(), 2)
		must(t, err)
		must(t, f.Report([]runner.Result{answer(subtasks[1], jobA)}))
		wantError(t, f.Finish(t.Context()), ErrIncomplete, "1 of 2")
		must(t, f.Report([]runner.Result{{ID: "a", Failure: &runner.Failure{Code: code}}}))
		equal(t, "written through", digest(t, read(t, o.Output+".partial/000001.jsonl")), []string{"2 b @0", "1 a !" + code})
		equal(t, "counts", f.Counts(), Counts{Total: 2, Succeeded: 1, Interrupted: 1})
		wantError(t, f.Finish(t.Context()), ErrIncomplete, "1 of 2")
		must(t, f.Close())

		equal(t, "resumed", run(t, o, jobA, all), []string{"a"})
		wantOnlyOutput(t, o, unbroken(t, o, jobA))
	}
}

func TestResultIsStoredOnce(t *testing.T) {
	o := newJob(t, requests("a")...)
	f := open(t, o)
	subtasks, err := f.Fetch(t.Context(), 1)
	must(t, err)
	result := answer(subtasks[0], jobA)
	if err := f.Report([]runner.Result{result, result}); err == nil || !strings.Contains(err.Error(), `"a"`) {
		t.Fatalf("second report: %v", err)
	}
	equal(t, "stored", digest(t, read(t, o.Output+".partial/000001.jsonl")), []string{"1 a @0"})
}

func TestFetchReportAndCountsRunTogether(t *testing.T) {
	o := newJob(t, numbered(2*chunkEntries+3)...)
	f := open(t, o)
	fetched := make(chan []runner.Subtask, 4)
	var g errgroup.Group
	g.Go(func() error {
		defer close(fetched)
		for {
			subtasks, err := f.Fetch(t.Context(), 7)
			if err != nil {
				return err
			}
			fetched <- subtasks
		}
	})
	for subtasks := range fetched {
		for _, s := range subtasks {
			must(t, f.Report([]runner.Result{answer(s, jobA)}))
		}
		c := f.Counts()
		equal(t, "sum of counts", c.Succeeded+c.Running+c.Pending, c.Total)
	}
	wantError(t, g.Wait(), io.EOF)
	must(t, f.Finish(t.Context()))
	lines := digest(t, read(t, o.Output))
	equal(t, "lines", len(lines), 2*chunkEntries+3)
	for i, l := range lines {
		if want := fmt.Sprintf("%d r%d p%d@0", i+1, i, i); l != want {
			t.Fatalf("got %q, want %q", l, want)
		}
	}
}

func TestCancelledFetchLosesNoRequest(t *testing.T) {
	f := open(t, newJob(t, requests("a", "b")...))
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := f.Fetch(ended, 2)
	wantError(t, err, context.Canceled)
	subtasks, err := f.Fetch(t.Context(), 2)
	must(t, err)
	equal(t, "fetched", len(subtasks), 2)
}

func TestCancelledOpenChangesNothing(t *testing.T) {
	o := newJob(t, requests("a")...)
	run(t, o, jobA, all)
	before := image(t, o)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	o.Overwrite = true
	_, err := Open(ended, o, jobA)
	wantError(t, err, context.Canceled)
	equal(t, "folder", image(t, o), before)
}

func TestInputChangedDuringRun(t *testing.T) {
	for name, tc := range map[string]struct {
		content string
		stored  int
		rename  bool
	}{
		"edited":    {jsonl(requests("a=1", "b=2", "c=X")), 2, false},
		"truncated": {jsonl(requests("a=1")), 1, false},
		"shifted":   {"\n" + jsonl(requests("a=1", "b=2", "c=3")), 0, false},
		"appended":  {jsonl(requests("a=1", "b=2", "c=3", "d=4")), 3, false},
		"replaced":  {jsonl(requests("d=4", "a=1", "b=2", "c=3")), 3, true},
	} {
		t.Run(name, func(t *testing.T) {
			o := newJob(t, requests("a=1", "b=2", "c=3")...)
			changing := o
			changing.afterStep = func(step string) {
				if strings.HasPrefix(step, "create a file") {
					if tc.rename {
						must(t, os.Remove(o.Input))
					}
					write(t, o.Input, tc.content)
				}
			}
			ran, err := drive(t.Context(), changing, jobA, all)
			wantError(t, err, ErrInputChanged, o.Input)
			equal(t, "answered before the change", len(ran), tc.stored)
			want := unbroken(t, o, jobA)
			equal(t, "run on resume", len(run(t, o, jobA, all)), strings.Count(want, "\n")-tc.stored)
			wantOnlyOutput(t, o, want)
		})
	}
}

func TestSecondRunIsRefused(t *testing.T) {
	slow(t)
	t.Parallel()
	o := newJob(t, requests("a")...)
	first := open(t, o)
	second := Options{Input: o.Input, Output: t.TempDir() + "/link.jsonl", Overwrite: true}
	must(t, os.Symlink(o.Output, second.Output))
	_, err := Open(t.Context(), second, jobA)
	host, _ := os.Hostname()
	wantError(t, err, permanent.ErrUsage, "another run", host, fmt.Sprint("pid ", os.Getpid()))
	must(t, first.Close())
	run(t, second, jobA, all)
	wantOnlyOutput(t, o, unbroken(t, o, jobA))
}

// A run is evicted after each of its steps in turn, and another does part of a
// different job before it goes on, unaware.
func TestEvictedRunDamagesNothing(t *testing.T) {
	slow(t)
	for _, overwrite := range []bool{false, true} {
		for at, reached := 0, true; reached; at++ {
			o := newJob(t, requests("a", "b")...)
			run(t, o, jobA, all)
			write(t, o.Input, jsonl(requests("a", "b", "c")))
			var successor disk
			steps := 0
			frozen := Options{Input: o.Input, Output: o.Output, Overwrite: overwrite, afterStep: func(string) {
				if steps++; steps-1 == at {
					must(t, os.RemoveAll(o.Output+leaseSuffix))
					run(t, Options{Input: o.Input, Output: o.Output, Overwrite: true}, jobB, []int{2, all}[at%2])
					successor = image(t, o)
				}
			}}
			_, err := drive(t.Context(), frozen, jobA, all)
			if reached = successor != nil; reached {
				equal(t, "the successor's files", image(t, o), successor)
				if err != nil && !errors.Is(err, lease.ErrLost) {
					t.Fatalf("evicted after step %d: %v", at, err)
				}
			} else if at < 7 {
				t.Fatalf("only %d steps", at)
			}
		}
	}
}

func TestMemoryPerLine(t *testing.T) {
	const lines = 48_000
	o := newJob(t, numbered(lines)...)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	open(t, o)
	runtime.ReadMemStats(&after)
	// Garbage counts too, so this bounds the peak.
	if perLine := (after.TotalAlloc - before.TotalAlloc) / lines; perLine > 100 {
		t.Fatalf("indexing allocated %d bytes a line", perLine)
	}
}
