//go:build real

package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

// installHelper installs a copy of python/, since pip builds in place.
var installHelper = sync.OnceValues(func() (string, error) {
	source, site := filepath.Join(scratch, "helper"), filepath.Join(scratch, "site-packages")
	if err := os.CopyFS(source, os.DirFS("../../python")); err != nil {
		return "", err
	}
	pip := exec.Command(os.Getenv("LOCKSTEP_TEST_PYTHON"), "-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site, source)
	if out, err := pip.CombinedOutput(); err != nil {
		return "", fmt.Errorf("pip: %w\n%s", err, out)
	}
	return site, nil
})

// withHelper lets all that a test starts import the helper, and returns the interpreter.
func withHelper(t *testing.T) string {
	python := need(t, "LOCKSTEP_TEST_PYTHON")
	site, err := installHelper()
	fixture.Must(t, err)
	if !exists(site + "/lockstep_handler/py.typed") {
		t.Fatal("py.typed was not installed")
	}
	t.Setenv("PYTHONPATH", site+":"+fixture.Root()+"/examples/handlers/wan")
	t.Setenv("OMP_NUM_THREADS", "1")
	return python
}

// pythonCommand runs code from a file.
func pythonCommand(t *testing.T, code string) string {
	path := filepath.Join(t.TempDir(), "handler.py")
	fixture.Must(t, os.WriteFile(path, []byte(code), 0o600))
	return fmt.Sprintf("'%s' '%s'", withHelper(t), path)
}

// wantLines takes an output's JSON, or else a failure's code and the start of its message, for each line.
func (j *job) wantLines(want ...string) {
	j.t.Helper()
	results := j.results()
	if len(results) != len(want) {
		j.t.Fatalf("got %d lines, want %d", len(results), len(want))
	}
	for i, r := range results {
		got := string(r.Response.Body)
		if r.Error != nil {
			got = r.Error.Code + strings.TrimPrefix(r.Error.Message, fmt.Sprint("input line ", i+1))
		}
		if got != want[i] && (r.Error == nil || !strings.HasPrefix(got, want[i])) {
			j.t.Errorf("line %d is %s\nwant %s", i+1, got, want[i])
		}
	}
}

func TestRealHandlerAllReduces(t *testing.T) {
	lines, err := os.ReadFile("../../examples/handlers/vectors.jsonl")
	fixture.Must(t, err)
	// Only rank 1 has the bad number, and rank 0 must not wait for it in the all-reduce.
	j := handlerJob(t, `{"vector":[1,"two"]}`, strings.TrimSpace(string(lines)))
	log := j.handle(withHelper(t)+" ../../examples/handlers/allreduce.py", "--batch-size", "2", "--nproc-per-node", "4", "--tensor-parallel-size", "2").expect(3).log()
	j.wantLines("handler_error: the handler failed on rank 1: ", "25.0", "55.0", "0.25")
	if strings.Contains(log, "restart") {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestRealHandlerReformsItsGroupAfterACrash(t *testing.T) {
	j := handlerJob(t, `{"n":1}`, `{"n":0}`, `{"n":3}`)
	j.handle(pythonCommand(t, `
import os, torch, torch.distributed as dist
from lockstep_handler import Handler
class Sum(Handler):
    def setup(self): dist.init_process_group("gloo")
    def process(self, batch):
        if batch[0]["n"] == 0 and self.rank == 1 and not os.path.exists(__file__ + ".crashed"):
            open(__file__ + ".crashed", "w")
            os._exit(9)
        total = torch.tensor([batch[0]["n"] + self.rank])
        dist.all_reduce(total)
        return total
Sum().serve()
`)).expect(0, "crashed on rank 1: it exited with code 9")
	j.wantLines("3", "1", "7")
}

const everyStep = `
import os, time
from lockstep_handler import Handler, InvalidItem
class Steps(Handler):
    def fault(self, step, params):
        if params.get("fail") == step and params.get("on", self.rank) == self.rank:
            raise (InvalidItem if params.get("invalid") else ValueError)("bad " + step)
    def preprocess(self, item):
        print('{"type": "done"}')
        self.fault("preprocess", item.params)
        return item.params
    def process(self, batch):
        for params in batch:
            self.fault("process", params)
            if "log" in params:
                self.loop(params["log"])
        return [float(params.get("echo", 1)) for params in batch]
    def loop(self, log):
        step = 0
        try:
            while True:
                self.check_cancelled()
                step += 1
                self.progress(step=step)
                time.sleep(0.001 * self.rank)
        finally:
            with open(log, "a") as f:
                f.write(f"{step}\n")
    def postprocess(self, item, result):
        self.fault("postprocess", item.params)
        return os.getpid() if "pid" in item.params else result
Steps().serve()
`

func TestRealHandlerErrorsFailOneItem(t *testing.T) {
	j := handlerJob(t, `{"echo":1}`, `{"fail":"preprocess","on":1}`, `{"fail":"process"}`, `{"echo":4}`, `{"fail":"process","on":1}`,
		`{"fail":"postprocess"}`, `{"fail":"preprocess","invalid":true}`, `{"echo":"nan"}`, `{"echo":9}`)
	j.handle(pythonCommand(t, everyStep), "--batch-size", "4").expect(3)
	const failed = "handler_error: the handler failed on rank "
	j.wantLines("1.0", failed+"1: ValueError: bad preprocess\nTraceback", failed+"0: ValueError: bad process", "4.0", failed+"1: ValueError: bad process",
		failed+"0: ValueError: bad postprocess", "invalid_request: bad preprocess", failed+"0: ValueError: Out of range float", "9.0")
}

func TestRealHandlerSurvivesCommonMistakes(t *testing.T) {
	var lines []string
	for _, do := range []string{"dict", "text", "twice", "huge", "progress", "spawn", "exit", "poison", "after"} {
		lines = append(lines, fmt.Sprintf(`{"do":%q}`, do))
	}
	j := handlerJob(t, lines...)
	j.handle(pythonCommand(t, `
import multiprocessing, sys, threading
from concurrent.futures import ProcessPoolExecutor
from lockstep_handler import Handler
class Careless(Handler):
    poisoned = False
    def setup(self):
        self.process([{"do": "progress"}])
    def process(self, batch):
        do = batch[0]["do"]
        self.check_cancelled()
        if do == "progress":
            self.progress(loss=float("nan"), model=self)
        if do == "huge":
            return ["x" * (65 << 20)]
        if do == "spawn":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return [pool.submit(abs, -3).result()]
        if do == "exit" and self.rank == 1:
            threading.Thread(target=threading.Event().wait).start()
            sys.exit("no more")
        return {"dict": {"a": 1}, "text": "x", "twice": [1, 2]}.get(do, [do])
    def postprocess(self, item, result):
        self.poisoned |= result == "poison"
        if self.poisoned:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return result
Careless().serve()
`)).expect(3)
	const failed, wrongType = "handler_error: the handler failed on rank 0: ", "TypeError: process must return a list with a result for each item, not a "
	j.wantLines(failed+wrongType+"dict", failed+wrongType+"str", failed+"ValueError: process returned 2 results for 1 items",
		failed+"ValueError: the output is over 64 MiB", `"progress"`, "3",
		"handler_crashed: the handler crashed on rank 1: SystemExit: no more\nTraceback",
		"handler_crashed: the handler crashed on rank 0: RuntimeError: CUDA error", `"after"`)
}

func TestRealHandlerTracebackIsToldOnce(t *testing.T) {
	for phrase, code := range map[string]string{
		"ZeroDivisionError":   "import lockstep_handler as h\nclass H(h.Handler):\n    def setup(self): 1 / 0\nH().serve()",
		"ModuleNotFoundError": "import no_such_module",
	} {
		log := handlerJob(t, `{}`).handle(pythonCommand(t, code)).expect(1, `handler.py", line`).log()
		if strings.Count(log, "Traceback (most") != 1 || strings.Count(log, phrase) != 1 {
			t.Errorf("the log is:\n%s", log)
		}
	}
}

func TestRealHandlerCancelStopsAllRanksAtOneStep(t *testing.T) {
	s, log := startServer(t, "--no-worker"), filepath.Join(t.TempDir(), "steps")
	s.worker("--handler", pythonCommand(t, everyStep), "--capability", "steps", "--nproc-per-node", "2")
	pid := func() string {
		id := strings.TrimSpace(s.output(0, "task", "submit", "--handler", "steps", `{"pid":1}`))
		return s.output(0, "task", "result", id, "--wait")
	}
	before := pid()
	id := strings.TrimSpace(s.output(0, "task", "submit", "--handler", "steps", fmt.Sprintf(`{"log":%q}`, log)))
	s.await("progress", func() bool { return s.call("GET /v1/tasks/"+id, "").Get("stages.0.progress.step").Int() > 0 })
	s.output(0, "task", "cancel", id)
	after := pid()
	data, err := os.ReadFile(log)
	fixture.Must(t, err)
	if steps := strings.Fields(string(data)); len(steps) != 2 || steps[0] != steps[1] || !gjson.Valid(before) || before != after {
		t.Errorf("the ranks stopped at steps %v; the handler was %s and is now %s", steps, before, after)
	}
}

func TestRealHandlerPassesAnObjectThroughServe(t *testing.T) {
	pipeline := filepath.Join(t.TempDir(), "pipeline.json")
	fixture.Must(t, os.WriteFile(pipeline, []byte(`{"data": {"t": {"m": {"s": {
		"draw": {"inputs": [], "outputs": ["art"], "queue": "both"}, "look": {"inputs": ["art"], "outputs": ["seen"], "queue": "both"}}}}}}`), 0o600))
	s := startServer(t, "--pipeline", pipeline, "--capability", "both", "--nproc-per-node", "1", "--handler", pythonCommand(t, `
from PIL import Image
from lockstep_handler import Handler, load_object, save_object
class Both(Handler):
    def postprocess(self, item, result):
        if item.inputs:
            save_object(load_object(item.inputs["art"])["frames"][0].getpixel((0, 0)), item.outputs["seen"])
        else:
            save_object({"frames": [Image.new("RGB", (1, 1), "red")]}, item.outputs["art"])
Both().serve()
`)).ready()
	id := strings.TrimSpace(s.output(0, "task", "submit", "--pipeline", "t/m/s", "{}"))
	s.output(0, "task", "result", id, "--wait", "-o", t.TempDir())
	if got := s.text("GET /v1/tasks/"+id+"/files/seen", ""); got != "[255, 0, 0]" {
		t.Errorf("the second stage saw %s", got)
	}
}

// The expected layout is written out by hand, with plain torch.save and json.
func TestRealHelperReadsAndWritesLightX2VFiles(t *testing.T) {
	startProgram(t, nil, "sh", "-c", pythonCommand(t, `
import json, os, pickle, sys
from lockstep_handler import *
assert "torch" not in sys.modules and "PIL" not in sys.modules
import pytest, torch
from PIL import Image
os.chdir(os.path.dirname(__file__))
big, image = torch.arange(100_000.0), Image.new("RGB", (2, 1), "red")
value = {"context": big[:3], "null": None, "vals": [image, {"x": big[5:6].bfloat16()}], "text": "t-out-context.pt"}
save_object(value, "t-out")
assert json.load(open("t-out")) == {"context": "t-out-context.pt", "null": None, "vals": ["t-out-vals-0.png", {"x": "t-out-vals-1-x.pt"}], "text": "t-out-context.pt"}
assert torch.load("t-out-context.pt").tolist() == [0, 1, 2] and os.path.getsize("t-out-context.pt") < 10_000
torch.save(torch.ones(2), "t-out-context.pt")
got = load_object("t-out")
assert got["context"].tolist() == [1, 1] and got["text"] == "t-out-context.pt" and got["null"] is None
assert got["vals"][0].tobytes() == image.tobytes() and got["vals"][1]["x"].dtype == torch.bfloat16
os.environ["LOCKSTEP_DECLARED_FILES_ONLY"] = "1"
os.mkdir("alone")
save_object(value, "alone/out")
os.renames("alone/out", "renamed")
got = load_object("renamed")
assert not os.path.exists("alone") and got["context"].tolist() == [0, 1, 2] and got["vals"][0].tobytes() == image.tobytes()
with pytest.raises(ValueError, match="load_tensor"):
    load_object("t-out-context.pt")
torch.save(image, "not-weights")
with pytest.raises(pickle.UnpicklingError):
    load_tensor("not-weights")
for bad in ({"../up": big}, {"a-b": big, "a": {"b": big}}):
    with pytest.raises(ValueError):
        save_object(bad, "t-bad")
`)).expect(0)
}

func TestRealWanPipelineMatchesDiffusersThroughAKill(t *testing.T) {
	python, dir := withHelper(t), t.TempDir()
	tasks := []string{
		`{"prompt":"a cat surfs","negative_prompt":"blurry","height":32,"width":48,"num_frames":5,"num_inference_steps":4,"seed":7}`,
		`{"prompt":"a dog sleeps","height":16,"width":16,"num_frames":9,"num_inference_steps":3,"guidance_scale":3,"seed":1}`,
	}
	// Importing diffusers costs far more than all the rest, so it is done once.
	socket := "wan-" + rand.Text()
	nursery := startProgram(t, nil, python, "testdata/forked.py", socket)
	nursery.awaitPhrase("listening")
	startProgram(t, nil, python, append([]string{"testdata/forked.py", socket, "../../scripts/reference/wan_tiny.py", dir}, tasks...)...).expect(0)
	forked := fmt.Sprintf("'%s' testdata/forked.py %s", python, socket)
	s := startServer(t, "--no-worker", "--pipeline", "../../examples/handlers/wan/pipeline.yaml")
	stage := func(name, ranks string) *process {
		command := fmt.Sprintf("%s ../../examples/handlers/wan/wan.py %s --model '%s/model'", forked, name, dir)
		return s.worker("--handler", command, "--capability", "wan-"+name, "--nproc-per-node", ranks)
	}
	fixture.Must(t, os.WriteFile(dir+"/stalling.py", []byte(`
import sys, time, wan
class Stalling(wan.Denoiser):
    def progress(self, **fields):
        super().progress(**fields)
        time.sleep(3600 * (fields["step"] == 2))
Stalling(sys.argv[1]).serve()
`), 0o600))
	stalling := fmt.Sprintf("%s '%[2]s/stalling.py' '%[2]s/model'", forked, dir)
	workers := []*process{stage("text", "1"), stage("vae", "1"), s.worker("--capability", "wan-dit", "--handler", stalling)}
	await := func(id, path, want string) (task gjson.Result) {
		t.Helper()
		s.await(path+" to be "+want, func() bool {
			for _, w := range workers {
				if w.ended() {
					t.Fatalf("a worker has ended\n%s", w.log())
				}
			}
			if task = s.call("GET /v1/tasks/"+id, ""); task.Get("error").Exists() {
				t.Fatal(task.Get("error"))
			}
			return task.Get(path).String() == want
		})
		return task
	}
	submit := func(params string) string {
		return strings.TrimSpace(s.output(0, "task", "submit", "--pipeline", "wan", params))
	}

	ids := []string{submit(tasks[0])}
	encoded := await(ids[0], "stages.1.progress.step", "2").Get("stages.0").Raw
	fixture.Must(t, workers[2].Process.Kill())
	workers[2].expect(-1)
	workers[2], ids = stage("dit", "2"), append(ids, submit(tasks[1]))
	for i, id := range ids {
		task := await(id, "status", "succeeded")
		if i == 0 && (task.Get("stages.0").Raw != encoded || task.Get("stages.#.attempt").Raw != "[1,2,1]") {
			t.Errorf("the text stage was %s, and the task is now %s", encoded, task)
		}
		s.output(0, "task", "result", id, "-o", dir)
		startProgram(t, nil, python, "-c", `
import sys
from PIL import Image, ImageSequence
got = b"".join(frame.convert("RGB").tobytes() for frame in ImageSequence.Iterator(Image.open(sys.argv[1])))
want = open(sys.argv[2], "rb").read()
assert len(set(want)) > 16, "the reference is nearly blank"
assert got == want, (len(got), len(want), max(abs(a - b) for a, b in zip(got, want)))
`, fmt.Sprintf("%s/%s-video.webp", dir, id), fmt.Sprintf("%s/%d.rgb", dir, i)).expect(0)
	}
}

// Slurm signals every process of a job.
func TestRealHandlerFinishesWithinTheGrace(t *testing.T) {
	s, gate := startServer(t, "--no-worker"), filepath.Join(t.TempDir(), "gate")
	w := s.worker("--capability", "gated", "--nproc-per-node", "2", "--grace", "1h", "--handler", pythonCommand(t, `
import os, time
from lockstep_handler import Handler
class Gated(Handler):
    def process(self, batch):
        self.progress(pid=os.getpid())
        while not os.path.exists(batch[0]["gate"]):
            time.sleep(0.01)
        return [os.getpid()]
Gated().serve()
`))
	task := "GET /v1/tasks/" + strings.TrimSpace(s.output(0, "task", "submit", "--handler", "gated", fmt.Sprintf(`{"gate":%q}`, gate)))
	var pid int64
	s.await("progress", func() bool { pid = s.call(task, "").Get("stages.0.progress.pid").Int(); return pid != 0 })
	for process := range w.family() {
		_ = syscall.Kill(process, syscall.SIGTERM) // if it has ended, the checks below tell
	}
	s.await("the worker to hear of it", func() bool { return strings.Contains(w.log(), "finishing the work in hand") })
	fixture.Must(t, os.WriteFile(gate, nil, 0o600))
	w.expect(75)
	if got := s.call(task, ""); got.Get("stages.0.output").Int() != pid {
		t.Errorf("process %d began the task, which is now %s\n%s", pid, got, w.log())
	}
}
