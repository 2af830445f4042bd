package batchfile

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/internal/permanent"
	"lockstep/runner"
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
		"later version": {"out.jsonl", `{"lockstep":{"version":3,"request_hash":[]}}`, "format version 3"},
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
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	slow(t)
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

func TestWhatOthersPutInPartialIsNeverRemoved(t *testing.T) {
	o := newJob(t, requests("a", "b")...)
	want := unbroken(t, o, jobA)
	for _, name := range []string{"out.jsonl.partial", "out.jsonl.partial/notes.txt", "out.jsonl.partial/data.jsonl", "out.jsonl.partial/000001.jsonl/a"} {
		disk{name: want}.restore(t, o)
		for _, overwrite := range []bool{false, true} {
			wantRefusal(t, Options{Input: o.Input, Output: o.Output, Overwrite: overwrite}, jobA, "move", "away")
		}
	}

	disk{}.restore(t, o)
	run(t, o, jobA, 2)
	f := open(t, o)
	write(t, o.Output+".partial/notes.txt", "mine")
	must(t, f.Finish(t.Context()))
	must(t, f.Close())
	equal(t, "files", image(t, o), disk{"out.jsonl": want, "out.jsonl.partial/": "", "out.jsonl.partial/notes.txt": "mine"})
}

func TestOutputThatAppearsDuringARunIsNotReplaced(t *testing.T) {
	o := newJob(t, requests("a", "b")...)
	run(t, o, jobA, 2)
	for _, early := range []bool{true, false} {
		f, err := Open(t.Context(), o, jobA)
		must(t, err)
		if early {
			write(t, o.Output, "mine")
			err = f.Begin(t.Context())
		} else {
			must(t, f.Begin(t.Context()))
			write(t, o.Output, "mine")
			err = f.Finish(t.Context())
		}
		wantError(t, err, permanent.ErrUsage, "something else wrote")
		must(t, f.Close())
		equal(t, "the file", read(t, o.Output), "mine")
		must(t, os.Remove(o.Output))
	}
	equal(t, "ran", run(t, o, jobA, all), nil)
}

func TestAnotherInputIsRefusedEvenWithRedoChanged(t *testing.T) {
	for _, done := range []int{2, all} {
		o := newJob(t, requests("a", "b", "c")...)
		run(t, o, jobA, done)
		write(t, o.Input, jsonl(requests("x", "y")))
		o.RedoChanged = true
		wantRefusal(t, o, jobA, "has none of the", "check -i")
	}
}

func TestDroppedAnswersAreSetAside(t *testing.T) {
	original := requests("a=1", "b=2", "c=3")
	for _, done := range []int{3, all} {
		o := newJob(t, original...)
		want := unbroken(t, o, jobA)
		run(t, o, jobA, done)
		write(t, o.Output+".dropped-1", "mine")
		write(t, o.Input, jsonl(requests("a=1", "b=X")))
		o.RedoChanged = true
		run(t, o, jobA, 0)
		o.RedoChanged = false // it has had its effect
		equal(t, "ran", run(t, o, jobA, all), []string{"b"})

		dropped := read(t, o.Output+".dropped-2")
		equal(t, "set aside", slices.Sorted(slices.Values(digest(t, dropped))), []string{"2 b 2@0", "3 c 3@0"})
		equal(t, "files", image(t, o), disk{"out.jsonl": unbroken(t, o, jobA), "out.jsonl.dropped-1": "mine", "out.jsonl.dropped-2": dropped})

		// As the manual says, they come back by being appended to OUT.
		write(t, o.Output, read(t, o.Output)+dropped)
		write(t, o.Input, jsonl(original))
		equal(t, "ran", run(t, o, jobA, all), nil)
		equal(t, "output", read(t, o.Output), want)
		equal(t, "set aside in turn", digest(t, read(t, o.Output+".dropped-3")), []string{"2 b X@0"})
	}
}

