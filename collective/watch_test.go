package collective_test

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
)

// short is a StallTimeout that tests can wait out, and a loaded machine does not reach.
const short = 2 * time.Second

// inProcesses runs body in a process for each letter of layout, which is its
// host. parent runs beside them, and names those that will not finish.
func inProcesses(t *testing.T, layout string, stall time.Duration,
	parent func(*collectivetest.Processes) (except []int), body func(collective.Group, collectivetest.Child) error,
) {
	child, ok := collectivetest.AsChild()
	if !ok {
		t.Parallel()
		p := collectivetest.Start(t, len(layout))
		p.AwaitReady()
		p.Wait(parent(p)...)
		return
	}
	hosts := collectivetest.NewHosts(t, layout)
	hosts.StallTimeout = stall
	err := hosts.Backend().Rank(t.Context(), child.Job, child.Rank, len(layout), func(g collective.Group) error { return body(g, child) })
	if err != nil {
		t.Fatal(err)
	}
}

func unattended(*collectivetest.Processes) []int { return nil }

func signalling(victim int, sig os.Signal) func(*collectivetest.Processes) []int {
	return func(p *collectivetest.Processes) []int {
		p.Signal(victim, sig)
		return []int{victim}
	}
}

func wantFailure(err error, rank int, cause error) error {
	if e, ok := errors.AsType[*collective.Error](err); !ok || e.Rank != rank || !errors.Is(e, cause) {
		return errors.Join(fmt.Errorf("want rank %d to fail with %q", rank, cause.Error()), err)
	}
	return nil
}

// work reduces, at an easy pace, a tensor too large for a socket to hold, until the group fails.
func work(g collective.Group, child collectivetest.Child) error {
	x, err := g.Alloc(device.Dense(device.F32, 1, 1<<20), collective.Private)
	for child.Ready(); err == nil; err = g.Err() {
		g.AllReduce(x)
		time.Sleep(10 * time.Millisecond)
	}
	return err
}

// outlast works until the victim fails the group, and then concludes.
func outlast(victim int, cause error) func(collective.Group, collectivetest.Child) error {
	return func(g collective.Group, child collectivetest.Child) error {
		if err := wantFailure(work(g, child), victim, cause); err != nil {
			return err
		}
		code, err := g.Conclude(70 + g.Rank())
		if lead := g.Size() - 1; victim == lead {
			return wantFailure(err, victim, cause)
		} else if code != 70+lead {
			return errors.Join(fmt.Errorf("concluded with %d", code), err)
		}
		return err
	}
}

func TestAStoppedRankIsBlamed(t *testing.T) {
	t.Parallel()
	for layout, victims := range map[string][]int{"aaa": {0, 2}, "aabb": {0, 1, 3}} {
		for _, victim := range victims {
			t.Run(fmt.Sprint(layout, victim), func(t *testing.T) {
				inProcesses(t, layout, short, signalling(victim, syscall.SIGSTOP), outlast(victim, collective.ErrFrozen))
			})
		}
	}
}

// The conformance suite kills only the first and the last rank.
func TestAKilledGatewayIsBlamed(t *testing.T) {
	inProcesses(t, "aabc", 0, signalling(1, syscall.SIGKILL), outlast(1, collective.ErrLost))
}

// One rank keeps the others waiting for longer than the timeout, while its process runs.
func TestALateRank(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"aaa", "abc"} {
		t.Run("Stuck/"+layout, func(t *testing.T) {
			inProcesses(t, layout, short, unattended, func(g collective.Group, child collectivetest.Child) error {
				if child.Ready(); g.Rank() == 1 {
					<-g.Done()
				}
				return wantFailure(g.Exchange(0, make([]uint64, 3)), 1, collective.ErrFrozen)
			})
		})
	}
	for name, c := range map[string]struct {
		layout string
		late   int
		pass   func(collective.Group)
	}{
		"Computing": {"aab", 0, func(collective.Group) {
			for start := time.Now(); time.Since(start) < short/10; {
			}
		}},
		"WaitingForItsDevice": {"aab", 2, func(g collective.Group) { g.Watch().Attend() }},
	} {
		t.Run(name, func(t *testing.T) {
			inProcesses(t, c.layout, short, unattended, func(g collective.Group, child collectivetest.Child) error {
				child.Ready()
				for start := time.Now(); g.Rank() == c.late && time.Since(start) < short*3/2; time.Sleep(short / 10) {
					c.pass(g)
				}
				return g.Exchange(0, make([]uint64, 3))
			})
		})
	}
}

