package launcher

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"

	"lockstep/launcher/internal/inittest"
)

func TestSignalsAreForwarded(t *testing.T) {
	for _, sig := range StopSignals() {
		n := int(sig.(syscall.Signal))
		for script, want := range map[string]string{
			fmt.Sprintf("trap 'exit 75' %d; echo ready; idle", n): "code 75 stopped false",
			fmt.Sprintf("trap 'exit 0' %d; echo ready; idle", n):  fmt.Sprintf("code %d stopped false", 128+n),
			"echo ready; idle": fmt.Sprintf("code %d stopped true", 128+n),
		} {
			cmd := launcherCommand(t, patience, script)
			out := start(t, cmd)
			out.expect("ready", "ready")
			must(t, cmd.Process.Signal(sig))
			out.expect(fmt.Sprintf("signal %d %s", n, want))
		}
	}
}

// The signal is already waiting when the ranks start, so it meets the shells as they start their commands.
func TestAnEarlyInterruptEndsAShellAndItsCommand(t *testing.T) {
	for range 20 {
		signals := make(chan os.Signal, 1)
		cfg := Config{Program: "sh", Args: []string{"-c", "sleep 300; true"}, NProc: 8, Signals: signals, Observer: interrupter(signals), Grace: 10 * time.Second}
		var log strings.Builder
		cfg.Logger = hclog.New(&hclog.LoggerOptions{Output: &log})
		err := Run(t.Context(), cfg)
		if !errors.As(err, new(*SignalError)) || strings.Contains(log.String(), "did not stop") {
			t.Fatalf("got %v\n%s", err, &log)
		}
	}
}

// interrupter is an Observer that signals the launcher as soon as a rank starts.
type interrupter chan os.Signal

func (i interrupter) Started(rank, _ int, _ bool) {
	if rank == 0 {
		i <- syscall.SIGINT
	}
}

func (interrupter) Ended(int) string { return "" }

// Slurm signals the launcher, the keeper and the ranks, and does it twice.
func TestRepeatedSignalLeavesTheGrace(t *testing.T) {
	cmd := launcherCommand(t, patience, `trap 'echo term' TERM; trap 'exit 75' USR2; echo $$ $PPID; idle`)
	out := start(t, cmd)
	p := out.pids(2)
	for range 3 {
		must(t, syscall.Kill(p[1], syscall.SIGTERM))
		must(t, cmd.Process.Signal(syscall.SIGTERM))
		out.expect("term", "term")
	}
	must(t, syscall.Kill(p[0], syscall.SIGUSR2))
	must(t, syscall.Kill(p[2], syscall.SIGUSR2))
	out.expect("signal 15 code 75 stopped false")
}

func TestASignalThatKillsAStartingKeeperIsTheJobs(t *testing.T) {
	t.Setenv(inittest.DoomedVar, "1")
	cfg := shell(2, "idle")
	cfg.MaxRestarts = 1
	err := Run(t.Context(), cfg)
	if e, ok := errors.AsType[*SignalError](err); !ok || e.ExitCode() != 143 || err.Error() != "stopped by SIGTERM" {
		t.Errorf("got %v", err)
	}
}

func TestDeafRanksAreKilledAfterTheGrace(t *testing.T) {
	cmd := launcherCommand(t, 50*time.Millisecond, `trap '' TERM; echo ready; idle`)
	out := start(t, cmd)
	out.expect("ready", "ready")
	must(t, cmd.Process.Signal(syscall.SIGTERM))
	out.expect("signal 15 code 137 stopped true")
}

func TestNohup(t *testing.T) {
	cmd := launcherCommand(t, patience, `trap 'exit 75' TERM; echo ready; idle`)
	var err error
	cmd.Args = append([]string{"nohup"}, cmd.Args...)
	cmd.Path, err = exec.LookPath("nohup")
	must(t, err)
	out := start(t, cmd)
	out.expect("ready", "ready")
	must(t, cmd.Process.Signal(syscall.SIGHUP))
	must(t, cmd.Process.Signal(syscall.SIGTERM))
	out.expect("signal 15 code 75")
}

func TestKilledLauncherLeavesNoDescendant(t *testing.T) {
	for name, sign := range map[string]int{"process": 1, "group": -1} {
		t.Run(name, func(t *testing.T) {
			cmd := launcherCommand(t, patience, "trap '' TERM"+brood+"idle")
			pids := start(t, cmd).pids(2)
			awaitState(t, "S", pids...)
			must(t, syscall.Kill(sign*cmd.Process.Pid, syscall.SIGKILL))
			awaitState(t, "Z", pids...)
		})
	}
}

func TestRanksDieWithBothLauncherAndKeeper(t *testing.T) {
	cmd := launcherCommand(t, patience, "echo $$ $PPID; exec sleep 300")
	p := start(t, cmd).pids(2)
	must(t, cmd.Process.Signal(syscall.SIGSTOP))
	awaitState(t, "T", cmd.Process.Pid)
	must(t, syscall.Kill(p[1], syscall.SIGKILL))
	must(t, cmd.Process.Kill())
	awaitState(t, "Z", p...)
}

// openTerminal makes a terminal that does not echo, and stops background jobs that write to it.
func openTerminal(t *testing.T) (user, tty *os.File) {
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		t.Skipf("no terminals here: %v", err)
	}
	user = os.NewFile(uintptr(fd), "ptmx")
	must(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	must(t, err)
	tty, err = os.OpenFile(fmt.Sprintf("/dev/pts/%d", n), os.O_RDWR|unix.O_NOCTTY, 0)
	must(t, err)
	t.Cleanup(func() { _, _ = user.Close(), tty.Close() })
	mode, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	must(t, err)
	mode.Lflag = mode.Lflag&^unix.ECHO | unix.TOSTOP
	must(t, unix.IoctlSetTermios(fd, unix.TCSETS, mode))
	return user, tty
}

func TestTerminal(t *testing.T) {
	user, tty := openTerminal(t)
	press := func(keys string) {
		_, err := user.WriteString(keys)
		must(t, err)
	}
	cmd := launcherCommand(t, patience, `trap 'exit 75' INT
		[ -t 2 ] && echo progress >&2
		[ $RANK = 0 ] && read word && echo $word >&2
		setsid sleep 300 & echo $$; wait`)
	cmd.Stdin, cmd.Stderr = tty, tty
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	out, screen := start(t, cmd), &output{t, user, bufio.NewReader(user)}
	screen.expect("progress", "progress")
	press("hello\n")
	screen.expect("hello")
	job := append(out.pids(2), cmd.Process.Pid)

	press("\x1a") // Ctrl-Z
	awaitState(t, "T", job...)
	must(t, cmd.Process.Signal(syscall.SIGCONT)) // fg
	awaitState(t, "S", job...)
	press("\x03") // Ctrl-C
	out.expect("signal 2 code 75")
}
