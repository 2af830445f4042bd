package lease

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
)

var (
	quiet = hclog.NewNullLogger()
	// patient never finds a lease stale, so a takeover proves that its holder was known gone.
	patient = timing{beat: 10 * time.Millisecond, poll: 5 * time.Millisecond, grace: 50 * time.Millisecond, stale: time.Hour}
	// hasty is for holders that cannot beat.
	hasty = timing{beat: 10 * time.Millisecond, poll: 5 * time.Millisecond, grace: 50 * time.Millisecond, stale: 200 * time.Millisecond}
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func take(t *testing.T, path string, pace timing) (*Lease, error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	l, err := acquire(ctx, path, quiet, identify(), pace)
	if err == nil {
		t.Cleanup(func() { must(t, l.Release()) })
	}
	return l, err
}

func leasePath(t *testing.T) string { return filepath.Join(t.TempDir(), "out.lease") }

// plant leaves a lease as a dead holder would.
func plant(t *testing.T, path string, content []byte) {
	t.Helper()
	folder := filepath.Join(path, tokenPrefix+rand.Text())
	must(t, os.MkdirAll(filepath.Join(folder, "leftover"), 0o777))
	must(t, os.WriteFile(filepath.Join(folder, holderName), content, 0o666))
}

// TestMain doubles as a holder. At a first line of input it takes the lease. At a
// second it removes the file "data" without checking, and then checks.
func TestMain(m *testing.M) {
	path := os.Getenv("LEASE_TEST_PATH")
	if path == "" {
		os.Exit(m.Run())
	}
	in := bufio.NewScanner(os.Stdin)
	in.Scan()
	l, err := acquire(context.Background(), path, quiet, identify(), patient)
	fmt.Println(err)
	if err == nil && in.Scan() {
		fmt.Println(os.Remove(l.Fence("data")) == nil, errors.Is(l.Check(), ErrLost), l.Release())
	}
}

type child struct {
	*exec.Cmd
	in  io.Writer
	out *bufio.Scanner
}

func start(t *testing.T, path string) child {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), "LEASE_TEST_PATH="+path)
	cmd.Stderr = os.Stderr
	in, err := cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return child{cmd, in, bufio.NewScanner(out)}
}

func (c child) prompt() { _, _ = io.WriteString(c.in, "\n") }

func (c child) reply() string {
	c.out.Scan()
	return c.out.Text()
}

func startHolder(t *testing.T, path string) child {
	t.Helper()
	c := start(t, path)
	c.prompt()
	if got := c.reply(); got != "<nil>" {
		t.Fatalf("the holder says %q", got)
	}
	return c
}

func (c child) freeze(t *testing.T) {
	t.Helper()
	must(t, c.Process.Signal(syscall.SIGSTOP))
	var status syscall.WaitStatus
	_, err := syscall.Wait4(c.Process.Pid, &status, syscall.WUNTRACED, nil)
	must(t, err)
}

func TestLiveHolderIsNamed(t *testing.T) {
	path := leasePath(t)
	data := filepath.Join(filepath.Dir(path), "data")
	must(t, os.WriteFile(data, nil, 0o666))
	c := startHolder(t, path)
	_, err := take(t, path, patient)
	host, _ := os.Hostname()
	if held, ok := errors.AsType[*HeldError](err); !ok || *held != (HeldError{host, c.Process.Pid}) {
		t.Fatalf("got %v", err)
	}
	c.prompt()
	if got := c.reply(); got != "true false <nil>" {
		t.Fatalf("removed, lost, release: %s", got)
	}
	if left, _ := os.ReadDir(filepath.Dir(path)); len(left) > 0 {
		t.Fatalf("left behind: %v", left)
	}
}

func TestKilledHolderIsTakenOver(t *testing.T) {
	for _, fate := range []string{"reaped", "zombie", "dying"} {
		t.Run(fate, func(t *testing.T) {
			path, pace := leasePath(t), patient
			c := startHolder(t, path)
			if pace.grace = time.Hour; fate == "dying" {
				time.AfterFunc(100*time.Millisecond, func() { _ = c.Process.Kill() })
			} else {
				must(t, c.Process.Kill())
			}
			if fate == "reaped" {
				_ = c.Wait()
			}
			_, err := take(t, path, pace)
			must(t, err)
		})
	}
}

func TestFrozenHolderLosesAndDoesNoHarm(t *testing.T) {
	path := leasePath(t)
	data := filepath.Join(filepath.Dir(path), "data")
	must(t, os.WriteFile(data, nil, 0o666))
	c := startHolder(t, path)
	c.freeze(t)
	l, err := take(t, path, hasty)
	must(t, err)
	c.prompt()
	must(t, c.Process.Signal(syscall.SIGCONT))
	if got := c.reply(); got != "false true <nil>" {
		t.Fatalf("removed, lost, release: %s", got)
	}
	must(t, l.Check())
	must(t, os.Remove(l.Fence("data")))
}

func TestOneOfRacingProcessesWins(t *testing.T) {
	path := leasePath(t)
	for range 5 { // from the second round on, they race to evict the last winner
		var rivals, winners []child
		for range 4 {
			rivals = append(rivals, start(t, path))
		}
		for _, c := range rivals {
			c.prompt()
		}
		for _, c := range rivals {
			if got := c.reply(); got == "<nil>" {
				winners = append(winners, c)
			} else if !strings.HasPrefix(got, "held by") {
				t.Fatalf("a loser says %q", got)
			}
		}
		if len(winners) != 1 {
			t.Fatalf("%d winners", len(winners))
		}
		must(t, winners[0].Process.Kill())
		_ = winners[0].Wait()
	}
}

