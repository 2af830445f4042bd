package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/launcher"
	"lockstep/test/fixture"
)

// withFiles gives a task an OBJECT and a directory of audio. It returns what the handler will find in them.
func withFiles(id string, put func(name, text string)) (func(*deployTask), string) {
	object := fmt.Sprintf(`{"context": "%s-text-context.pt", "note": "other-text-context.pt"}`, id)
	put(id+"-input_audio/a.wav", "<a>")
	put(id+"-input_audio/b.wav", "<b>")
	put(id+"-text", object)
	put(id+"-text-context.pt", "<tensor>")
	return func(task *deployTask) {
		task.inputs = map[string]string{"text": id + "-text", "input_audio": id + "-input_audio", "input_audio/a.wav": id + "-input_audio/a.wav", "live": id + "-live"}
		task.params["extra_inputs"] = map[string]any{"input_audio": []string{"input_audio/a.wav", "input_audio/b.wav"}}
		task.params["live"] = map[string]string{"type": "stream", "data": "a stream's address"}
	}, id + "<a><b>" + object + "<tensor>"
}

func (d *deploy) putFile(name, text string) {
	path := filepath.Join(d.data, name)
	fixture.Must(d.t, os.MkdirAll(filepath.Dir(path), 0o700))
	fixture.Must(d.t, os.WriteFile(path, []byte(text), 0o600))
}

func TestLightX2VSubtasksRunOnTwoRanksWithTheirFiles(t *testing.T) {
	d := newDeploy(t)
	d.worker(stageHandler, "--identity=w1", "--model_path=/my model; $x", "--config_json=c.json")
	files, want := withFiles("first", d.putFile)
	first := d.submit("first", files)
	d.expect(first, "SUCCEED")
	d.awaitRanks("first-started")
	d.expectFile("first-result", `{"loss": NaN, "parts": ["first-result-parts-0.pt"]}`)
	d.expectFile("first-result-parts-0.pt", want)

	d.putFile("../beside", "not the server's")
	d.expect(d.submit("reach", func(task *deployTask) { task.inputs["text"] = "../beside" }), `FAILED "text" has the file name "../beside"`)
	d.expect(d.submit("plant", func(task *deployTask) { task.outputs["result"] = d.marks + "/planted" }), `FAILED "result" has the file name`)
	d.expect(d.submit("lack", func(task *deployTask) { task.inputs["text"] = "absent" }), `FAILED input "text" could not be fetched`)
	d.expect(d.submit("idle"), `FAILED output "result" was declared and not written`)
	d.expect(d.submit("raise"), "FAILED the handler failed on rank 0: it broke")
	d.putFile("blocked-result/file", "")
	d.expect(d.submit("blocked"), `FAILED output "result" could not be stored`)
	d.expect(d.submit("last"), "SUCCEED")

	d.expectHidden(deployKey)
	env, err := os.ReadFile(d.marks + "/env-1")
	if fixture.Must(t, err); first.worker != "w1" || !strings.Contains(string(env), `"model_path":"/my model; $x"`) || d.marked("planted") {
		t.Errorf("%q ran it, with this environment:\n%s", first.worker, env)
	}
}

func TestLightX2VGetsALanguageModelsText(t *testing.T) {
	d, c := newDeploy(t), fixture.Of(t, "llama-f32").Cases[1]
	p := d.worker("--model", fixture.Dir("llama-f32"), "--tensor-parallel-size=1", "--identity=w", "--max_batch=2")
	d.expect(d.submit("text", func(task *deployTask) { task.params = c.Body(map[string]any{"negative_prompt": ""}) }), "SUCCEED")
	d.expectFile("text-result", c.Text)
	d.expect(d.submit("odd", func(task *deployTask) { task.params["negative_prompt"] = "blur" }), `FAILED "negative_prompt" is not supported`)
	d.expect(d.submit("two", func(task *deployTask) { task.params["n"] = 2 }), "FAILED an output holds one text")
	d.expect(d.submit("plant", func(task *deployTask) { task.outputs["result"] = "../planted" }), `FAILED output "result" could not be stored`)
	d.locked(func() {
		if w := d.tasks[0].worker; w != "w-0" && w != "w-1" {
			t.Errorf("a replica is called %q", w)
		}
	})
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
}

func TestLightX2VMetricPortIsScraped(t *testing.T) {
	port, release, err := launcher.ReservePort()
	fixture.Must(t, err)
	defer release()
	d := newDeploy(t)
	d.worker(stageHandler, fmt.Sprint("--metric_port=", port))
	d.expect(d.submit("good"), "SUCCEED")
	d.expect(d.submit("raise"), "FAILED")
	awaitSamples(t, endpoint{t, fmt.Sprint("127.0.0.1:", port)}.scrape,
		samples{`requests_total{rank="1",status="succeeded"}`: 1, `requests_total{rank="1",status="failed"}`: 1})
}

