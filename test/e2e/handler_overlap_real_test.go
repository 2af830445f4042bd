//go:build real

package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

// numberedJob is a job whose lines have n from 0, and the outputs of a handler that answers with it.
func numberedJob(t *testing.T, count int) (j *job, want []string) {
	var lines []string
	for n := range count {
		lines, want = append(lines, fmt.Sprintf(`{"n":%d}`, n)), append(want, strconv.Itoa(n))
	}
	return handlerJob(t, lines...), want
}

// Item 5 stays in process until 6 is prepared and 4 is finished, and 4 is not finished before 5 has begun.
func TestRealHandlerOverlapsItsStepsWithTheSameModes(t *testing.T) {
	j, want := numberedJob(t, 9)
	log := j.handle(pythonCommand(t, `
import dataclasses, os, time, typing, torch, torch.distributed as dist
from lockstep_handler import Handler
def mark(name):
    open(os.path.join(os.path.dirname(__file__), name + os.environ["RANK"]), "a").close()
def wait(name):
    while not os.path.exists(os.path.join(os.path.dirname(__file__), name)): time.sleep(0.005)
def modes():
    time.sleep(0.005)
    assert not torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
@dataclasses.dataclass
class Row:
    x: torch.Tensor
    tags: list = dataclasses.field(default_factory=list)
class Answer(typing.NamedTuple):
    x: torch.Tensor
class H(Handler):
    overlap_steps = True
    def setup(self):
        dist.init_process_group("gloo")
        torch.set_grad_enabled(False)
        self.device, self.model = torch.device("cpu"), torch.nn.Identity()
    def preprocess(self, item):
        modes()
        mark(f"pre{item.params['n']}-")
        return Row(torch.tensor(item.params["n"], device=self.device))
    @torch.no_grad()
    def process(self, batch):
        x = self.model(batch[0].x.to(self.device))
        dist.all_reduce(x, dist.ReduceOp.MAX)
        if x == 5:
            mark("process"); wait("pre6-0"); wait("pre6-1"); wait("post0")
        return [Answer(x)]
    def postprocess(self, item, result):
        modes()
        if result.x == 4:
            wait("process0"); mark("post")
        return result.x
with torch.autocast("cpu"):
    H().serve()
dist.destroy_process_group()`), "--handler-timeout", "20s").expect(0).log()
	j.wantLines(want...)
	if strings.Contains(log, "overlap_steps") || strings.Contains(log, "repeat the same work") || strings.Contains(log, "restarting") {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestRealHandlerRunsInTurnUnlessItAsksForOverlap(t *testing.T) {
	for _, c := range []struct {
		name, setting, seconds string
		hints                  int
	}{{"slow", "pass", "0.25", 1}, {"quick", "pass", "0.01", 0}, {"declined", "overlap_steps = False", "0.25", 0}} {
		t.Run(c.name, func(t *testing.T) {
			j, want := numberedJob(t, 8)
			log := j.handle(pythonCommand(t, fmt.Sprintf(`
import os, threading, time
from lockstep_handler import Handler
def work():
    assert threading.current_thread() is threading.main_thread()
    time.sleep(%s)
class H(Handler):
    %s
    def preprocess(self, item): os.environ["N"] = str(item.params["n"]); work()
    def postprocess(self, item, result): work(); return int(os.environ["N"])
H().serve()`, c.seconds, c.setting))).expect(0).log()
			j.wantLines(want...)
			if strings.Count(log, "overlap_steps = True") != c.hints {
				t.Errorf("the log is:\n%s", log)
			}
		})
	}
}

// The last batch waits for the postprocess of the one before, and then runs its own.
func TestRealHandlerTimeoutInOverlapLeavesOutTheBatchBefore(t *testing.T) {
	j, want := numberedJob(t, 3)
	log := j.handle(pythonCommand(t, `
import time
from lockstep_handler import Handler
class H(Handler):
    overlap_steps = True
    def postprocess(self, item, result): time.sleep(1.2); return result["n"]
H().serve()`), "--handler-timeout", "2s").expect(0).log()
	j.wantLines(want...)
	if strings.Contains(log, "restarting") {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestRealHandlerFaultsInOverlapCostOnlyTheirLine(t *testing.T) {
	for _, step := range []string{"preprocess", "process", "postprocess"} {
		for fault, code := range map[string]string{
			"raise ValueError": "handler_error", "os._exit(1)": "handler_crashed", "sys.exit()": "handler_crashed", "time.sleep(3600)": "handler_timeout",
		} {
			t.Run(step+" "+fault, func(t *testing.T) {
				j, want := numberedJob(t, 14)
				flags := []string{"--batch-size", "2"}
				if code == "handler_timeout" {
					flags = []string{"--handler-timeout", "1s"}
				}
				j.handle(pythonCommand(t, fmt.Sprintf(`
import os, sys, time
from lockstep_handler import Handler
def run(step, n):
    time.sleep(0.003)
    if (step, n) == (%q, 6): %s
    return n
class H(Handler):
    overlap_steps = True
    def preprocess(self, item): return run("preprocess", item.params["n"])
    def process(self, batch): return [run("process", n) for n in batch]
    def postprocess(self, item, n): return run("postprocess", n)
H().serve()`, step, fault)), flags...).expect(3)
				want[6] = code
				j.wantLines(want...)
			})
		}
	}
}

// The line before one that never ends is stored, and so outlasts a stop.
func TestRealHandlerStoresALineWhileTheNextRuns(t *testing.T) {
	j, want := numberedJob(t, 6)
	command := pythonCommand(t, `
import os, time
from lockstep_handler import Handler
class H(Handler):
    overlap_steps = True
    def process(self, batch):
        if batch[0]["n"] == 4 and os.environ["HANG"]: time.sleep(3600)
        return batch
    def postprocess(self, item, result):
        time.sleep(0.02)
        return result["n"]
H().serve()`)
	t.Setenv("HANG", "1")
	p := j.handle(command)
	j.awaitResults(p, 4)
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
	t.Setenv("HANG", "")
	j.handle(command).expect(0, "4 kept")
	j.wantLines(want...)
}

// Tasks 2, 3 and 4 are in the three steps when 3 and 4 are cancelled.
func TestRealHandlerCancelInOverlapSparesTheTaskBefore(t *testing.T) {
	j, _ := numberedJob(t, 5)
	s := startServer(t, "--no-worker")
	ids := strings.Fields(s.output(0, "task", "submit", "--handler", "h", "-i", j.in))
	s.worker("--capability", "h", "--nproc-per-node", "2", "--prefetch", "4", "--handler-grace", "300ms", "--handler", pythonCommand(t, `
import os, time
from lockstep_handler import Handler
class H(Handler):
    overlap_steps, cancelled = True, False
    def preprocess(self, item): return item.params["n"]
    def process(self, batch):
        try:
            while batch == [3] or batch == [4]:
                self.progress(step=1); self.check_cancelled(); time.sleep(0.01)
        except BaseException:
            self.cancelled = True
            raise
        time.sleep(0.1)
    def postprocess(self, item, result):
        if item.params["n"] == 2:
            while not self.cancelled: time.sleep(0.01)
            time.sleep(1)
        return os.getpid()
H().serve()`))
	s.await("progress", func() bool { return s.call("GET /v1/tasks/"+ids[3], "").Get("stages.0.progress.step").Exists() })
	s.output(0, "task", "cancel", ids[4], ids[3])
	ids[3] = strings.TrimSpace(s.output(0, "task", "submit", "--handler", "h", `{"n":9}`))
	pid := s.output(0, "task", "result", "--wait", ids[0])
	for _, id := range ids[1:4] {
		if got := s.output(0, "task", "result", "--wait", id); got != pid {
			t.Errorf("task %s ran in process %s, and the first in %s", id, got, pid)
		}
	}
}

func TestRealHandlerOverlapsInEachOfSeveralReplicas(t *testing.T) {
	j, _ := numberedJob(t, 40)
	j.handle(pythonCommand(t, `
import threading, time
from lockstep_handler import Handler
class H(Handler):
    overlap_steps = True
    def process(self, batch): time.sleep(0.02)
    def postprocess(self, item, result):
        time.sleep(0.02)
        return "in turn" if threading.current_thread() is threading.main_thread() else "overlapped"
H().serve()`), "--tensor-parallel-size", "1").expect(0)
	if text := readText(t, j.out); strings.Count(text, "overlapped") < 10 {
		t.Errorf("the output is:\n%s", text)
	}
}

func TestRealHandlerWhoseRanksRepeatEachOtherIsTold(t *testing.T) {
	for _, c := range []struct {
		result, replica string
		warnings        int
	}{{"self.local_rank", "2", 1}, {"self.local_rank", "1", 0}, {"self.rank", "2", 0}} {
		j, _ := numberedJob(t, 3)
		command := pythonCommand(t, "from lockstep_handler import Handler\nclass H(Handler):\n    def process(self, batch): return ["+c.result+"]\nH().serve()")
		log := j.handle(command, "--tensor-parallel-size", c.replica).expect(0).log()
		if strings.Count(log, "pass --tensor-parallel-size 1") != c.warnings {
			t.Errorf("with %+v the log is:\n%s", c, log)
		}
	}
}
