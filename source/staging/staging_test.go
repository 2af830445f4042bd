package staging

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"lockstep/runner"
)

// depot is a source and its files. The key "slow" takes until its transfer is ended, and "bad" fails.
type depot struct {
	pending []runner.Subtask
	cancels chan string
	slow    chan string // the id of a slow transfer, once it has begun

	mu     sync.Mutex
	stored map[string]string
	told   []string
}

func (d *depot) Fetch(context.Context, int) (subtasks []runner.Subtask, err error) {
	if subtasks, d.pending = d.pending, nil; subtasks == nil {
		err = io.EOF
	}
	return subtasks, err
}

func (d *depot) Report(results []runner.Result) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range results {
		if r.Failure != nil {
			d.told = append(d.told, fmt.Sprintf("%s: %s %s", r.ID, r.Failure.Code, r.Failure.Param))
		} else {
			d.told = append(d.told, fmt.Sprintf("%s: done with %v", r.ID, d.stored))
		}
	}
	return nil
}

func (d *depot) Cancels() <-chan string { return d.cancels }

func (d *depot) fault(ctx context.Context, f File) error {
	switch f.Key {
	case "slow":
		d.slow <- f.ID
		<-ctx.Done()
		return ctx.Err()
	case "bad":
		return errors.New("no such thing")
	}
	return nil
}

func (d *depot) Get(ctx context.Context, f File, path string) error {
	return errors.Join(d.fault(ctx, f), os.WriteFile(path, []byte("content of "+f.Key), 0o600))
}

func (d *depot) Put(ctx context.Context, f File, path string) error {
	content, err := os.ReadFile(path)
	if err = errors.Join(err, d.fault(ctx, f)); err == nil {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.stored[f.Key] = string(content)
	}
	return err
}

type files = map[string]string

// setUp also checks, after the test, what the source was told and that no file is left.
func setUp(t *testing.T, told string, subtasks ...runner.Subtask) (*Source, *depot) {
	d := &depot{pending: subtasks, cancels: make(chan string), slow: make(chan string), stored: files{}}
	root := t.TempDir()
	s := New(t.Context(), d, d, filepath.Join(root, "scratch"))
	t.Cleanup(func() {
		if got := strings.Join(d.told, "; "); got != told {
			t.Errorf("the source was told %q, want %q", got, told)
		}
		inside, _ := filepath.Glob(root + "/scratch/*")
		if beside, _ := filepath.Glob(root + "/*"); len(inside) > 0 || len(beside) != 1 {
			t.Error("files are left:", inside, beside)
		}
	})
	return s, d
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// run writes the outputs of the subtasks that can be fetched, but for those with the name "forgotten".
func run(t *testing.T, s *Source) {
	subtasks, err := s.Fetch(t.Context(), 8)
	must(t, err)
	for _, subtask := range subtasks {
		content, _ := os.ReadFile(subtask.Inputs["image"])
		for name, path := range subtask.Outputs {
			if name != "forgotten" {
				must(t, os.WriteFile(path, append(content, " as "+filepath.Ext(path)...), 0o600))
			}
		}
		must(t, s.Report([]runner.Result{{ID: subtask.ID}}))
	}
}

func TestOutputsAreStoredBeforeASuccess(t *testing.T) {
	s, _ := setUp(t, "plain: done with map[]; a: done with map[a.mp4:content of dir/a.png as .mp4]",
		runner.Subtask{ID: "plain"},
		runner.Subtask{ID: "a", Inputs: files{"image": "dir/a.png"}, Outputs: files{"video": "a.mp4"}})
	run(t, s)
}

func TestAFileFailsOnlyItsOwnSubtask(t *testing.T) {
	s, _ := setUp(t, "a: input_failed image; b: input_failed up; c: input_failed root; d: output_missing forgotten; e: output_failed video; f: done with map[]",
		runner.Subtask{ID: "a", Inputs: files{"image": "bad"}},
		runner.Subtask{ID: "b", Inputs: files{"up": "../../../escaped"}},
		runner.Subtask{ID: "c", Outputs: files{"root": "/escaped"}},
		runner.Subtask{ID: "d", Outputs: files{"audio": "written", "forgotten": "d"}},
		runner.Subtask{ID: "e", Outputs: files{"video": "bad"}},
		runner.Subtask{ID: "f", Inputs: files{"image": "f"}})
	run(t, s)
}

func TestAnOutputThatMightNeverEndIsNotRead(t *testing.T) {
	s, _ := setUp(t, "a: output_failed video", runner.Subtask{ID: "a", Outputs: files{"video": "a.mp4"}})
	subtasks, err := s.Fetch(t.Context(), 1)
	must(t, err)
	must(t, os.Symlink(os.DevNull, subtasks[0].Outputs["video"]))
	must(t, s.Report([]runner.Result{{ID: "a"}}))
}

func TestACancelEndsATransfer(t *testing.T) {
	s, d := setUp(t, "in: cancelled ; out: cancelled ",
		runner.Subtask{ID: "in", Inputs: files{"image": "slow"}},
		runner.Subtask{ID: "out", Outputs: files{"video": "slow"}})
	go func() {
		for range 2 {
			d.cancels <- <-d.slow
		}
	}()
	run(t, s)
	if first, second := <-s.Cancels(), <-s.Cancels(); first != "in" || second != "out" {
		t.Error("passed on", first, second)
	}
}

func TestAnInterruptedFetchGivesItsSubtasksBack(t *testing.T) {
	s, d := setUp(t, "a: interrupted ", runner.Subtask{ID: "a", Inputs: files{"image": "slow"}})
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		<-d.slow
		cancel()
	}()
	if subtasks, err := s.Fetch(ctx, 1); len(subtasks) > 0 || err == nil {
		t.Error(subtasks, err)
	}
}
