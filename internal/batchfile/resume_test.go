package batchfile

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
)

func TestResumeRunsFailedFixedAndAddedLines(t *testing.T) {
	o := newJob(t, requestLine("a", "1"), requestLine("b", "bad"), requestLine("c", "bad"), `{"custom_id":"d",`, requestLine("e", "5"))
	run(t, o, jobA, all)
	write(t, o.Input, jsonl(append([]string{"", `{ "body": {"prompt": "\u0035"}, "url": "/v1/completions", "method": "POST", "custom_id": "e" }` + "\r"},
		requests("new=6", "d=4", "c=bad", "b=2", "a=1")...)))

	f := open(t, o)
	equal(t, "counts", f.Counts(), Counts{Total: 6, Kept: 2, Pending: 4})
	if _, err := os.Stat(o.Output); err == nil {
		t.Fatal("the old output could pass for the new one")
	}
	must(t, f.Close())

	equal(t, "ran", run(t, o, jobA, all), []string{"new", "d", "c", "b"})
	equal(t, "output", digest(t, read(t, o.Output)), []string{"2 e 5@0", "3 new 6@0", "4 d 4@0", "5 c !context_length_exceeded", "6 b 2@0", "7 a 1@0"})
	wantOnlyOutput(t, o, unbroken(t, o, jobA))
}

func TestNothingToDoLeavesOutputUntouched(t *testing.T) {
	o := newJob(t, requestLine("a", "1"), "broken", requestLine("a", "2"), requestLine("b", "2"))
	run(t, o, jobA, all)
	before, err := os.Stat(o.Output)
	must(t, err)
	f := open(t, o)
	equal(t, "counts", f.Counts(), Counts{Total: 4, Kept: 2, Failed: 2})
	must(t, f.Finish(t.Context()))
	must(t, f.Close())
	after, err := os.Stat(o.Output)
	must(t, err)
	if !os.SameFile(before, after) || !before.ModTime().Equal(after.ModTime()) {
		t.Fatal("the output was rewritten")
	}
	wantOnlyOutput(t, o, unbroken(t, o, jobA))
}

func TestOutputIsRebuiltWithoutWork(t *testing.T) {
	a, b := requestLine("a", "1"), requestLine("b", "2")
	for name, lines := range map[string][]string{
		"reordered":        {b, a, "broken"},
		"moved down":       {"", a, b, "broken"},
		"bad line removed": {a, b},
		"bad line edited":  {a, b, `{"custom_id":"c"}`},
		"bad line added":   {a, b, "broken", "broken"},
	} {
		t.Run(name, func(t *testing.T) {
			o := newJob(t, a, b, "broken")
			run(t, o, jobA, all)
			write(t, o.Input, jsonl(lines))
			equal(t, "ran", run(t, o, jobA, all), nil)
			wantOnlyOutput(t, o, unbroken(t, o, jobA))
		})
	}
}

func TestChangesAreRefusedOrRedone(t *testing.T) {
	for _, done := range []int{3, all} {
		for name, tc := range map[string]struct {
			lines  []string
			says   string
			redone []string
		}{
			"edited":  {requests("a=1", "b=X", "c=Y"), `request "b" on line 2 was edited (and 1 more)`, []string{"b", "c"}},
			"removed": {requests("a=1", "c=3"), `request "b" was removed`, nil},
			"broken":  {append(requests("a=1", "b=2"), `{"custom_id":"c"`), `request "c" was removed or is no longer valid`, nil},
		} {
			t.Run(fmt.Sprint(name, done), func(t *testing.T) {
				o := newJob(t, requests("a=1", "b=2", "c=3")...)
				run(t, o, jobA, done)
				write(t, o.Input, jsonl(tc.lines))
				wantRefusal(t, o, jobA, tc.says, "--redo-changed", "--overwrite")
				o.RedoChanged = true
				equal(t, "redone", run(t, o, jobA, all), tc.redone)
				wantOnlyOutput(t, o, unbroken(t, o, jobA))
			})
		}
	}
}

func TestAnotherJobIsRefused(t *testing.T) {
	for _, done := range []int{1, all} {
		o := newJob(t, requests("a", "b")...)
		run(t, o, jobA, done)
		o.RedoChanged = true
		wantRefusal(t, o, jobB, `job: seed was "0" and is now "1";`, "--overwrite")
		wantRefusal(t, o, append(slices.Clone(jobA), Setting{Name: "stop", Value: "a=b,c"}), `job: stop was unset and is now "a%3Db%2Cc";`)
		o.Overwrite = true
		equal(t, "ran", run(t, o, jobB, all), []string{"a", "b"})
		wantOnlyOutput(t, o, unbroken(t, o, jobB))
	}
}

func TestFailuresOfAnotherJobAreNoObstacle(t *testing.T) {
	o := newJob(t, requests("a=bad")...)
	run(t, o, jobA, all)
	equal(t, "ran", run(t, o, jobB, all), []string{"a"})
	wantOnlyOutput(t, o, unbroken(t, o, jobB))
}

