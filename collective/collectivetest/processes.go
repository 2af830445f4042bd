package collectivetest

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// childVar makes a run of the test binary one rank. It holds "RANK FOLDER".
const childVar = "COLLECTIVETEST_RANK"

// Child is a process that Start began.
type Child struct {
	Job  string // a name that it shares with the others, and with no other test
	Rank int
	dir  string
}

// AsChild reports whether this process is a Child.
func AsChild() (Child, bool) {
	number, dir, ok := strings.Cut(os.Getenv(childVar), " ")
	rank, err := strconv.Atoi(number)
	return Child{Job: filepath.Base(dir), Rank: rank, dir: dir}, ok && err == nil
}

// Ready answers the parent's AwaitReady.
func (Child) Ready() { fmt.Println("ready") }

// Processes are copies of the test binary that each run one test, as one rank.
// They are killed when that test ends, or if they hang.
type Processes struct {
	t       *testing.T
	cmds    []*exec.Cmd
	outputs []*bufio.Reader
}

// Start runs the calling test again in size processes, in which AsChild is true.
func Start(t *testing.T, size int) *Processes {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*hung)
	t.Cleanup(cancel)
	dir := newJobDir(t)
	only := "-test.run=^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	p := &Processes{t: t}
	for rank := range size {
		cmd := exec.CommandContext(ctx, os.Args[0], only)
		cmd.Env = append(os.Environ(), fmt.Sprintf("%s=%d %s", childVar, rank, dir), "GORACE=atexit_sleep_ms=0")
		cmd.Stderr, cmd.WaitDelay = os.Stderr, time.Second
		out, err := cmd.StdoutPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has ended, and killed it
		p.cmds, p.outputs = append(p.cmds, cmd), append(p.outputs, bufio.NewReader(out))
	}
	return p
}

func newJobDir(t *testing.T) string {
	dir := filepath.Join(t.TempDir(), rand.Text())
	if err := os.Mkdir(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	return dir
}

// AwaitReady returns once every process has called Ready.
func (p *Processes) AwaitReady() {
	p.t.Helper()
	for rank := range p.outputs {
		p.AwaitReadyOf(rank)
	}
}

// AwaitReadyOf returns once one process has called Ready, once more than has been awaited.
func (p *Processes) AwaitReadyOf(rank int) {
	p.t.Helper()
	for said := ""; !strings.HasSuffix("\n"+said, "\nready\n"); { // a library may print first
		line, err := p.outputs[rank].ReadString('\n')
		said += line
		if err != nil {
			p.t.Fatalf("rank %d ended before it was ready:\n%s", rank, said)
		}
	}
}

// Signal sends one rank a signal.
func (p *Processes) Signal(rank int, sig os.Signal) {
	p.t.Helper()
	if err := p.cmds[rank].Process.Signal(sig); err != nil {
		p.t.Fatal(err)
	}
}

// Suspend stops all the ranks, and returns once they have stopped, which is some time after the signal.
func (p *Processes) Suspend() {
	p.t.Helper()
	for rank := range p.cmds {
		p.Signal(rank, syscall.SIGSTOP)
	}
	for _, cmd := range p.cmds {
		var err error = unix.EINTR
		for errors.Is(err, unix.EINTR) {
			err = unix.Waitid(unix.P_PID, cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
		}
		if err != nil {
			p.t.Fatal(err)
		}
	}
}

// Wait fails the test unless it passes in every process but the excepted ranks', for which it does not wait.
func (p *Processes) Wait(except ...int) {
	p.t.Helper()
	outputs := make([]chan []byte, len(p.cmds)) // read at once, since a full pipe would stop a rank that the others need
	for rank := range outputs {
		outputs[rank] = make(chan []byte, 1)
		go func() {
			out, _ := io.ReadAll(p.outputs[rank])
			outputs[rank] <- out
		}()
	}
	for rank, cmd := range p.cmds {
		if slices.Contains(except, rank) {
			continue
		}
		out := <-outputs[rank]
		if err := cmd.Wait(); err != nil {
			p.t.Errorf("rank %d: %v\n%s", rank, err, out)
		}
	}
}
