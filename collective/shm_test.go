package collective_test

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
)

var shm = collectivetest.SharedMemory()

func TestConformance(t *testing.T) { collectivetest.Run(t, shm) }

// everywhere runs a test on one host, and on two of which the first has one rank.
func everywhere(t *testing.T, test func(*testing.T, collectivetest.Backend)) {
	t.Run("OneHost", func(t *testing.T) { test(t, shm) })
	t.Run("TwoHosts", func(t *testing.T) { test(t, collectivetest.NewHosts(t, "abb").Backend()) })
}

func TestCallsDoNotAllocate(t *testing.T) {
	hosts := collectivetest.NewHosts(t, "abb")
	hosts.Plaintext = true // crypto/tls allocates a few bytes for each read of its socket
	t.Run("OneHost", func(t *testing.T) { testCallsDoNotAllocate(t, shm) })
	t.Run("TwoHosts", func(t *testing.T) { testCallsDoNotAllocate(t, hosts.Backend()) })
}

func testCallsDoNotAllocate(t *testing.T, b collectivetest.Backend) {
	const runs = 100
	b.Ranks(t, 3, func(g collective.Group) error {
		private, err1 := g.Alloc(device.Padded(device.F32, 3, 7000), collective.Private)
		gathered, err2 := g.Alloc(device.Padded(device.F32, 3, 70), collective.Gathered)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		counts, all, msg := []int{30, 30, 10}, make([]uint64, 3), make([]byte, 100)
		tick := func() {
			g.Barrier()
			g.Broadcast(private, 1)
			g.AllReduce(private)
			g.AllReduce(private.RowRange(0, 1))
			g.AllGather(gathered, counts)
			msg, _ = g.Announce(msg, 1)
			_ = g.BroadcastBytes(msg, 0)
			_ = g.Exchange(1, all)
		}
		if g.Rank() != 0 {
			for range runs + 1 { // AllocsPerRun warms up with one more, and counts all ranks
				tick()
			}
		} else if n := testing.AllocsPerRun(runs, tick); n != 0 {
			return fmt.Errorf("%v allocations a tick", n)
		}
		g.Barrier()
		return g.Err()
	})
}

func TestMemoryIsAlignedAndLazy(t *testing.T) {
	for size := 1; size <= 2; size++ {
		shm.Ranks(t, size, func(g collective.Group) error {
			for _, shape := range []device.Shape{device.Dense(device.F16, 1, 3), device.Dense(device.F32, 1<<14, 1<<14)} {
				x, err := g.Alloc(shape, collective.Private)
				if err != nil {
					return err
				}
				mem := x.Mem.(device.HostMemory)
				start := unsafe.Pointer(&mem[0])
				if uintptr(start)%64 != 0 {
					return fmt.Errorf("a tensor starts at %p", start)
				}
				mem[len(mem)-1] = 1
				pages := make([]byte, (len(mem)+os.Getpagesize()-1)/os.Getpagesize())
				if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(start), uintptr(len(mem)), uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
					return errno
				}
				if n := strings.Count(string(pages), "\x01"); n == 0 || n > len(pages)/2+1 {
					return fmt.Errorf("%d of %d pages are resident after touching one", n, len(pages))
				}
			}
			return nil
		})
	}
}

func TestIdleRankSleeps(t *testing.T) {
	const idle = 300 * time.Millisecond
	shm.Ranks(t, 2, func(g collective.Group) error {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		if g.Rank() == 1 {
			time.Sleep(idle)
		}
		var before, after unix.Timespec
		err1 := unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &before)
		_, err2 := g.Announce(nil, 1)
		err3 := unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &after)
		if used := time.Duration(after.Nano() - before.Nano()); used > idle/6 {
			return fmt.Errorf("used %v of a core to wait %v", used, idle)
		}
		return errors.Join(err1, err2, err3)
	})
}

func TestDisagreementFailsTheGroup(t *testing.T) { everywhere(t, testDisagreement) }

func testDisagreement(t *testing.T, b collectivetest.Backend) {
	for want, call := range map[string]func(g collective.Group, n int) error{
		"rank 0: it allocated a different tensor than rank 2": func(g collective.Group, n int) error {
			_, err := g.Alloc(device.Dense(device.F32, 1, n), collective.Private)
			return err
		},
		"rank 0: expected a broadcast of 4 bytes, but rank 2 sent 8": func(g collective.Group, n int) error {
			return errors.Join(g.BroadcastBytes(make([]byte, n), 2), g.Exchange(0, make([]uint64, 3)))
		},
	} {
		b.Ranks(t, 3, func(g collective.Group) error {
			if err := call(g, []int{4, 8, 8}[g.Rank()]); err == nil || !strings.Contains(err.Error(), want) {
				return errors.Join(fmt.Errorf("want %q", want), err)
			}
			return nil
		})
	}
}

func TestMisusePanics(t *testing.T) { everywhere(t, testMisuse) }

func testMisuse(t *testing.T, b collectivetest.Backend) {
	b.Ranks(t, 2, func(g collective.Group) error {
		shape := device.Dense(device.F32, 1, 2)
		private, err1 := g.Alloc(shape, collective.Private)
		gathered, err2 := g.Alloc(shape, collective.Gathered)
		for name, call := range map[string]func(){
			"foreign tensor":    func() { g.AllReduce(device.HostTensor(shape, make([]byte, 8))) },
			"reduce a gathered": func() { g.AllReduce(gathered) },
			"gather a private":  func() { g.AllGather(private, []int{1, 1}) },
			"wrong counts":      func() { g.AllGather(gathered, []int{1, 2}) },
			"no such root":      func() { g.Broadcast(private, 2) },
		} {
			if !panics(call) {
				return fmt.Errorf("%s: no panic", name)
			}
		}
		return errors.Join(err1, err2)
	})
}

func panics(f func()) (did bool) {
	defer func() { did = recover() != nil }()
	f()
	return false
}

func TestCloseFreesEverything(t *testing.T) { everywhere(t, testCloseFrees) }

func testCloseFrees(t *testing.T, b collectivetest.Backend) {
	held := func() (files, mappings int) {
		fds, err1 := os.ReadDir("/proc/self/fd")
		maps, err2 := os.ReadFile("/proc/self/maps")
		if err := errors.Join(err1, err2); err != nil {
			t.Fatal(err)
		}
		return len(fds), strings.Count(string(maps), "memfd:lockstep")
	}
	files, mappings := held()
	b.Ranks(t, 3, func(g collective.Group) error {
		_, err := g.Alloc(device.Dense(device.F32, 8, 8), collective.Private)
		if err := errors.Join(err, g.Close()); err != nil {
			return err
		}
		g.Abort(errors.New("too late"))
		if g.Exchange(0, make([]uint64, 3)) == nil {
			return errors.New("a closed group still works")
		}
		return g.Err()
	})
	if f, m := held(); f > files || m > mappings {
		t.Errorf("files went from %d to %d, and mappings from %d to %d", files, f, mappings, m)
	}
}
