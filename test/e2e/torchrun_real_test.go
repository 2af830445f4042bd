//go:build real

package e2e

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"lockstep/test/fixture"
)

// torchEnv puts PyTorch's Python first in PATH, and keeps gloo on loopback.
func torchEnv(t *testing.T, more ...string) []string {
	bin := filepath.Dir(need(t, "LOCKSTEP_TEST_PYTHON"))
	return append(more, "PATH="+bin+":"+os.Getenv("PATH"), "GLOO_SOCKET_IFNAME=lo", "LOCKSTEP_TOKEN=a token for this test alone")
}

func torchrun(t *testing.T, env []string, flags string, command ...string) *process {
	program := filepath.Join(filepath.Dir(need(t, "LOCKSTEP_TEST_PYTHON")), "torchrun")
	return startProgram(t, env, program, append(strings.Fields(flags), command...)...)
}

func unusedPort(t *testing.T) int {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Must(t, err)
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

const allReduce = "testdata/all_reduce.py"

func TestRealPyTorchOnOneNodeAcrossARestart(t *testing.T) {
	launch(t, torchEnv(t), "--nproc-per-node 2", allReduce).expect(0).expectOutput("attempt 0: rank 0 of 2 has 3", "attempt 0: rank 1 of 2 has 3")
	launch(t, torchEnv(t), "--nproc-per-node 2 --max-restarts 1", allReduce, "--fail-once", "1").
		expect(0, "rank 1", "RuntimeError: rank 1 fails").expectOutput("attempt 1: rank 0 of 2 has 3", "attempt 1: rank 1 of 2 has 3")
}

func TestRealPyTorchOnTwoNodes(t *testing.T) {
	t.Run("static, uneven, across a restart", func(t *testing.T) {
		flags := fmt.Sprint("--nnodes 2 --max-restarts 1 --master-addr 127.0.0.1 --master-port ", unusedPort(t))
		second := launch(t, torchEnv(t), flags+" --node-rank 1", allReduce, "--fail-once", "2")
		first := launch(t, torchEnv(t), flags+" --nproc-per-node 2", allReduce, "--fail-once", "2")
		first.expect(0, "rank 2").expectOutput("attempt 1: rank 0 of 3 has 6", "attempt 1: rank 1 of 3 has 6")
		second.expect(0).expectOutput("attempt 1: rank 2 of 3 has 6")
	})
	t.Run("c10d", func(t *testing.T) {
		flags := fmt.Sprint("--nnodes 2 --rdzv-backend c10d --rdzv-id j --rdzv-endpoint 127.0.0.1:", unusedPort(t))
		a, b := launch(t, torchEnv(t), flags, allReduce), launch(t, torchEnv(t), flags, allReduce)
		if got := sortedLines(a.expect(0).stdout.String() + b.expect(0).stdout.String()); got != "attempt 0: rank 0 of 2 has 3\nattempt 0: rank 1 of 2 has 3\n" {
			t.Errorf("got %q", got)
		}
	})
}

// launchers are the two that must agree.
var launchers = [2]func(*testing.T, []string, string, ...string) *process{torchrun, launch}

// Both start two nodes, of two ranks and of one, whose ranks print their arguments and environment.
func TestRealWorkerEnvironmentIsTorchruns(t *testing.T) {
	script := writeScript(t, "show.py", `import json, os, sys
os.write(1, (json.dumps(dict(os.environ, ARGV=repr(sys.orig_argv[1:]))) + "\n").encode())`)
	var got [2]map[string]map[string]string
	for i, run := range launchers {
		port, logs := fmt.Sprint(unusedPort(t)), t.TempDir()
		flags := "--nnodes=2 --master_addr=127.0.0.1 --max_restarts=2 --master_port=" + port + " --log_dir=" + logs
		args := []string{script, "--rank=${local_rank}", "$local_rank $$ $${local_rank} $local_ranks ${rank} $"}
		env := torchEnv(t, "PET_ROLE=trainer", "CUDA_VISIBLE_DEVICES=5,3", "RANK=99")
		nodes := []*process{
			run(t, env, flags+" --nproc_per_node=2 --node_rank=0 --virtual_local_rank --signals_to_handle=SIGTERM,SIGUSR2", args...),
			run(t, env, flags+" --node_rank=1", args...),
		}
		got[i] = map[string]map[string]string{}
		for _, node := range nodes {
			for line := range strings.Lines(node.expect(0).stdout.String()) {
				var env map[string]string
				fixture.Must(t, json.Unmarshal([]byte(line), &env))
				env["MASTER_PORT"] = strings.Replace(env["MASTER_PORT"], port, "PORT", 1)
				env["TORCHELASTIC_ERROR_FILE"] = regexp.MustCompile(`_\w+/attempt`).ReplaceAllString(strings.TrimPrefix(env["TORCHELASTIC_ERROR_FILE"], logs), "_RANDOM/attempt")
				if store := env["TORCHELASTIC_USE_AGENT_STORE"]; store != [2]string{"True", "False"}[i] {
					t.Errorf("TORCHELASTIC_USE_AGENT_STORE is %q", store)
				}
				for name := range env {
					if name == "E2E_MARK" || name == "TORCHELASTIC_USE_AGENT_STORE" || strings.HasPrefix(name, "LOCKSTEP_") {
						delete(env, name)
					}
				}
				got[i][env["RANK"]] = env
			}
		}
	}
	if diff := cmp.Diff(got[0], got[1]); diff != "" || len(got[0]) != 3 {
		t.Errorf("%d ranks; -torchrun +lockstep:\n%s", len(got[0]), diff)
	}
}

// In both attempts, rank 2 fails under @record once the others have written their lines.
func TestRealLogsAndErrorFileAreTorchruns(t *testing.T) {
	script := writeScript(t, "fail.py", `import os, pathlib, sys, time
rank, attempt = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]
for name, stream in ("out", sys.stdout), ("err", sys.stderr):
    stream.write(f"<{name} apple {rank} {attempt}>\n<{name} a,b>\r<{name} pear>\r\n")
folder = pathlib.Path(sys.argv[1])
(folder / f"{attempt}.{rank}").touch()
if rank != "2":
    time.sleep(1000)
from torch.distributed.elastic.multiprocessing.errors import record
while len(list(folder.glob(f"{attempt}.*"))) < 4:
    time.sleep(0.05)
try:
    record(lambda: 1 / 0)()
except ZeroDivisionError:
    sys.exit(7)`)
	type outcome struct {
		Stdout, Stderr, ErrorFile string
		Tree                      map[string]string
	}
	timeless := func(record string) string {
		var parsed any
		fixture.Must(t, json.Unmarshal([]byte(regexp.MustCompile(`"\d{10}"`).ReplaceAllString(record, `"TIME"`)), &parsed))
		return fmt.Sprint(parsed)
	}
	var got [2]outcome
	for i, run := range launchers {
		logs, own := t.TempDir(), filepath.Join(t.TempDir(), "error.json")
		p := run(t, torchEnv(t, "TORCHELASTIC_ERROR_FILE="+own, "PYTHONWARNINGS=ignore"), fmt.Sprint(
			"--nproc-per-node 4 --max-restarts 1 --rdzv-id job -r 1:1,2:2 -t 0:3,2:1,3:2 --local-ranks-filter 0,1,2 --log-dir ", logs,
			" --log-line-prefix-template ${hostname}/$role_name/${rank}/${local_rank}/${other}: --duplicate-stdout-filters apple,a,,b",
			" --duplicate-stderr-filters pear --master-port ", unusedPort(t)), script, t.TempDir())
		p.expect([2]int{1, 7}[i], "ZeroDivisionError: division by zero")
		record, err := os.ReadFile(own)
		fixture.Must(t, err)
		// The launchers' own lines differ, and ours quote the ranks', indented.
		stderr := slices.DeleteFunc(slices.Sorted(strings.Lines(p.log())), func(line string) bool {
			return !strings.Contains(line, "<err") || strings.HasPrefix(line, " ")
		})
		got[i] = outcome{sortedLines(p.stdout.String()), strings.Join(stderr, ""), timeless(string(record)), logTree(t, logs, "job")}
		for path, text := range got[i].Tree {
			if strings.HasSuffix(path, ".json") {
				got[i].Tree[path] = timeless(text)
			}
		}
	}
	if diff := cmp.Diff(got[0], got[1]); diff != "" {
		t.Errorf("-torchrun +lockstep:\n%s", diff)
	}
}

func TestRealWaysToRunPython(t *testing.T) {
	script := writeScript(t, "show", "import sys; print(__name__, sys.argv[1:], sys.argv[0].endswith('show'))")
	launch(t, torchEnv(t), "--run-path", script, "-m", "${local_rank}").expect(0).expectOutput("__main__ ['-m', '0'] True")
	launch(t, torchEnv(t), "-m", "base64", writeScript(t, "text", "abc")).expect(0).expectOutput("YWJj")
}

// A flag that a new torchrun adds fails this test until it is honoured or refused.
func TestRealEveryTorchrunFlagIsKnown(t *testing.T) {
	list := startProgram(t, nil, need(t, "LOCKSTEP_TEST_PYTHON"), "-c",
		"from torch.distributed.run import get_args_parser as p; print(*(s for a in p()._actions for s in a.option_strings))")
	flags := strings.Fields(list.expect(0).stdout.String())
	if len(flags) < 60 {
		t.Fatalf("torchrun's flags are %v", flags)
	}
	for _, flag := range flags {
		p := launch(t, nil, flag) // with no program, nothing starts
		if waitFor(t, flag, p.ended); strings.Contains(p.log(), "unknown") {
			t.Error(p.log())
		}
	}
}
