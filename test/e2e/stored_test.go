package e2e

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

// answersNew is a handler whose every output is "new".
const answersNew = `echo '{"type":"ready"}' >&4; while read -r _ <&3; do echo '{"type":"done","items":[{"output":"new"}]}' >&4; done`

// forEachRelease gives test a copy of what each release stored. testdata/stored/README.md describes it.
func forEachRelease(t *testing.T, test func(t *testing.T, dir string)) {
	releases, err := filepath.Glob(filepath.Join(fixture.Root(), "test/e2e/testdata/stored/[0-9]*"))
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
		stopped.expectBodies(`"stored""stored""new"`)
	})
}

func (j *job) bodies() (all string) {
	for _, r := range successes(j.results()) {
		all += string(r.Response.Body)
	}
	return all
}

func (j *job) expectBodies(want string) {
	j.t.Helper()
	if got := j.bodies(); got != want {
		j.t.Fatalf("the answers are %s, want %s", got, want)
	}
}

// edit replaces a text throughout the job's input.
func (j *job) edit(old, replacement string) {
	data, err := os.ReadFile(j.in)
	fixture.Must(j.t, err)
	j.write(bytes.ReplaceAll(bytes.TrimSpace(data), []byte(old), []byte(replacement)))
}

func TestStoredOutputsWithLabelsAreKept(t *testing.T) {
	forEachRelease(t, func(t *testing.T, dir string) {
		j := &job{t, fixture.Dir("llama-bf16"), filepath.Join(dir, "models.jsonl"), filepath.Join(dir, "models-out.jsonl")}
		stored := j.bodies()
		j.edit(`"max_tokens":2`, `"max_tokens":3`)
		j.start(1, "--served-model-name=model").expect(2, "was edited")
		// Labels may be added before the output is migrated, and after it.
		j.edit(`"max_tokens":3`, `"max_tokens":2,"request_id":"r"`)
		j.start(1, "--served-model-name=model").expect(0, "4 kept", "1 requests name another model")
		j.edit(`"request_id":"r"`, `"safety_identifier":"s"`)
		j.start(1, "--served-model-name=model").expect(0, "4 kept")
		j.edit(`gpt-4o`, `model`)
		j.start(1).expect(0, "4 kept")
		j.expectBodies(stored)
	})
}

func TestStoredOutputsOfAGreedyModelAreKept(t *testing.T) {
	forEachRelease(t, func(t *testing.T, dir string) {
		greedy := fixture.Copy(t, "llama-bf16", "generation_config.json", map[string]any{"do_sample": false})
		j := &job{t, greedy, filepath.Join(dir, "in.jsonl"), filepath.Join(dir, "greedy-out.jsonl")}
		stored := j.bodies()
		j.start(1, "--seed=1").expect(2, `another job: seed was "0" and is now "1";`)
		for range 2 {
			j.start(1).expect(3, "3 kept")
			j.expectBodies(stored)
		}
		j.start(1, "--model", fixture.Dir("llama-bf16")).expect(2, "generation-config was")
	})
}

func TestStoredOutputsOfAHandlerWithFilesAreKept(t *testing.T) {
	for _, c := range []struct{ in, out, more string }{{"two.jsonl", "finished.jsonl", ""}, {"three.jsonl", "stopped.jsonl", `"new"`}} {
		forEachRelease(t, func(t *testing.T, dir string) {
			dir = filepath.Join(dir, "handler")
			j := &job{t, "", filepath.Join(dir, c.in), filepath.Join(dir, c.out)}
			run := func(flags string) *process {
				return startProgram(t, []string{"ANSWER=new"}, "sh", "-c",
					`cd "$1" && exec "$0" run --handler "sh handler.sh" --handler-input text -i "$2" -o "$3" `+flags, binary, dir, c.in, c.out)
			}
			run("").expect(0, "2 kept")
			j.expectBodies(`"stored""stored"` + c.more)

			// The migration has noted what the files hold.
			fixture.Must(t, os.WriteFile(filepath.Join(dir, "b.txt"), []byte("edited"), 0o600))
			run("").expect(2, `"b" on line 2 was edited, or a file that it names was`)
			run("--redo-changed").expect(0, c.out+".dropped-1")
			j.expectBodies(`"stored""new"` + c.more)
		})
	}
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
