package launcher

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

// patience bounds every wait for something that must happen.
const patience = 30 * time.Second

// graceVar makes the test binary a launcher of two ranks, with that grace period.
const graceVar = "LAUNCHER_TEST_GRACE"

func TestMain(m *testing.M) {
	if socket := os.Getenv(puppetVar); socket != "" {
		bePuppet(socket)
	}
	grace, err := time.ParseDuration(os.Getenv(graceVar))
	if err != nil {
		os.Exit(m.Run())
	}
	cfg := shell(2, os.Args[1])
	cfg.Grace, cfg.Stdin, cfg.Stdout, cfg.Stderr = grace, os.Stdin, os.Stdout, os.Stderr
	err = Run(context.Background(), cfg)
	if e, ok := errors.AsType[*SignalError](err); ok {
		fmt.Printf("signal %d code %d stopped %v\n", e.Signal, e.ExitCode(), e.Rank != nil && e.Rank.Stopped)
	} else {
		fmt.Println(err)
	}
	syscall.Exit(0)
}

// shell is a job whose ranks run a script. In it, idle waits for a signal,
// "$PPID" is the keeper, and a background command gets no signal sent to the rank.
func shell(n int, script string) Config {
	return Config{Program: "sh", NProc: n, Args: []string{"-c",
		"ulimit -c 0; idle() { while :; do setsid sleep 300 & wait $! 2>/dev/null; done; }\n" + script}}
}

// output is the lines that a job prints.
type output struct {
	t     *testing.T
	file  *os.File
	lines *bufio.Reader
}

func newOutput(t *testing.T) (*output, *os.File) {
	r, w, err := os.Pipe()
	must(t, err)
	t.Cleanup(func() { _, _ = r.Close(), w.Close() })
	return &output{t, r, bufio.NewReader(r)}, w
}

func (o *output) next() string {
	o.t.Helper()
	must(o.t, o.file.SetReadDeadline(time.Now().Add(patience)))
	line, err := o.lines.ReadString('\n')
	must(o.t, err)
	return strings.TrimSpace(line)
}

func (o *output) expect(want ...string) {
	o.t.Helper()
	for _, w := range want {
		if got := o.next(); !strings.Contains(got, w) {
			o.t.Fatalf("got the line %q, want %q", got, w)
		}
	}
}

// pids reads n lines of pids.
func (o *output) pids(n int) (pids []int) {
	o.t.Helper()
	for range n {
		for word := range strings.FieldsSeq(o.next()) {
			pid, err := strconv.Atoi(word)
			must(o.t, err)
			pids = append(pids, pid)
		}
	}
	return pids
}

// capture is a file that takes a job's output.
type capture struct{ *os.File }

func newCapture(t *testing.T) capture {
	f, err := os.Create(filepath.Join(t.TempDir(), "output"))
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return capture{f}
}

func (c capture) String() string {
	text, _ := os.ReadFile(c.Name())
	return string(text)
}

// background starts Run in this process. The output has the launcher's log too.
func background(ctx context.Context, t *testing.T, cfg Config) (*output, <-chan error) {
	out, w := newOutput(t)
	cfg.Stdout, cfg.Stderr, cfg.Logger = w, w, hclog.New(&hclog.LoggerOptions{Output: w})
	result := make(chan error, 1)
	go func() { result <- Run(ctx, cfg) }()
	return out, result
}

func launcherCommand(t *testing.T, grace time.Duration, script string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], script)
	cmd.Env = append(os.Environ(), graceVar+"="+grace.String())
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd
}

// start runs a launcher as a process, which is killed when the test ends.
func start(t *testing.T, cmd *exec.Cmd) *output {
	out, w := newOutput(t)
	cmd.Stdout = w
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return out
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// state is the letter that ps shows, and "Z" for a process that is gone.
func state(pid int) string {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return "Z"
	}
	return strings.Fields(string(stat))[2]
}

// parent is 0 once a process has been reaped.
func parent(pid int) (parent int) {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, _ = fmt.Sscan(string(stat), new(int), new(string), new(string), &parent)
	return parent
}

func awaitState(t *testing.T, want string, pids ...int) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for _, pid := range pids {
		for state(pid) != want {
			if time.Now().After(deadline) {
				t.Fatalf("pid %d is in state %s, want %s", pid, state(pid), want)
			}
			time.Sleep(2 * time.Millisecond)
		}
	}
}

func wantGone(t *testing.T, pids []int) {
	t.Helper()
	for _, pid := range pids {
		if s := state(pid); s != "Z" {
			t.Errorf("pid %d is still there, in state %s", pid, s)
		}
	}
}

// brood makes a rank print one line with its own pid, its keeper's, and those
// of a child, an orphan in a new session with no environment, and a grandchild
// whose parent lives in a new session.
const brood = `
sleep 300 & child=$!
orphan=$(env -i setsid sleep 300 >/dev/null & echo $!)
deep=$(setsid sh -c 'sleep 300 >/dev/null & echo $$ $!; exec >&-; wait' &)
echo $$ $PPID $child $orphan $deep
`
