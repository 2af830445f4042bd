package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// peerTest is what the tests of other servers' protocols share. Its lock covers the server that embeds it.
type peerTest struct {
	t     *testing.T
	marks string // of testdata/stage.sh
	p     *process
	mu    sync.Mutex
}

const stageHandler = "--handler=sh testdata/stage.sh"

func (s *peerTest) locked(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f()
}

func (s *peerTest) start(env []string, args ...string) *process {
	s.p = start(s.t, append(env, "MARKS="+s.marks), slices.Concat([]string{"worker", "--device=cpu", "--threads=1", "--scratch-dir", s.marks}, args)...)
	return s.p
}

func (s *peerTest) await(what string, happened func() bool) {
	s.t.Helper()
	waitFor(s.t, what, func() (ok bool) {
		ended := s.p.ended()
		if s.locked(func() { ok = happened() }); !ok && ended {
			s.t.Fatalf("the worker ended before %s\n%s", what, s.p.log())
		}
		return ok
	})
}

func (s *peerTest) marked(name string) bool {
	_, err := os.Stat(filepath.Join(s.marks, name))
	return err == nil
}

// awaitRanks waits for the handler to leave a mark on both ranks.
func (s *peerTest) awaitRanks(mark string) {
	s.t.Helper()
	s.await(mark, func() bool { return s.marked(mark+"-0") && s.marked(mark+"-1") })
}

func (s *peerTest) openGate(prompt string) {
	fixture.Must(s.t, os.WriteFile(filepath.Join(s.marks, prompt), nil, 0o600))
}

// expectHidden checks that a secret is not in the log, a handler's environment, or a child's command line.
func (s *peerTest) expectHidden(secret string) {
	s.t.Helper()
	env, err := os.ReadFile(filepath.Join(s.marks, "env-0"))
	fixture.Must(s.t, err)
	places := map[string]string{"the log": s.p.log(), "the handler's environment": string(env)}
	for pid := range s.p.family() {
		if argv, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); pid != s.p.Process.Pid { // it may have ended
			places[fmt.Sprint("the arguments of ", pid)] = string(argv)
		}
	}
	for place, text := range places {
		if strings.Contains(text, secret) {
			s.t.Errorf("a secret is in %s", place)
		}
	}
}

const (
	deployKey   = "the-key-of-the-test-server"
	deployQueue = "t2v-wan2.1-multi_stage-dit"
	deployDown  = -1 // in place of a status: the connection is dropped
)

// deploy is the worker API of a LightX2V deploy server, with one queue and tasks of one subtask.
type deploy struct {
	peerTest
	url, data string

	tasks     []*deployTask
	broken    map[string]int         // the status with which to answer a path
	refusals  map[string][]time.Time // of those calls
	polls     []time.Time            // when each fetch came
	most      int                    // tasks that have run at once
	deafPings bool                   // a cancelled task is not noticed
}

type deployTask struct {
	id              string
	params          map[string]any
	inputs, outputs map[string]string
	status, worker  string
	pings           int
	reports         []string // status, and then any message
}

func newDeploy(t *testing.T) *deploy {
	d := &deploy{peerTest: peerTest{t: t, marks: t.TempDir()}, data: t.TempDir(), broken: map[string]int{}, refusals: map[string][]time.Time{}}
	server := httptest.NewServer(d)
	t.Cleanup(server.Close)
	d.url = server.URL
	return d
}

func (d *deploy) args(flags ...string) []string {
	return append([]string{"--protocol=lightx2v", "--server", d.url, "--data_url", d.data, "--ping_interval=0.05",
		"--task=t2v", "--model_cls=wan2.1", "--stage=multi_stage", "--worker=dit"}, flags...)
}

func (d *deploy) worker(flags ...string) *process {
	return d.start([]string{"WORKER_SECRET_KEY=" + deployKey}, d.args(append([]string{"--nproc-per-node=2"}, flags...)...)...)
}

// submit adds a task whose id is its prompt.
func (d *deploy) submit(prompt string, changes ...func(*deployTask)) *deployTask {
	task := &deployTask{id: prompt, params: map[string]any{"prompt": prompt}, inputs: map[string]string{}, outputs: map[string]string{"result": prompt + "-result"}, status: "PENDING"}
	for _, change := range changes {
		change(task)
	}
	d.locked(func() { d.tasks = append(d.tasks, task) })
	return task
}