// Each 16 bytes of a result are overwritten in turn: with zeros, and with letters that may leave it valid JSON.
func TestDamagedResultRunsAgain(t *testing.T) {
	slow(t)
	long := strings.Repeat("p", 40)
	for name, earlier := range map[string]int{"of an attempt": 1, "of an earlier OUT": all} {
		t.Run(name, func(t *testing.T) {
			o := newJob(t, requests("a="+long)...)
			run(t, o, jobA, earlier)
			stored := image(t, o)
			write(t, o.Input, "\n"+jsonl(requests("a="+long)))
			want := unbroken(t, o, jobA)
			for at, filler := 0, "\x00x"; at < len(want); at += 13 {
				stored.restore(t, o)
				f := open(t, o)
				path := o.Output + ".partial/" + attemptName(map[int]int{1: 1, all: 2}[earlier])
				text := []byte(read(t, path))
				copy(text[at:], strings.Repeat(string(filler[at%2]), 16))
				write(t, path, string(text))
				if err := f.Finish(t.Context()); err == nil || !strings.Contains(err.Error(), "line 2 was altered") {
					t.Fatalf("at byte %d: got %v", at, err)
				}
				must(t, f.Close())
				equal(t, "ran", run(t, o, jobA, all), []string{"a"})
				wantOnlyOutput(t, o, want)
			}
		})
	}
}

func TestNothingIsMoreOpenThanTheInput(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	for input, want := range map[fs.FileMode][2]fs.FileMode{0o600: {0o600, 0o700}, 0o400: {0o600, 0o700}, 0o640: {0o640, 0o750}, 0o666: {0o644, 0o755}} {
		o := newJob(t, requests("a", "b")...)
		must(t, os.Chmod(o.Input, input))
		o.afterStep = func(string) {
			for name := range image(t, o) {
				info, err := os.Stat(filepath.Join(filepath.Dir(o.Output), name))
				must(t, err)
				mode := want[0]
				if info.IsDir() {
					mode = want[1]
				}
				if got := info.Mode().Perm(); got != mode && !strings.Contains(name, leaseSuffix) {
					t.Fatalf("with an input of mode %o, %s has %o", input, name, got)
				}
			}
		}
		run(t, o, jobA, all)
		must(t, os.Remove(o.Input))
		write(t, o.Input, jsonl(requests("a")))
		o.RedoChanged = true
		run(t, o, jobA, all)
	}
}

func TestEditedInputFileIsAnEditedLine(t *testing.T) {
	for _, done := range []int{3, all} {
		dir := t.TempDir()
		line := func(id string) string {
			return fmt.Sprintf(`{"custom_id":%q,"my.image":%q}`, id, filepath.Join(dir, id))
		}
		for _, name := range []string{"file", "folder/deep/frame", "same"} {
			write(t, filepath.Join(dir, name), "old")
		}
		o := newJob(t, line("file"), line("folder"), line("same"))
		o.AnyObject, o.FileFields = true, []string{"my.image"}
		run(t, o, jobA, done)

		write(t, dir+"/file", "new")
		write(t, dir+"/folder/deep/frame", "new")
		write(t, dir+"/same", "old")
		wantRefusal(t, o, jobA, `"file" on line 1 was edited, or a file that it names was (and 1 more)`)
		o.RedoChanged = true
		equal(t, "ran", run(t, o, jobA, all), []string{"file", "folder"})

		o.RedoChanged = false
		must(t, os.Remove(dir+"/same"))
		write(t, o.Input, "\n"+read(t, o.Input))
		equal(t, "ran without the file", run(t, o, jobA, all), nil)
		write(t, dir+"/same", "other")
		wantRefusal(t, o, jobA, `"same" on line 4 was edited`)
	}
}

func TestOutcomesCoverKeptResults(t *testing.T) {
	const stop, length = `{"text":"\"finish_reason\":\"length\"","finish_reason":"stop"}`, `{"finish_reason": "length"}`
	bodies := []string{`{"choices":[` + stop + `]}`, `{"choices":[` + stop + `,` + length + `]}`, `null`, `{"data":[null]}`}
	for anyObject, want := range map[bool]Outcomes{false: {Stopped: 1, Cut: 1}, true: {Null: 1}} {
		o := newJob(t, numbered(len(bodies))...)
		o.AnyObject = anyObject
		f := open(t, o)
		subtasks, err := f.Fetch(t.Context(), len(bodies))
		must(t, err)
		for i, s := range subtasks {
			must(t, f.Report([]runner.Result{{ID: s.ID, Output: []byte(bodies[i])}}))
		}
		equal(t, "outcomes", f.Counts().Outcomes, want)
		must(t, f.Close())
		equal(t, "outcomes on a resume", open(t, o).Counts().Outcomes, want)
	}
}