func TestLightX2VDeleteStopsAllRanks(t *testing.T) {
	d := newDeploy(t)
	d.worker(stageHandler)
	doomed, next := d.submit("endless"), d.submit("next")
	d.awaitRanks("endless-started")
	d.locked(func() { doomed.status = "CANCEL" })
	d.awaitRanks("endless-stopped")
	d.expect(doomed, "FAILED cancelled")
	d.expect(next, "SUCCEED")

	// The server fails for ever the report of a task that it has deleted.
	deleted := d.submit("endless2")
	d.awaitRanks("endless2-started")
	d.locked(func() { deleted.status, d.broken["report"] = "CANCEL", http.StatusInternalServerError })
	after := d.submit("gated")
	d.awaitRanks("gated-started")
	d.locked(func() { clear(d.broken) })
	d.openGate("gated")
	d.expect(after, "SUCCEED")
}

func TestLightX2VResumeIsNotFailedByTheAttemptBefore(t *testing.T) {
	d := newDeploy(t)
	d.deafPings = true
	d.worker(stageHandler, "--max_batch=2")
	task := d.submit("endless")
	d.awaitRanks("endless-started")
	d.locked(func() { task.status, task.params = "PENDING", map[string]any{"prompt": "again"} })
	d.expect(task, "SUCCEED")
	d.expectFile("endless-result-parts-0.pt", "again")
}

func TestLightX2VAttemptThatLostItsLeaseStoresNothing(t *testing.T) {
	// Between two pings the task is cancelled and resumed. Another worker has finished it, or is about to report.
	for _, status := range []string{"SUCCEED", "RUNNING"} {
		d := newDeploy(t)
		p := d.start([]string{"WORKER_SECRET_KEY=" + deployKey}, slices.DeleteFunc(d.args(stageHandler, "--nproc-per-node=2", "--ping_interval=3600"),
			func(arg string) bool { return arg == "--ping_interval=0.05" })...)
		task := d.submit("gated")
		d.awaitRanks("gated-started")
		d.await("the first ping", func() bool { return task.pings > 0 })
		d.locked(func() { task.status, task.worker = status, "another" })
		d.putFile("gated-result", "the other's")
		d.putFile("gated-result-parts-0.pt", "the other's leaf")
		d.openGate("gated")
		d.expect(d.submit("next"), "SUCCEED")
		d.expectFile("gated-result", "the other's")
		d.expectFile("gated-result-parts-0.pt", "the other's leaf")
		if log := p.log(); !strings.Contains(log, "subtask withdrawn") || strings.Contains(log, "succeeded: task=gated") {
			t.Errorf("the log is:\n%s", log)
		}
	}
}

func TestLightX2VStopsASubtaskThatAnotherWorkerHas(t *testing.T) {
	d := newDeploy(t)
	d.worker(stageHandler)
	task := d.submit("endless")
	d.awaitRanks("endless-started")
	d.locked(func() { task.worker = "another" })
	d.awaitRanks("endless-stopped")
	d.expect(d.submit("next"), "SUCCEED")
}

func TestLightX2VRefusesAQueueThatTheServerLacks(t *testing.T) {
	d := newDeploy(t)
	d.worker(stageHandler, "--model_name=wan9").expect(2, "the server has no such queue", "wan9")
}

func TestLightX2VPingsAllThatItHoldsAndFailsThemOnTERM(t *testing.T) {
	d := newDeploy(t)
	held, spare := []*deployTask{d.submit("gated"), d.submit("second"), d.submit("third")}, d.submit("fourth")
	p := d.worker(stageHandler, "--max_batch=3")
	d.awaitRanks("gated-started")
	for _, task := range held {
		var before int
		d.locked(func() { before = task.pings })
		d.await("pings of "+task.id, func() bool { return task.pings >= before+3 })
	}
	if d.marked("second-started-0") {
		t.Error("the second subtask did not wait")
	}
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
	for _, task := range held {
		d.expect(task, "FAILED the job was interrupted")
	}
	d.locked(func() {
		if d.most != 3 || spare.status != "PENDING" {
			t.Errorf("the worker held %d, and the fourth is %s", d.most, spare.status)
		}
	})
}

func TestLightX2VGraceFinishesWhatIsHeld(t *testing.T) {
	d := newDeploy(t)
	running, waiting, spare := d.submit("gated"), d.submit("second"), d.submit("third")
	p := d.worker(stageHandler, "--max_batch=2", "--grace=1h")
	d.awaitRanks("gated-started")
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.awaitPhrase("finishing the work in hand")
	d.openGate("gated")
	p.expect(75)
	d.expect(running, "SUCCEED")
	d.expect(waiting, "SUCCEED")
	d.locked(func() {
		if spare.status != "PENDING" {
			t.Errorf("the third is %s", spare.status)
		}
	})
}

