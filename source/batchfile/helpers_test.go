package batchfile

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/hashicorp/go-hclog"

	"lockstep/internal/permanent"
	"lockstep/runner"
)

var (
	jobA = []Setting{{Name: "weights", Value: "aaaaaaaaaaaa"}, {Name: "seed", Value: "0"}}
	jobB = []Setting{{Name: "weights", Value: "aaaaaaaaaaaa"}, {Name: "seed", Value: "1"}}

	quiet = hclog.NewNullLogger()
)

func requestLine(id, prompt string) string {
	return fmt.Sprintf(`{"custom_id":%q,"method":"POST","url":"/v1/completions","body":{"prompt":%q}}`, id, prompt)
}

// requests makes a line of each "id" or "id=prompt".
func requests(specs ...string) []string {
	lines := make([]string, len(specs))
	for i, spec := range specs {
		id, prompt, _ := strings.Cut(spec, "=")
		lines[i] = requestLine(id, prompt)
	}
	return lines
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// slow leaves a test that takes a second or more out of the -short tier.
func slow(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("it takes a second or more")
	}
}

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// wantError checks that err matches target and says each of parts.
func wantError(t testing.TB, err, target error, parts ...string) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Fatalf("got error %v, want %v", err, target)
	}
	if errors.Is(err, permanent.ErrUsage) && !errors.Is(target, permanent.ErrUsage) {
		t.Fatalf("%v is marked as bad usage", err)
	}
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Fatalf("error %q does not say %q", err, part)
		}
	}
}

func write(t testing.TB, path, content string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o777))
	must(t, os.WriteFile(path, []byte(content), 0o666))
}

func read(t testing.TB, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return string(data)
}

func jsonl(lines []string) string { return strings.Join(lines, "\n") + "\n" }

// newJob writes an input, and names an output in a folder of its own.
func newJob(t testing.TB, lines ...string) Options {
	t.Helper()
	o := Options{Input: filepath.Join(t.TempDir(), "in.jsonl"), Output: filepath.Join(t.TempDir(), "out.jsonl")}
	write(t, o.Input, jsonl(lines))
	return o
}

// disk is the content of the output's folder, by relative path.
type disk map[string]string

func image(t testing.TB, o Options) disk {
	t.Helper()
	files, root := disk{}, filepath.Dir(o.Output)
	must(t, filepath.WalkDir(root, func(path string, d fs.DirEntry, err error) error {
		if name := strings.TrimPrefix(path, root+"/"); err == nil && path != root {
			if d.IsDir() {
				files[name+"/"] = ""
			} else {
				files[name] = read(t, path)
			}
		}
		return err
	}))
	return files
}

func (d disk) restore(t testing.TB, o Options) {
	t.Helper()
	root := filepath.Dir(o.Output)
	must(t, os.RemoveAll(root))
	must(t, os.Mkdir(root, 0o777))
	for name, content := range d {
		if strings.HasSuffix(name, "/") {
			must(t, os.MkdirAll(filepath.Join(root, name), 0o777))
		} else {
			write(t, filepath.Join(root, name), content)
		}
	}
}

// answer stands for a model: its text depends on the prompt and the job alone,
// and it rejects the prompt "bad".
func answer(s runner.Subtask, job []Setting) runner.Result {
	var request struct{ Body struct{ Prompt string } }
	if json.Unmarshal(s.Payload, &request) != nil || request.Body.Prompt == "bad" {
		return runner.Result{ID: s.ID, Failure: &runner.Failure{Code: "context_length_exceeded", Message: "too long", Param: "prompt", Invalid: true}}
	}
	body, _ := json.Marshal(map[string]string{"text": request.Body.Prompt + "@" + job[1].Value})
	return runner.Result{ID: s.ID, Output: body}
}

// drive answers up to most requests, two at a time and out of order, and finishes
// the job if that is all of them. It returns the ids whose results were stored.
func drive(ctx context.Context, o Options, job []Setting, most int) (ran []string, err error) {
	f, err := Open(ctx, o, job)
	if err != nil {
		return nil, err
	}
	defer func() {
		if closeErr := f.Close(); err == nil {
			err = closeErr
		}
	}()
	if err := f.Begin(ctx); err != nil {
		return nil, err
	}
	for len(ran) < most {
		subtasks, err := f.Fetch(ctx, min(2, most-len(ran)))
		if errors.Is(err, io.EOF) {
			return ran, f.Finish(ctx)
		}
		if err != nil {
			return ran, err
		}
		var results []runner.Result
		for _, s := range subtasks {
			results = append([]runner.Result{answer(s, job)}, results...)
		}
		if err := f.Report(results); err != nil {
			return ran, err
		}
		for _, s := range subtasks {
			ran = append(ran, s.ID)
		}
	}
	return ran, nil
}

const all = 1 << 30

func run(t testing.TB, o Options, job []Setting, most int) []string {
	t.Helper()
	ran, err := drive(t.Context(), o, job, most)
	must(t, err)
	return ran
}

func open(t testing.TB, o Options) *File {
	t.Helper()
	f, err := Open(t.Context(), o, jobA)
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	must(t, f.Begin(t.Context()))
	return f
}

// unbroken returns the output of one fresh attempt at o's input.
func unbroken(t testing.TB, o Options, job []Setting) string {
	t.Helper()
	fresh := Options{Input: o.Input, Output: filepath.Join(t.TempDir(), "out.jsonl")}
	run(t, fresh, job, all)
	return read(t, fresh.Output)
}

func wantOnlyOutput(t testing.TB, o Options, want string) {
	t.Helper()
	files := image(t, o)
	if o.RedoChanged {
		files = withoutDropped(files)
	}
	equal(t, "the output's folder", files, disk{"out.jsonl": want})
}

func withoutDropped(files disk) disk {
	files = maps.Clone(files)
	maps.DeleteFunc(files, func(name, _ string) bool { return strings.Contains(name, droppedSuffix) })
	return files
}

// wantRefusal also checks that the refusal changed nothing.
func wantRefusal(t testing.TB, o Options, job []Setting, parts ...string) {
	t.Helper()
	before := image(t, o)
	_, err := drive(t.Context(), o, job, all)
	wantError(t, err, permanent.ErrUsage, parts...)
	equal(t, "the output's folder after a refusal", image(t, o), before)
}

// outputLine is an output line as a user's program reads it.
type outputLine struct {
	ID       string
	CustomID *string `json:"custom_id"`
	Response *struct{ Body struct{ Text string } }
	Error    *struct{ Code, Message string }
	Lockstep struct{ Line int }
}

func parseOutput(t testing.TB, text string) (lines []outputLine) {
	t.Helper()
	for l := range strings.Lines(text) {
		var parsed outputLine
		must(t, json.Unmarshal([]byte(l), &parsed))
		lines = append(lines, parsed)
	}
	return lines
}

// digest reduces each output line to "LINE ID TEXT" or "LINE ID !CODE".
func digest(t testing.TB, text string) (short []string) {
	t.Helper()
	for _, l := range parseOutput(t, text) {
		id := "null"
		if l.CustomID != nil {
			id = *l.CustomID
		}
		if l.Error != nil {
			short = append(short, fmt.Sprintf("%d %s !%s", l.Lockstep.Line, id, l.Error.Code))
		} else {
			short = append(short, fmt.Sprintf("%d %s %s", l.Lockstep.Line, id, l.Response.Body.Text))
		}
	}
	return short
}