// expect waits for a task's first report, and checks how it starts.
func (d *deploy) expect(task *deployTask, report string) {
	d.t.Helper()
	var got string
	d.await("the report of "+task.id, func() bool { got = strings.Join(task.reports, "\n"); return got != "" })
	if !strings.HasPrefix(got, report) || strings.Contains(got, "\n") {
		d.t.Fatalf("%s was reported as %q, want %q\n%s", task.id, got, report, d.p.log())
	}
}

func (d *deploy) expectFile(name, want string) {
	d.t.Helper()
	if got, err := os.ReadFile(filepath.Join(d.data, name)); err != nil || string(got) != want {
		d.t.Fatalf("%s holds %q (%v), want %q", name, got, err, want)
	}
}

type deployCall struct {
	Keys     []string `json:"worker_keys"`
	Identity string   `json:"worker_identity"`
	MaxBatch int      `json:"max_batch"`
	Timeout  int      `json:"timeout"`
	Task     string   `json:"task_id"`
	Worker   string   `json:"worker_name"`
	Queue    string   `json:"queue"`
	Status   string   `json:"status"`
	FailMsg  string   `json:"fail_msg"`
}

func (d *deploy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	path := strings.TrimPrefix(r.URL.Path, "/api/v1/worker/")
	var call deployCall
	var status int
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&call)
	d.locked(func() {
		if status = d.broken[path]; r.Header.Get("Authorization") != "Bearer "+deployKey {
			status = http.StatusForbidden
		}
		if status != 0 {
			d.refusals[path] = append(d.refusals[path], time.Now())
		}
	})
	var reply any
	message := "no good, with " + r.Header.Get("Authorization")
	switch {
	case status == deployDown:
		panic(http.ErrAbortHandler)
	case status != 0 || err != nil || r.Method != http.MethodPost || call.Identity == "":
	case path == "fetch" && strings.Join(call.Keys, "-") == deployQueue:
		reply = d.fetch(r, call)
	case path == "fetch":
		message = fmt.Sprintf("['%s'] are not in model_pipeline.json!", strings.Join(call.Keys, "', '"))
	case call.Worker == "dit" && call.Queue == deployQueue:
		d.locked(func() { reply = d.hear(path, call) })
		message = "" // that of a bare assert
	}
	if reply == nil {
		if status == 0 {
			status = http.StatusInternalServerError
		}
		w.WriteHeader(status)
		reply = map[string]string{"message": message}
	}
	_ = json.NewEncoder(w).Encode(reply) // the worker may have gone
}

func (d *deploy) fetch(r *http.Request, call deployCall) any {
	subtasks, start := []any{}, time.Now()
	d.locked(func() { d.polls = append(d.polls, start) })
	for ; len(subtasks) == 0 && r.Context().Err() == nil && time.Since(start).Seconds() < float64(call.Timeout); time.Sleep(5 * time.Millisecond) {
		d.locked(func() {
			running := 0
			for _, task := range d.tasks {
				if task.status == "PENDING" && len(subtasks) < call.MaxBatch {
					task.status, task.worker = "RUNNING", call.Identity
					subtasks = append(subtasks, map[string]any{
						"queue": deployQueue, "task_id": task.id, "worker_name": "dit", "inputs": task.inputs, "outputs": task.outputs, "params": task.params,
					})
				}
				if task.status == "RUNNING" {
					running++
				}
			}
			d.most = max(d.most, running)
		})
	}
	return map[string]any{"subtasks": subtasks}
}

func (d *deploy) hear(path string, call deployCall) any {
	i := slices.IndexFunc(d.tasks, func(task *deployTask) bool { return task.id == call.Task })
	if i < 0 {
		return nil
	}
	switch task := d.tasks[i]; {
	case path == "report" && task.worker == call.Identity:
		if task.reports = append(task.reports, strings.TrimSpace(call.Status+" "+call.FailMsg)); task.status == "RUNNING" {
			task.status = call.Status
		}
	case path == "report":
	case path == "ping/subtask" && task.status != "RUNNING" && !d.deafPings:
		return map[string]string{"msg": "delete"}
	case path == "ping/subtask" && task.worker == call.Identity:
		task.pings++
	default:
		return nil
	}
	return map[string]string{"msg": "ok"}
}