func TestLightX2VReportSurvivesAnOutage(t *testing.T) {
	mostlyWaits(t)
	d := newDeploy(t)
	d.worker(stageHandler)
	task, next := d.submit("gated"), d.submit("next")
	d.awaitRanks("gated-started")
	d.locked(func() {
		d.broken = map[string]int{"fetch": deployDown, "ping/subtask": deployDown, "report": deployDown}
	})
	d.openGate("gated")
	d.await("lost pings", func() bool { return len(d.refusals["ping/subtask"]) >= 4 })
	if exists(d.data + "/gated-result") {
		t.Error("the output was stored though the lease might have been lost")
	}
	d.locked(func() { d.broken = map[string]int{"report": deployDown} })
	d.await("two lost reports", func() bool { return len(d.refusals["report"]) >= 2 })
	var pings int
	d.locked(func() { d.broken, pings = map[string]int{"report": http.StatusInternalServerError}, task.pings })
	d.await("a ping while the report waits", func() bool { return task.pings > pings })
	d.locked(func() { clear(d.broken) })
	d.expect(task, "SUCCEED")
	d.expect(next, "SUCCEED")
	d.locked(func() {
		if d.most != 1 {
			t.Errorf("the worker held %d", d.most)
		}
	})
}

func TestLightX2VBacksOff(t *testing.T) {
	for status, code := range map[int]int{http.StatusForbidden: 2, http.StatusInternalServerError: 1} {
		d := newDeploy(t)
		d.broken["fetch"] = status
		p := d.worker(stageHandler)
		d.await("four fetches", func() bool { return len(d.refusals["fetch"]) >= 4 })
		d.locked(func() {
			// A slow machine only lengthens a pause.
			if at := d.refusals["fetch"]; at[1].Sub(at[0]) < 100*time.Millisecond || at[3].Sub(at[2]) < 500*time.Millisecond {
				t.Errorf("after %d, the fetches came at %v", status, at)
			}
			clear(d.broken)
		})
		d.expect(d.submit("after"), "SUCCEED")
		d.expectHidden(deployKey)
		fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
		p.expect(75, fmt.Sprint(status))

		d.locked(func() { d.broken["fetch"] = status })
		d.worker(stageHandler, "--server-timeout=100ms").expect(code, "could not fetch subtasks for 100ms")
	}
}

func TestLightX2VLongPollOutlastsTheCollectiveTimeout(t *testing.T) {
	d := newDeploy(t)
	p := d.worker(stageHandler, "--collective-timeout=5s", "--timeout=7", "--max-restarts=0")
	d.await("a whole poll", func() bool { return len(d.polls) >= 2 })
	d.expect(d.submit("after"), "SUCCEED")
	d.locked(func() {
		if poll := d.polls[1].Sub(d.polls[0]); poll < 7*time.Second || strings.Contains(p.log(), "cannot fetch") {
			t.Errorf("the poll took %v\n%s", poll, p.log())
		}
	})
}

func TestLightX2VTakesKeysOutOfItsCommandLine(t *testing.T) {
	d := newDeploy(t)
	bucket := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }))
	defer bucket.Close()
	d.data = fmt.Sprintf(`{"bucket_name":"videos","aws_access_key_id":"id","aws_secret_access_key":"hush","endpoint_url":%q,"base_path":"p"}`, bucket.URL)
	p := d.worker(stageHandler)
	p.rank(0)
	for pid := range p.family() {
		if argv, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.Contains(string(argv), "hush") { // it may have ended
			t.Errorf("a key is in %q", argv)
		}
	}
}

func TestLightX2VSaysWhyItCannotStart(t *testing.T) {
	d := newDeploy(t)
	d.putFile("file", "")
	for phrase, args := range map[string][]string{
		"--task needs --protocol lightx2v": {"--server", d.url, "--task=t2v"},
		"needs --handler":                  d.args(),
		"--stage is required":              d.args(stageHandler, "--stage="),
		"do not go with --model":           d.args("--model=m", "--model_path=m"),
		"keep --batch-size within":         d.args(stageHandler, "--batch-size=2"),
		"takes one --server":               d.args(stageHandler, "--server", d.url),
		"absolute path":                    d.args(stageHandler, "--data_url=data"),
		"not valid JSON":                   d.args(stageHandler, `--data_url={"aws_secret_access_key": hush}`),
		`need "bucket_name"`:               d.args(stageHandler, `--data_url={"aws_secret_access_key": "hush"}`),
		"that it is mounted":               d.args(stageHandler, "--data_url", d.data+"/unmounted"),
		"not a directory":                  d.args(stageHandler, "--data_url", d.data+"/file"),
	} {
		if log := d.start([]string{"WORKER_SECRET_KEY=" + deployKey}, args...).expect(2, phrase).log(); strings.Contains(log, "hush") {
			t.Errorf("a key is in the log:\n%s", log)
		}
	}
	d.start([]string{"WORKER_SECRET_KEY="}, d.args(stageHandler)...).expect(2, "there is no default")
}
