package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

func wantRankError(t *testing.T, err error, want RankError) *RankError {
	t.Helper()
	got, ok := errors.AsType[*RankError](err)
	if !ok {
		t.Fatalf("got %v, want a RankError", err)
	}
	want.LastWords = got.LastWords
	want.Host, _ = os.Hostname()
	want.PID = cmp.Or(want.PID, got.PID)
	if *got != want {
		t.Fatalf("got %#v, want %#v", *got, want)
	}
	return got
}

func TestEnvironment(t *testing.T) {
	t.Setenv("RANK", "9")
	t.Setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
	t.Setenv("OMP_NUM_THREADS", "5")
	cfg := shell(3, `echo $RANK $LOCAL_RANK $ROLE_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $GROUP_RANK $OMP_NUM_THREADS \
		$TORCHELASTIC_USE_AGENT_STORE $EXTRA "$1" $(test -S /proc/$$/fd/3 && echo leak) $MASTER_ADDR:$MASTER_PORT $TORCHELASTIC_RUN_ID`)
	cfg.Args, cfg.Env = append(cfg.Args, "sh", "a\xffb"), []string{"EXTRA=x"}
	var ids []string
	for range 2 {
		out := newCapture(t)
		cfg.Stdout = out.File
		must(t, Run(t.Context(), cfg))
		lines := slices.Sorted(strings.Lines(out.String()))
		words := strings.Fields(out.String())
		if len(lines) != 3 {
			t.Fatalf("the ranks printed %q", lines)
		}
		addr, id := words[len(words)-2], words[len(words)-1]
		for r, line := range lines {
			if want := fmt.Sprintf("%d %d %d 3 3 0 5 False x a\xffb %s %s\n", r, r, r, addr, id); line != want {
				t.Errorf("got %q, want %q", line, want)
			}
		}
		l, err := net.Listen("tcp", addr)
		must(t, err)
		must(t, l.Close())
		ids = append(ids, id)
	}
	if ids[0] == ids[1] {
		t.Errorf("two jobs share the id %s", ids[0])
	}
}

func TestCannotStart(t *testing.T) {
	garbage := filepath.Join(t.TempDir(), "garbage")
	must(t, os.WriteFile(garbage, []byte("no program"), 0o700))
	for want, cfg := range map[string]Config{
		"at least 1":                 {Program: "true"},
		"is negative":                {Program: "true", NProc: 1, Grace: -1},
		"not found":                  {Program: "no-such-program", NProc: 2},
		"garbage: exec format error": {Program: garbage, NProc: 2},
	} {
		if err := Run(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestFailureIsNamedThenTermThenKill(t *testing.T) {
	cfg := shell(3, `case $RANK in
		0) trap 'echo term; exit 1' TERM; echo ready;;
		1) trap '' TERM; echo ready;;
		2) read go; exit 7;;
	esac; idle`)
	r, w, err := os.Pipe()
	must(t, err)
	cfg.Grace, cfg.Stdin = time.Second, r
	out, result := background(t.Context(), t, cfg)
	out.expect("ready", "ready")
	must(t, w.Close())
	// The TERM does not wait for the naming, so either line may come first.
	if both := out.next() + "\n" + out.next(); !strings.Contains(both, "rank 2 exited with code 7") || !strings.Contains(both, "term") {
		t.Fatalf("got the lines %q", both)
	}
	out.expect("rank 1 did not stop within 1s")
	if code := wantRankError(t, <-result, RankError{Rank: 2, Code: 7}).ExitCode(); code != 7 {
		t.Errorf("exit code %d", code)
	}
	must(t, r.Close())
}

// The keeper is held still until both ranks are dead, and then finds the older one first.
func TestKilledRankWinsOverItsEcho(t *testing.T) {
	fifo := filepath.Join(t.TempDir(), "fifo")
	must(t, syscall.Mkfifo(fifo, 0o600))
	cfg := shell(2, `if [ $RANK = 0 ]; then exec <$FIFO; echo 0 $$ $PPID; read never; exit 1; fi
		exec 4>$FIFO; echo 1 $$ $PPID; exec sleep 300`)
	cfg.Env, cfg.Verdicts = []string{"FIFO=" + fifo}, []int{3}
	out, result := background(t.Context(), t, cfg)
	p := out.pids(2)
	ranks, keeper := map[int]int{p[0]: p[1], p[3]: p[4]}, p[2]
	must(t, syscall.Kill(keeper, syscall.SIGSTOP))
	awaitState(t, "T", keeper)
	must(t, syscall.Kill(ranks[1], syscall.SIGKILL))
	awaitState(t, "Z", ranks[0], ranks[1])
	must(t, syscall.Kill(keeper, syscall.SIGCONT))
	out.expect("rank 1 was killed by SIGKILL")
	if code := wantRankError(t, <-result, RankError{Rank: 1, PID: ranks[1], Signal: syscall.SIGKILL}).ExitCode(); code != 137 {
		t.Errorf("exit code %d", code)
	}
}

func TestVerdictIsNotBlamedAndStragglersAreStopped(t *testing.T) {
	cfg := shell(2, `[ $RANK = 0 ] && exit 3; idle`)
	var log strings.Builder
	cfg.Verdicts, cfg.Logger = []int{3}, hclog.New(&hclog.LoggerOptions{Output: &log})
	_ = wantRankError(t, Run(t.Context(), cfg), RankError{Code: 3, Verdict: true})
	if got := log.String(); strings.Contains(got, "rank 0") || !strings.Contains(got, "rank 1 did not stop") {
		t.Errorf("logged %q", got)
	}
}

func TestCancel(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	out, result := background(ctx, t, shell(2, `trap 'echo term; exit 0' TERM; echo ready; idle`))
	out.expect("ready", "ready")
	cancel()
	out.expect("term", "term")
	if err := <-result; !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestSuccessLeavesNoDescendant(t *testing.T) {
	out, result := background(t.Context(), t, shell(2, brood))
	pids := out.pids(2)
	must(t, <-result)
	wantGone(t, pids)
}

func TestKilledKeeperLeavesNoDescendantAndHarmsNoOther(t *testing.T) {
	out, result := background(t.Context(), t, shell(2, brood+"idle"))
	pids := out.pids(2)

	ctx, cancel := context.WithCancel(t.Context())
	otherOut, otherResult := background(ctx, t, shell(1, "echo $$ $PPID; idle"))
	child := exec.CommandContext(ctx, "sleep", "300")
	must(t, child.Start())
	bystanders := append(otherOut.pids(1), child.Process.Pid)

	must(t, syscall.Kill(pids[1], syscall.SIGKILL))
	if err := <-result; err == nil || !strings.Contains(err.Error(), "keeper of the ranks") {
		t.Errorf("got %v", err)
	}
	wantGone(t, pids)
	awaitState(t, "S", bystanders...)
	cancel()
	_ = child.Wait()
	if err := <-otherResult; !errors.Is(err, context.Canceled) {
		t.Errorf("the other job: %v", err)
	}
}

func TestRanksGetTheJobsStreams(t *testing.T) {
	out, result := background(t.Context(), t, shell(1, `echo out; readlink /proc/$$/fd/0 >&2`))
	out.expect("out", os.DevNull)
	must(t, <-result)
}
