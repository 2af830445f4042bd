//go:build cuda

package nccl_test

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
	"lockstep/nccl"
)

// short is a timeout that tests can wait out.
const short = 5 * time.Second

func wantFailure(err error, rank int, cause error) error {
	if e, ok := errors.AsType[*collective.Error](err); !ok || e.Rank != rank || !errors.Is(e, cause) {
		return errors.Join(fmt.Errorf("want rank %d to fail with %q", rank, cause.Error()), err)
	}
	return nil
}

func signalWhenReady(victim int, sig os.Signal) func(*collectivetest.Processes) []int {
	return func(p *collectivetest.Processes) []int {
		p.AwaitReady()
		p.Signal(victim, sig)
		return []int{victim}
	}
}

// replay runs passes until the group fails, and is ready once they are recorded.
func replay(m member, child collectivetest.Child) error {
	p, err := newPass(m)
	for n := 0; err == nil; n++ {
		if n == 3 {
			child.Ready()
		}
		err = p.step(n)
	}
	return err
}

func TestKilledDuringReplay(t *testing.T) {
	onRanks(t, "abb", 0, signalWhenReady(1, syscall.SIGKILL), func(m member, child collectivetest.Child) error {
		return wantFailure(replay(m, child), 1, collective.ErrLost)
	})
}

func TestFrozen(t *testing.T) {
	const lead = 2
	t.Run("DuringReplay", func(t *testing.T) {
		onRanks(t, "abc", short, signalWhenReady(1, syscall.SIGSTOP), func(m member, child collectivetest.Child) error {
			return wantFailure(replay(m, child), 1, collective.ErrFrozen)
		})
	})
	// In these the lead only waits to be frozen, and the others wait for it.
	for name, wait := range map[string]func(member) error{
		"IdleLead": func(m member) error {
			_, err := m.Announce(nil, lead)
			if err := wantFailure(err, lead, collective.ErrFrozen); err != nil {
				return err
			}
			_, err = m.Conclude(0)
			return err
		},
		"BeforeItConcludes": func(m member) error {
			_, err := m.Conclude(0)
			return err
		},
		"BeforeItsPartOfACollective": func(m member) error {
			m.Barrier()
			return errors.Join(m.Group.Close(), m.Err())
		},
	} {
		t.Run(name, func(t *testing.T) {
			onRanks(t, "aaa", short, signalWhenReady(lead, syscall.SIGSTOP), func(m member, child collectivetest.Child) error {
				child.Ready()
				if m.Rank() == lead {
					time.Sleep(time.Hour)
				}
				return wantFailure(wait(m), lead, collective.ErrFrozen)
			})
		})
	}
}

func TestARankThatRunsButTakesNoPart(t *testing.T) {
	onRanks(t, "abc", short, nil, func(m member, _ collectivetest.Child) error {
		if m.Rank() == 1 {
			<-m.Done()
			return wantFailure(m.Err(), 1, collective.ErrFrozen)
		}
		m.Barrier()
		_ = device.Sync(m.d) // nil if the abort ended the kernel before the device looked
		return wantFailure(m.Err(), 1, collective.ErrFrozen)
	})
}

func TestNeitherIdlingNorSuspensionOfAllIsAFailure(t *testing.T) {
	onRanks(t, "aa", short, func(p *collectivetest.Processes) []int {
		p.AwaitReady()
		for _, sig := range []os.Signal{syscall.SIGSTOP, syscall.SIGCONT} {
			p.Signal(0, sig)
			p.Signal(1, sig)
			time.Sleep(short + time.Second)
		}
		p.Signal(1, syscall.SIGUSR1)
		return nil
	}, func(m member, child collectivetest.Child) error {
		p, err := newPass(m)
		if err != nil {
			return err
		}
		wake := make(chan os.Signal, 1)
		signal.Notify(wake, syscall.SIGUSR1)
		child.Ready()
		if m.Rank() == 1 {
			<-wake
		}
		if _, err := m.Announce(nil, 1); err != nil {
			return err
		}
		return p.step(0)
	})
}

func TestRanksThatAllocateDifferently(t *testing.T) {
	onRanks(t, "aa", 0, nil, func(m member, _ collectivetest.Child) error {
		_, err := m.Alloc(device.Dense(device.F32, 1, 1+m.Rank()), collective.Private)
		if !strings.HasPrefix(fmt.Sprint(err), "rank 0: it allocated a different tensor") {
			return errors.Join(errors.New("want rank 0 blamed"), err)
		}
		return nil
	})
}

// garbling spoils what it writes to a view that spans so many bytes, as a faulty link would on the way.
type garbling struct {
	nccl.Device
	from int
}

func (g garbling) Write(dst device.Tensor, src []byte) {
	if dst.Bytes() >= g.from {
		device.View[float32](src)[5]++
	}
	g.Device.Write(dst, src)
}

func TestStartUpRefuses(t *testing.T) {
	const sound = math.MaxInt
	for name, c := range map[string]struct {
		garbleFrom      int
		variable, value string
		want            string
	}{
		"WrongSums":      {0, "", "", "all-reduce of 4096 bytes gave 19 in place of 18"},
		"WrongLargeSums": {100 << 10, "", "", "all-reduce of 131072 bytes gave 19 in place of 18"},
		"BlockingCalls":  {sound, "NCCL_COMM_BLOCKING", "1", "rank 0: NCCL_COMM_BLOCKING"},
		"UnmixedGraphs":  {sound, "NCCL_GRAPH_MIXING_SUPPORT", "0", "rank 0: NCCL_GRAPH_MIXING_SUPPORT"},
	} {
		t.Run(name, func(t *testing.T) {
			child, ok := collectivetest.AsChild()
			if !ok {
				collectivetest.Start(t, 2).Wait()
				return
			}
			m, cfg, err := open(t.Context(), collective.Config{Job: child.Job, Rank: child.Rank, Size: 2}, small)
			if err != nil {
				t.Fatal(err)
			}
			var d nccl.Device = m.d
			if child.Rank == 0 {
				d = garbling{d, c.garbleFrom}
				if c.variable != "" {
					t.Setenv(c.variable, c.value)
				}
			}
			g, err := nccl.Join(m.host, d, cfg)
			if err == nil {
				_, err = g.Alloc(device.Dense(device.F32, 64, 1024), collective.Private)
				err = errors.Join(err, g.Close())
			}
			if !strings.Contains(fmt.Sprint(err), c.want) {
				t.Errorf("got %v, want %q", err, c.want)
			}
			if err := errors.Join(m.d.Close(), m.host.Close()); err != nil {
				t.Error(err)
			}
		})
	}
}