// The tests below run at the standard pace, on synctest's clock.

func TestOneOfRacingTakersOfAStaleLeaseWins(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for range 10 {
			path := leasePath(t)
			plant(t, path, holder{process{Host: "far", PID: 1}, 5}.encode())
			won := make(chan *Lease, 6)
			var takers sync.WaitGroup
			for range cap(won) {
				takers.Go(func() {
					if l, err := Acquire(t.Context(), path, quiet); err == nil {
						won <- l
					} else if _, ok := errors.AsType[*HeldError](err); !ok {
						t.Error(err)
					}
				})
			}
			takers.Wait()
			if len(won) != 1 {
				t.Errorf("%d winners", len(won))
			}
			for len(won) > 0 {
				l := <-won
				must(t, errors.Join(l.Check(), l.Release()))
			}
		}
	})
}

func TestOnlyProofOfDeathSkipsTheWait(t *testing.T) {
	self := identify()
	if self.Scope == "" {
		t.Skip("/proc does not describe this process")
	}
	const unusedPID = 1<<22 + 1 // above the kernel's limit
	for name, tc := range map[string]struct {
		content []byte
		waits   bool
	}{
		"no such pid":               {holder{process{self.Host, unusedPID, self.Scope, "1"}, 0}.encode(), false},
		"pid reused":                {holder{process{self.Host, self.PID, self.Scope, "1"}, 0}.encode(), false},
		"alive and silent":          {holder{self, 0}.encode(), true},
		"another host":              {holder{process{"far", unusedPID, self.Scope, "1"}, 0}.encode(), true},
		"another boot or container": {holder{process{self.Host, unusedPID, "other", "1"}, 0}.encode(), true},
		"damaged by a crash":        {make([]byte, 50), true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				path := leasePath(t)
				plant(t, path, tc.content)
				plant(t, path+"."+tokenPrefix+rand.Text(), nil)
				var logged bytes.Buffer
				began := time.Now()
				l, err := Acquire(t.Context(), path, hclog.New(&hclog.LoggerOptions{Output: &logged}))
				must(t, err)
				waited := time.Since(began)
				must(t, l.Release())
				if tc.waits && (waited < 15*time.Second || waited > 16*time.Second) || !tc.waits && waited != 0 {
					t.Errorf("waited %v", waited)
				}
				if strings.Contains(logged.String(), "waiting") != tc.waits {
					t.Errorf("logged %q", &logged)
				}
				if left, _ := os.ReadDir(filepath.Dir(path)); len(left) > 0 {
					t.Errorf("left behind: %v", left)
				}
			})
		})
	}
}

func TestHolderOnAnotherHostIsKnownByItsHeartbeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := leasePath(t)
		l, err := acquire(t.Context(), path, quiet, process{Host: "far", PID: 7}, standard)
		must(t, err)
		defer func() { must(t, l.Release()) }()
		time.Sleep(time.Minute)
		_, err = Acquire(t.Context(), path, quiet)
		if err == nil || err.Error() != `held by pid 7 on host "far"` {
			t.Fatalf("got %v", err)
		}

		must(t, l.Check())
		synctest.Wait()
		must(t, os.RemoveAll(path))
		time.Sleep(time.Second)
		if err := l.Check(); !errors.Is(err, ErrLost) {
			t.Fatalf("after removal: %v", err)
		}
	})
}

func TestWaitEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := leasePath(t)
		plant(t, path, nil)
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Second)
		defer cancel()
		if _, err := Acquire(ctx, path, quiet); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v", err)
		}
	})
}

func TestOtherFilesAreLeftAlone(t *testing.T) {
	for _, name := range []string{"out.lease", "out.lease/contract.pdf"} {
		path := leasePath(t)
		file := filepath.Join(filepath.Dir(path), name)
		must(t, os.MkdirAll(filepath.Dir(file), 0o777))
		must(t, os.WriteFile(file, nil, 0o666))
		if _, err := take(t, path, hasty); !errors.Is(err, ErrNotLease) {
			t.Errorf("%s: got %v", name, err)
		}
		_, err := os.Stat(file)
		must(t, err)
	}
}

func FuzzParseStat(f *testing.F) {
	f.Add("a) Z (b")
	f.Fuzz(func(t *testing.T, name string) {
		parseStat([]byte(name))
		state, start, ok := parseStat([]byte("12 (" + name + ") S" + strings.Repeat(" 0", 18) + " 345 6 7\n"))
		if state != "S" || start != "345" || !ok {
			t.Fatalf("got %q, %q, %v", state, start, ok)
		}
	})
}

func TestFoldersThatOnlyLookLikeALeaseStay(t *testing.T) {
	path := leasePath(t)
	inside, beside := filepath.Join(path, "held-out"), path+".held-out"
	must(t, errors.Join(os.MkdirAll(inside, 0o777), os.Mkdir(beside, 0o777)))
	if _, err := Acquire(t.Context(), path, hclog.NewNullLogger()); !errors.Is(err, ErrNotLease) {
		t.Fatalf("got %v, want a refusal", err)
	}
	must(t, os.Remove(inside))
	l, err := Acquire(t.Context(), path, hclog.NewNullLogger())
	must(t, err)
	must(t, errors.Join(l.Release(), os.Remove(beside)))
}
