package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/internal/fixture"
)

// answersNew is a handler whose every output is "new".
const answersNew = `echo '{"type":"ready"}' >&4; while read -r _ <&3; do echo '{"type":"done","items":[{"output":"new"}]}' >&4; done`

// forEachRelease gives test a copy of what each release stored. testdata/stored/README.md describes it.
func forEachRelease(t *testing.T, test func(t *testing.T, dir string)) {
	releases, err := filepath.Glob(filepath.Join(fixture.Root(), "e2e/testdata/stored/[0-9]*"))
	if err != nil || len(releases) == 0 {
		t.Fatalf("found no stored samples; error: %v", err)
	}
	for _, release := range releases {
		t.Run(filepath.Base(release), func(t *testing.T) {
			dir := t.TempDir()
			fixture.Must(t, os.CopyFS(dir, os.DirFS(release)))
			test(t, dir)
		})
	}
}

func TestStoredOutputsResume(t *testing.T) {
	forEachRelease(t, func(t *testing.T, dir string) {
		finished := &job{t, fixture.Dir("llama-bf16"), filepath.Join(dir, "in.jsonl"), filepath.Join(dir, "finished.jsonl")}
		before := successes(finished.results())
		finished.start(1).expect(3, "3 kept")
		for i, r := range successes(finished.results()) {
			if !bytes.Equal(r.Response.Body, before[i].Response.Body) {
				t.Errorf("line %d was %s, and is %s", i+1, before[i].Response.Body, r.Response.Body)
			}
		}

		stopped := &job{t, "", filepath.Join(dir, "items.jsonl"), filepath.Join(dir, "stopped.jsonl")}
		stopped.handle(answersNew, "--handler-version=1").expect(0)
		var bodies string
		for _, r := range stopped.results() {
			bodies += string(r.Response.Body)
		}
		if bodies != `"stored""stored""new"` {
			t.Errorf("the interrupted job ended with %s", bodies)
		}
	})
}

func TestStoredQueuesGoOn(t *testing.T) {
	forEachRelease(t, func(t *testing.T, dir string) {
		s := startServer(t, "--state", filepath.Join(dir, "state"), "--keep=876000h", "--model", fixture.Dir("llama-bf16"), "--served-model-name=model")
		s.worker("--handler", answersNew, "--capability=sample")
		tasks := s.call("GET /v1/tasks", "").Get("data.#.id").Array()
		if len(tasks) != 2 {
			t.Fatalf("got the tasks %v, want two", tasks)
		}
		if got := s.output(0, "task", "result", "--wait", tasks[1].Raw, tasks[0].Raw); got != "\"stored\"\n\"new\"\n" {
			t.Errorf("the tasks gave %q", got)
		}
		if got := s.output(0, "task", "submit", "--handler=sample", "--key=first", `{"n":1}`); strings.TrimSpace(got) != tasks[1].Raw {
			t.Errorf("the key of task %s gave task %s", tasks[1].Raw, got)
		}

		batches := s.call("GET /v1/batches", "").Get("data.#.id").Array()
		if len(batches) != 2 {
			t.Fatalf("got the batches %v, want two", batches)
		}
		for _, id := range batches {
			results := readResults(t, s.batchOutput("GET /v1/batches/"+id.Str))
			if len(results) != 2 || results[0].ID != "schema" || gjson.GetBytes(results[1].Response.Body, "usage.completion_tokens").Int() == 0 {
				t.Errorf("%s gave %+v", id, results)
			}
		}
	})
}