func TestUnrelatedFilesAreRefused(t *testing.T) {
	o := newJob(t, requests("a")...)
	ours := unbroken(t, o, jobA)
	for name, tc := range map[string]struct{ file, content, says string }{
		"text":          {"out.jsonl", "my thesis", "not an output of Lockstep"},
		"binary":        {"out.jsonl", "\x00\x01\x02", "not an output of Lockstep"},
		"OpenAI's":      {"out.jsonl", `{"id":"batch_req_1","custom_id":"a","response":{},"error":null}` + "\n", "not an output of Lockstep"},
		"a note added":  {"out.jsonl", ours + "checked by me\n", "line 2 of"},
		"later version": {"out.jsonl", `{"lockstep":{"version":2,"request_hash":[]}}`, "format version 2"},
		"partial file":  {"out.jsonl.partial", ours, "not a folder"},
		"in partial":    {"out.jsonl.partial/notes.txt", "mine", `"notes.txt"`},
		"other JSONL":   {"out.jsonl.partial/data.jsonl", "mine\n", "not an output of Lockstep"},
	} {
		t.Run(name, func(t *testing.T) {
			disk{tc.file: tc.content}.restore(t, o)
			wantRefusal(t, o, jobA, tc.says, "--overwrite")
			run(t, Options{Input: o.Input, Output: o.Output, Overwrite: true}, jobA, all)
			wantOnlyOutput(t, o, ours)
		})
	}
}

func TestOverwriteWaitsForAGoodInput(t *testing.T) {
	o := newJob(t, requests("a")...)
	run(t, o, jobA, all)
	write(t, o.Input, "id,prompt\n")
	o.Overwrite = true
	wantRefusal(t, o, jobA, "CSV")
}

func TestOutputKeepsItsPrivacy(t *testing.T) {
	o := newJob(t, requests("a", "b")...)
	must(t, os.WriteFile(o.Output, nil, 0o600)) // as mktemp leaves it
	run(t, o, jobA, 1)
	run(t, o, jobA, all)
	info, err := os.Stat(o.Output)
	must(t, err)
	equal(t, "mode", info.Mode().Perm(), 0o600)
}

func TestResumeFromRewrittenOutput(t *testing.T) {
	o := newJob(t, requests("a=1", "b=2")...)
	run(t, o, jobA, all)
	var rewritten string
	for l := range strings.Lines(read(t, o.Output)) {
		var fields map[string]any
		must(t, json.Unmarshal([]byte(l), &fields))
		sorted, err := json.Marshal(fields)
		must(t, err)
		rewritten = strings.ReplaceAll(string(sorted), `":`, `": `) + "\r\n" + rewritten
	}
	write(t, o.Output, rewritten)
	write(t, o.Input, jsonl(requests("c=3", "a=1", "b=2")))
	equal(t, "ran", run(t, o, jobA, all), []string{"c"})
	equal(t, "output", digest(t, read(t, o.Output)), []string{"1 c 3@0", "2 a 1@0", "3 b 2@0"})
}

func TestAlteredResultIsNotPublished(t *testing.T) {
	for _, alter := range []func(string) string{
		func(s string) string { return s[:len(s)/2] },
		func(s string) string { return "\n\n" + s },
	} {
		o := newJob(t, requests("a", "b")...)
		run(t, o, jobA, 2)
		f := open(t, o)
		attempt := o.Output + ".partial/000001.jsonl"
		write(t, attempt, alter(read(t, attempt)))
		if err := f.Finish(t.Context()); err == nil || !strings.Contains(err.Error(), "altered") {
			t.Fatalf("got %v", err)
		}
		must(t, f.Close())
		run(t, o, jobA, all)
		wantOnlyOutput(t, o, unbroken(t, o, jobA))
	}
}

// Whatever is edited between partial attempts, the end is an unbroken run's output,
// and no answer that is still stored is computed again.
func TestRandomHistories(t *testing.T) {
	for seed := range uint64(8) {
		rng := rand.New(rand.NewPCG(seed, 1))
		lines := requests("anchor")
		o := newJob(t, lines...)
		o.RedoChanged = true
		stored := map[string]bool{} // by input line
		for range 10 {
			for range rng.IntN(5) {
				at := rng.IntN(len(lines))
				fresh := []string{"", "{", requestLine(fmt.Sprint("r", rng.IntN(8)), []string{"x", "y", "bad"}[rng.IntN(3)])}[min(rng.IntN(8), 2)]
				if rng.IntN(3) == 0 && !strings.Contains(lines[at], "anchor") {
					lines = slices.Delete(lines, at, at+1)
				} else {
					lines = slices.Insert(lines, at, fresh)
				}
			}
			write(t, o.Input, jsonl(lines))
			firstOf := map[string]string{}
			for _, l := range slices.Backward(lines) {
				if fields := strings.Split(l, `"`); len(fields) > 3 {
					firstOf[fields[3]] = l
				}
			}
			most := []int{0, 1, 3, all}[rng.IntN(4)]
			for _, id := range run(t, o, jobA, most) {
				if stored[firstOf[id]] {
					t.Fatalf("seed %d: %s ran again", seed, id)
				}
				stored[firstOf[id]] = !strings.Contains(firstOf[id], "bad")
			}
			if out, ok := image(t, o)["out.jsonl"]; ok || most == all {
				equal(t, fmt.Sprint("output for seed ", seed), out, unbroken(t, o, jobA))
				clear(stored)
				for _, l := range firstOf {
					stored[l] = !strings.Contains(l, "bad")
				}
			}
		}
	}
}