// Ranks 0 and 1 share a host, and wait for the lead throughout. A rank that runs for a whole timeout while
// another is stopped is right to blame it, so the timeout leaves a busy machine ample time to pass the signals on.
func TestNeitherIdlingNorSuspensionOfAllIsAFailure(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	const layout, lead, timeout, pause = "aab", 2, 5 * time.Second, 5500 * time.Millisecond
	inProcesses(t, layout, timeout, func(p *collectivetest.Processes) []int {
		p.Suspend()
		time.Sleep(pause)
		for rank := range layout {
			p.Signal(rank, syscall.SIGCONT)
		}
		time.Sleep(pause)
		p.Signal(lead, syscall.SIGUSR1)
		return nil
	}, func(g collective.Group, child collectivetest.Child) error {
		wake, start, before := make(chan os.Signal, 1), time.Now(), g.Watch().Waited()
		signal.Notify(wake, syscall.SIGUSR1)
		if child.Ready(); g.Rank() == lead {
			<-wake
		}
		_, err := g.Announce(nil, lead)
		if waited, all := g.Watch().Waited()-before, time.Since(start); waited > all-pause/2 {
			err = errors.Join(err, fmt.Errorf("it counts %v of %v as waiting, though it was stopped for %v", waited, all, pause))
		}
		return errors.Join(err, g.Exchange(0, make([]uint64, g.Size())))
	})
}

// A rank that wakes up finds the story that the others told.
func TestAThawedRankLearnsOfItsBlame(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	inProcesses(t, "ab", short, func(p *collectivetest.Processes) []int {
		p.Signal(0, syscall.SIGSTOP)
		p.AwaitReadyOf(1)
		p.Signal(0, syscall.SIGCONT)
		return nil
	}, func(g collective.Group, child collectivetest.Child) error {
		err := work(g, child)
		if child.Ready(); !strings.Contains(err.Error(), "no sign of life") {
			return err
		}
		return wantFailure(err, 0, collective.ErrFrozen)
	})
}

// The whole process counts here, signs of life included. The aim is 1%, and a spin would be 10 times over the bound.
func TestAnIdleProcessUsesLittleOfACore(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	const idle = 3 * time.Second
	inProcesses(t, "aab", 0, unattended, func(g collective.Group, child collectivetest.Child) error {
		used := func() time.Duration {
			var usage syscall.Rusage
			_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
			return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
		}
		child.Ready()
		before := used()
		if g.Rank() == 2 {
			time.Sleep(idle)
		}
		_, err := g.Announce(nil, 2)
		if spent := used() - before; spent > idle/10 {
			return fmt.Errorf("used %v of a core to wait %v", spent, idle)
		}
		return err
	})
}

func TestAnOverlayDrainsAndNamesARankThatLeavesEarly(t *testing.T) {
	for _, layout := range []string{"aaa", "abc"} {
		b := collectivetest.NewHosts(t, layout).Backend()
		drained := make(chan int, 3)
		b.Ranks(t, 3, func(g collective.Group) error {
			w := g.Watch()
			w.Begin()
			if w.Leave(); g.Rank() == 0 {
				time.Sleep(20 * time.Millisecond)
			}
			drained <- g.Rank()
			if w.Drain(); len(drained) < 3 {
				return errors.New("drained before the others")
			}
			return g.Err()
		})
		b.Ranks(t, 3, func(g collective.Group) error {
			if g.Rank() == 0 {
				g.Watch().Leave()
			} else {
				g.Watch().Begin()
			}
			if <-g.Done(); !strings.HasPrefix(g.Err().Error(), "rank 0: it left") {
				return g.Err()
			}
			return nil
		})
	}
}
