package server

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"lockstep/runner"
	"lockstep/service/httpapi"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/feed"
	"lockstep/source/staging"
	"lockstep/test/fixture"
)

func withShout(o *Options) {
	o.Pipelines = map[string]*pipeline.Pipeline{"shout": {Name: "shout", Inputs: []string{"text"}, Stages: []pipeline.Stage{
		{Name: "upper", Runner: pipeline.Handler("h"), Inputs: []string{"text"}, Outputs: []string{"loud"}},
	}}}
}

func TestTaskWithFiles(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newSite(t, withShout)
	path := filepath.Join(t.TempDir(), "text")
	fixture.Must(t, os.WriteFile(path, []byte("quiet"), 0o600))
	for _, elsewhere := range []string{path, "../state", "http://" + s.address + "/healthz"} {
		s.refused(s.call("POST /v1/tasks", asJSON(map[string]any{"pipeline": "shout", "inputs": map[string]string{"text": elsewhere}})), 404, "not_found")
	}
	for range 2 { // with a key, the second changes nothing
		file, err := s.client.Upload(s.ctx, path, "k")
		fixture.Must(t, err)
		receipt, err := s.client.Submit(s.ctx, httpapi.Submission{Pipeline: "shout", Tasks: []httpapi.NewTask{{Key: "k", Inputs: map[string]string{"text": file}}}})
		fixture.Must(t, err)
		expect(t, asJSON(receipt), `{"ids":[1],"unserved":["handler:h"]}`)
	}
	s.refused(s.call("POST /v1/tasks", `{"handler":"h"}`, "Idempotency-Key", "k"), 409, "conflict")
	s.refused(s.call("GET /v1/tasks/1/files/loud", ""), 404, "not_found")

	waited := sendAside(s.request("GET /v1/tasks/1?wait=3600", nil))
	w := s.join(feed.Profile{Handler: "h"})
	source := staging.New(s.ctx, w, w, t.TempDir())
	held, err := source.Fetch(s.ctx, 1)
	fixture.Must(t, err)
	w.Partial(held[0].ID, held[0].Attempt, []byte(`{"progress":{"step":1}}`))
	s.eventually("progress shows", func() bool { return s.ok("GET /v1/tasks/1", "").get("stages.0.progress.step") == "1" })
	text, err := os.ReadFile(held[0].Inputs["text"])
	fixture.Must(t, err)
	fixture.Must(t, os.WriteFile(held[0].Outputs["loud"], []byte(strings.ToUpper(string(text))), 0o600))
	fixture.Must(t, source.Report([]runner.Result{{ID: held[0].ID, Attempt: held[0].Attempt, Output: []byte("not JSON")}}))
	expect(t, (<-waited).get("[status,stages.0.files,stages.0.output]"), `["succeeded",["loud"],"not JSON"]`)
	loud, err := s.client.Download(s.ctx, 1, "loud")
	fixture.Must(t, err)
	defer loud.Close()
	text, err = io.ReadAll(loud)
	fixture.Must(t, err)
	expect(t, string(text), "QUIET")
}

func TestManyTasks(t *testing.T) {
	s := newSite(t, nil)
	const n = 1100 // more than the client sends at once
	tasks := make([]httpapi.NewTask, n)
	for i := range tasks {
		tasks[i].Params = []byte(asJSON(map[string]int{"i": i}))
	}
	receipt, err := s.client.Submit(s.ctx, httpapi.Submission{Handler: "h", Tasks: tasks})
	fixture.Must(t, err)
	expect(t, s.ok("POST /v1/tasks/2/cancel", "").get("status"), "cancelled")
	expect(t, s.ok("GET /v1/status", "").get("queues.#.[runner,queued,workers]"), `[["handler:h",1099,0]]`)
	expect(t, s.ok("POST /v1/tasks/2/resume", "").get("status"), "queued")
	s.refused(s.call("POST /v1/tasks/2/resume", ""), 409, "conflict")

	w := s.join(feed.Profile{Handler: "h"})
	go func() {
		for held, err := w.Fetch(s.ctx, 200); err == nil; held, err = w.Fetch(s.ctx, 200) {
			for _, subtask := range held {
				_ = w.Report([]runner.Result{{ID: subtask.ID, Attempt: subtask.Attempt, Output: subtask.Payload}})
			}
		}
	}()
	seen := 0
	fixture.Must(t, s.client.Tasks(s.ctx, receipt.IDs, true, func(task httpapi.Task) error {
		expect(t, string(task.Stages[0].Output), string(tasks[seen].Params))
		seen++
		return nil
	}))
	listed, more, err := s.client.List(s.ctx, "succeeded", n-1)
	fixture.Must(t, err)
	expect(t, asJSON([]any{seen, len(listed), listed[0].ID, listed[n-2].ID, more}), "[1100,1099,1100,2,true]")
}

func TestWaitEndsWithItsTimeOrTheServer(t *testing.T) {
	s := newSite(t, func(o *Options) { o.Grace = time.Hour })
	s.ok("POST /v1/tasks", `{"handler":"h"}`)
	long := sendAside(s.request("GET /v1/tasks/1?wait=3600", nil))
	expect(t, s.ok("POST /v1/tasks/wait", `{"ids":[1],"seconds":1}`).get("data.#.status"), `["queued"]`)
	s.stop()
	if r := <-long; r.status != 0 { // else it had not arrived
		s.refused(r, 503, "shutting_down")
	}
	fixture.Must(t, s.ctx.Err())
}

func TestOldTasksArePruned(t *testing.T) {
	s := newSite(t, func(o *Options) { o.Keep = 50 * time.Millisecond })
	s.ok("POST /v1/tasks", `{"handler":"h","tasks":[{},{}]}`)
	s.call("POST /v1/tasks/1/cancel", "") // it may be gone before it is shown
	s.eventually("it is pruned", func() bool { return s.call("GET /v1/tasks/1", "").status == 404 })
	expect(t, s.ok("GET /v1/tasks/2", "").get("status"), "queued")
}

func TestLargeTasksAreReadAFewAtATime(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newSite(t, nil)
	const copies = 17
	s.ok("POST /v1/tasks", `{"handler":"h","params":{"text":"`+strings.Repeat("x", store.MaxReadBytes/(copies-1))+`"}}`)
	ids := slices.Repeat([]int64{1}, copies)
	s.refused(s.call("POST /v1/tasks/wait", `{"ids":`+asJSON(ids)+`}`), 413, "request_too_large")
	seen := 0
	fixture.Must(t, s.client.Tasks(s.ctx, ids, false, func(httpapi.Task) error { seen++; return nil }))
	expect(t, seen, copies)
}
