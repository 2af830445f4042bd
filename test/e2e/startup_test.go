package e2e

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// stalled starts a command whose stderr is a pipe that is full, and that nobody reads. drain makes room in it.
func stalled(t *testing.T, args ...string) (p *process, drain func()) {
	fifo := filepath.Join(t.TempDir(), "console")
	fixture.Must(t, syscall.Mkfifo(fifo, 0o600))
	fd, err := syscall.Open(fifo, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	fixture.Must(t, err)
	t.Cleanup(func() { _ = syscall.Close(fd) })
	for err == nil {
		_, err = syscall.Write(fd, make([]byte, 4096))
	}
	p = startProgram(t, nil, "sh", append([]string{"-c", `exec "$@" 2>"$0"`, fifo, binary}, args...)...)
	return p, func() { _, _ = syscall.Read(fd, make([]byte, 1<<20)) }
}

// awaitStall returns once the process is writing to its stderr.
func (p *process) awaitStall() {
	waitFor(p.t, "a write to stderr", func() bool {
		calls, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/syscall", p.Process.Pid))
		return slices.ContainsFunc(calls, func(file string) bool {
			call, _ := os.ReadFile(file) // the thread may be gone
			return strings.HasPrefix(string(call), fmt.Sprint(syscall.SYS_WRITE, " 0x2 "))
		})
	})
}

func TestASignalBeforeTheLauncherRunsIsKept(t *testing.T) {
	for _, sig := range []syscall.Signal{syscall.SIGUSR1, syscall.SIGTERM} {
		// A warning about these flags holds it up.
		p, drain := stalled(t, "launch", "--rdzv-backend=c10d", "--node-rank=0", "sleep", "600")
		p.awaitStall()
		fixture.Must(t, p.Process.Signal(sig))
		drain()
		p.expect(128 + int(sig))
	}
}

func TestSignalsToALaunchedRunDuringStartUp(t *testing.T) {
	j := endlessJob(t)
	for round := range 18 {
		p := start(t, nil, append([]string{"launch", "--nproc-per-node=2", "--max-restarts=1", binary, "run"}, j.flags()...)...)
		waitFor(t, "the launcher's first child", func() bool { return len(p.family()) > 1 })
		time.Sleep(time.Duration(3*round) * time.Millisecond)
		pids := []int{p.Process.Pid}
		if round%2 == 0 {
			pids = slices.AppendSeq(pids, maps.Keys(p.family()))
		}
		for _, pid := range pids {
			_ = syscall.Kill(pid, []syscall.Signal{syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGINT}[round%3]) // it may be gone by now
		}
		p.expect(75)
	}
}

func TestAnEndpointForOneNodeIsWarnedOf(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
	if log := j.start(2, "--rdzv-endpoint=127.0.0.1").expect(0).log(); strings.Count(log, "--nnodes") != 1 {
		t.Error(log)
	}
}

func TestAStalledConsoleDoesNotHoldUpAnInterruption(t *testing.T) {
	mostlyWaits(t)
	j := endlessJob(t)
	p, _ := stalled(t, append([]string{"run"}, j.flags("--nproc-per-node=2")...)...)
	j.awaitResults(p, 1)
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
}
