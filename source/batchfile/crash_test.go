package batchfile

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/internal/permanent"
)

// storedIDs lists the successes of a job that lie whole in OUT or OUT.partial.
func storedIDs(t *testing.T, d disk, want string) (ids []string) {
	t.Helper()
	for _, l := range parseOutput(t, want) {
		for name, content := range d {
			if l.Error == nil && strings.HasSuffix(name, ".jsonl") && !strings.Contains(name, leaseSuffix) &&
				slices.ContainsFunc(strings.Split(content, "\n"), func(stored string) bool {
					return strings.Contains(stored, l.ID) && strings.Contains(stored, `"error":null`) && json.Valid([]byte(stored))
				}) {
				ids = append(ids, *l.CustomID)
			}
		}
	}
	return ids
}

// wantRecovery resumes from a crash's files.
func wantRecovery(t *testing.T, o Options, job []Setting, crashed disk, want string) {
	t.Helper()
	stored := storedIDs(t, crashed, want)
	for _, id := range run(t, o, job, all) {
		if slices.Contains(stored, id) && !o.Overwrite {
			t.Fatalf("%s ran again after %q", id, crashed)
		}
	}
	wantOnlyOutput(t, o, want)
}

func TestCrashAfterEveryStep(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	slow(t)
	before := requests("a=1", "b=bad", "c=3", "d=4")
	for name, tc := range map[string]struct {
		earlier         int // results of jobA on before
		lines           []string
		job             []Setting
		redo, overwrite bool
	}{
		"fresh":                  {0, append(requests("a=1", "b=2", "c=3"), "{"), jobA, false, false},
		"resume partial":         {3, before, jobA, false, false},
		"resume finished":        {all, requests("e=5", "a=1", "b=2", "c=3", "d=4"), jobA, false, false},
		"redo partial":           {3, requests("a=X", "b=2", "d=4"), jobA, true, false},
		"redo finished":          {all, requests("d=4", "a=X", "b=2"), jobA, true, false},
		"overwrite partial":      {3, before, jobB, false, true},
		"overwrite finished":     {all, before, jobB, false, true},
		"overwrite the same job": {all, requests("a=X"), jobA, false, true},
	} {
		t.Run(name, func(t *testing.T) {
			o := newJob(t, before...)
			run(t, o, jobA, tc.earlier)
			original := image(t, o)
			write(t, o.Input, jsonl(tc.lines))
			want := unbroken(t, o, tc.job)
			o.RedoChanged, o.Overwrite = tc.redo, tc.overwrite

			var crashes []disk
			watched := o
			watched.afterStep = func(string) {
				d := image(t, o)
				maps.DeleteFunc(d, func(name, _ string) bool { return strings.Contains(name, leaseSuffix) })
				crashes = append(crashes, d)
			}
			run(t, watched, tc.job, all)
			if len(crashes) < 7 {
				t.Fatalf("only %d steps", len(crashes))
			}
			kept := storedIDs(t, original, want)
			for i, crashed := range crashes {
				// Creating the empty folder is the only step that the old OUT may outlive.
				if out, ok := crashed["out.jsonl"]; ok && out != want && (i > 0 || out != original["out.jsonl"]) {
					t.Fatalf("after step %d the output is %q", i, out)
				}
				now := storedIDs(t, crashed, want)
				for _, id := range kept {
					if !slices.Contains(now, id) {
						t.Fatalf("step %d lost %s", i, id)
					}
				}
				kept = now
				crashed.restore(t, o)
				wantRecovery(t, o, tc.job, crashed, want)

				// Without the flag, the run either refuses or comes to the same end.
				crashed.restore(t, o)
				plain := Options{Input: o.Input, Output: o.Output}
				if _, err := drive(t.Context(), plain, tc.job, all); err != nil {
					wantError(t, err, permanent.ErrUsage)
					equal(t, "files", image(t, o), crashed)
				} else {
					wantOnlyOutput(t, o, want)
				}
			}
		})
	}
}

func TestStoppedMigrationsDoNotPileUp(t *testing.T) {
	o := newJob(t, numbered(3000)...)
	want := unbroken(t, o, jobA)
	write(t, o.Output, strings.ReplaceAll(want, `"version":2`, `"version":1`))
	for range 3 {
		ctx, cancel := context.WithCancel(t.Context())
		stopping := o
		stopping.afterStep = func(step string) {
			if step == "append" {
				cancel()
			}
		}
		_, err := drive(ctx, stopping, jobA, all)
		cancel()
		wantError(t, err, context.Canceled)
		files, err := filepath.Glob(o.Output + ".partial/*.jsonl")
		must(t, err)
		equal(t, "files of results: the old output, and a part of its copy", len(files), 2)
	}
	equal(t, "ran", run(t, o, jobA, all), nil)
	wantOnlyOutput(t, o, want)
}

func TestRecoveryFromEveryCut(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	slow(t)
	o := newJob(t, requests("a=é", "b=2")...)
	want := unbroken(t, o, jobA)
	ends := []int{strings.Index(want, "\n"), len(want) - 1}
	for cut := range len(want) + 1 {
		for _, tail := range []string{"", strings.Repeat("\x00", 1+cut%97)} {
			kept := 0
			for _, end := range ends {
				if cut > end || cut == end && tail == "" {
					kept++
				}
			}
			// The survey alone decides what is kept, and is cheap enough for every byte.
			write(t, o.Output+".partial/000001.jsonl", want[:cut]+tail)
			f := &File{opts: o, identity: identity{job: jobHash(jobA)}, dir: store{out: o.Output}}
			f.opts.Log = quiet
			var err error
			f.input, err = openInput(o)
			must(t, err)
			must(t, f.input.scan(t.Context(), f.input.file, &f.index, Shard{}, nil))
			must(t, f.resume(t.Context()))
			f.closeResults()
			must(t, f.input.file.Close())
			equal(t, fmt.Sprintf("kept of %d bytes and %q", cut, tail), f.index.count().Kept, kept)

			if near := func(end int) bool { return cut >= end-1 && cut <= end+2 }; cut%40 == 0 || slices.ContainsFunc(ends, near) {
				equal(t, "ran", len(run(t, o, jobA, all)), 2-kept)
				wantOnlyOutput(t, o, want)
				must(t, os.Remove(o.Output))
			}
		}
	}
}

func TestRecoveryFromOtherDamage(t *testing.T) {
	o := newJob(t, requests("a", "b", "c")...)
	want := unbroken(t, o, jobA)
	middle := len(want) / 2
	for name, tc := range map[string]struct {
		files disk
		ran   []string
	}{
		"a block that never reached the disk": {disk{"out.jsonl.partial/000007.jsonl": want[:middle] + "\x00\x00\x00" + want[middle+3:]}, []string{"b"}},
		"a copy of OUT cut short":             {disk{"out.jsonl": want[:middle]}, []string{"b", "c"}},
		"a torn draft":                        {disk{"out.jsonl.partial/000001.jsonl": want, "out.jsonl.partial/" + draftName: want[:middle]}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			tc.files.restore(t, o)
			equal(t, "ran", run(t, o, jobA, all), tc.ran)
			wantOnlyOutput(t, o, want)
		})
	}
}

func TestFinishIsInterruptible(t *testing.T) {
	o := newJob(t, numbered(3000)...)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stopping := o
	stopping.afterStep = func(step string) {
		if step == "extend the draft" {
			cancel()
		}
	}
	_, err := drive(ctx, stopping, jobA, all)
	wantError(t, err, context.Canceled)
	equal(t, "files", slices.Sorted(maps.Keys(image(t, o))), []string{"out.jsonl.partial/", "out.jsonl.partial/000001.jsonl"})
	equal(t, "ran", run(t, o, jobA, all), nil)
	wantOnlyOutput(t, o, unbroken(t, o, jobA))
}

// TestMain doubles as the process that tests kill or limit. It prints each step.
func TestMain(m *testing.M) {
	input := os.Getenv("BATCHFILE_TEST_INPUT")
	if input == "" {
		os.Exit(m.Run())
	}
	var limit syscall.Rlimit
	if _, err := fmt.Sscan(os.Getenv("BATCHFILE_TEST_FSIZE"), &limit.Cur); err == nil {
		limit.Max = limit.Cur
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit); err != nil {
			panic(err)
		}
	}
	o := Options{Input: input, Output: os.Getenv("BATCHFILE_TEST_OUTPUT"), afterStep: func(step string) { fmt.Println(step) }}
	ran, err := drive(context.Background(), o, jobA, all)
	fmt.Printf("stored %d: %v\n", len(ran), err)
}

func child(t *testing.T, o Options) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0", "BATCHFILE_TEST_INPUT="+o.Input, "BATCHFILE_TEST_OUTPUT="+o.Output)
	cmd.Stderr = os.Stderr
	return cmd
}

func TestKilledProcess(t *testing.T) {
	o := newJob(t, numbered(16)...)
	want := unbroken(t, o, jobA)
	rng := rand.New(rand.NewPCG(1, 2))
	for range 20 {
		disk{}.restore(t, o)
		cmd := child(t, o)
		stdout, err := cmd.StdoutPipe()
		must(t, err)
		must(t, cmd.Start())
		appends, steps := 0, bufio.NewScanner(stdout)
		for n := rng.IntN(15); n > 0 && steps.Scan(); n-- {
			appends += strings.Count(steps.Text(), "append")
		}
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		crashed := image(t, o)
		if stored := storedIDs(t, crashed, want); len(stored) < 2*appends {
			t.Fatalf("%d results were reported, and these survive: %v", 2*appends, stored)
		}
		wantRecovery(t, o, jobA, crashed, want)
	}
}
