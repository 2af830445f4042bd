// Package collectivetest is the conformance suite that every collective.Group
// passes, and a way for other tests to run several ranks, as goroutines or processes.
//
// It fails the calling test. A rank that hangs is aborted after a minute, so
// that the test names it.
package collectivetest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/device"
)

const hung = time.Minute

// Backend is an implementation of collective.Group. Each function is called
// from the goroutine of the rank concerned.
type Backend struct {
	// Join makes one rank of the group named job, in this process or another.
	Join func(ctx context.Context, job string, rank, size int) (collective.Group, error)
	// Write stores data, which has no gaps between its rows, in the view t. It is
	// ordered with g's collectives.
	Write func(g collective.Group, t device.Tensor, data []byte)
	// Read waits for g's collectives, and returns the view t as Write takes it.
	Read func(g collective.Group, t device.Tensor) []byte

	// Processes makes each rank of Run a process, whose one goroutine also closes its group.
	Processes bool
	// MaxRanks is the size of the largest group, at least 3. Zero means 5.
	MaxRanks int
	// AnySumOrder excuses AllReduce from adding in rank order.
	AnySumOrder bool
	// MovesPadding lets Broadcast and AllReduce of whole rows change the padding between those rows.
	MovesPadding bool
}

func (b Backend) maxRanks() int { return cmp.Or(b.MaxRanks, 5) }

// SharedMemory is the Backend of collective.Join. Its Write and Read suit any
// group whose tensors are device.HostMemory.
func SharedMemory() Backend {
	return Backend{
		Join: func(ctx context.Context, job string, rank, size int) (collective.Group, error) {
			return collective.Join(ctx, collective.Config{Job: job, Rank: rank, Size: size})
		},
		Write: func(_ collective.Group, t device.Tensor, data []byte) {
			for r := range t.Rows {
				data = data[copy(t.Row(r), data):]
			}
		},
		Read: func(_ collective.Group, t device.Tensor) []byte {
			data := make([]byte, 0, t.Rows*t.Cols*t.Type.Size())
			for r := range t.Rows {
				data = append(data, t.Row(r)...)
			}
			return data
		},
	}
}

// Ranks runs body on each rank of a new group, as goroutines, and closes the
// group. An error from body aborts the group and fails the test.
func (b Backend) Ranks(t testing.TB, size int, body func(g collective.Group) error) {
	t.Helper()
	job := rand.Text()
	errs := make([]error, size)
	var ranks sync.WaitGroup
	for rank := range size {
		ranks.Go(func() {
			if err := b.Rank(t.Context(), job, rank, size, body); err != nil {
				errs[rank] = fmt.Errorf("on rank %d of %d: %w", rank, size, err)
			}
		})
	}
	ranks.Wait()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// Rank joins a group as one rank, runs body, and closes the group. An error from body aborts it.
func (b Backend) Rank(ctx context.Context, job string, rank, size int, body func(collective.Group) error) error {
	g, err := b.Join(ctx, job, rank, size)
	if err != nil {
		return err
	}
	watchdog := time.AfterFunc(hung, func() { g.Abort(fmt.Errorf("still running after %v", hung)) })
	defer watchdog.Stop()
	if err = body(g); err != nil {
		g.Abort(err)
	}
	return errors.Join(err, g.Close())
}

// Run holds a Backend to the contract of collective.Group. Some cases start the
// test binary again to get ranks that can be killed, so the calling test must
// be able to run alone.
func Run(t *testing.T, b Backend) {
	for _, c := range []struct {
		name    string
		minSize int
		body    func(Backend, collective.Group) error
	}{
		{"Alloc", 1, checkAlloc},
		{"Broadcast", 1, checkBroadcast},
		{"AllGather", 1, checkAllGather},
		{"AllToAll", 1, checkAllToAll},
		{"AllReduce", 1, checkAllReduce},
		{"SumOrder", 3, checkSumOrder},
		{"Messages", 1, checkMessages},
		{"RandomSequence", 1, checkRandomSequence},
		{"Conclude", 1, checkConclude},
		{"AbortWhileIdle", 1, checkAbortWhileIdle},
		{"ConcludeWhileWaiting", 2, checkConcludeWhileWaiting},
		{"EarlyClose", 2, checkEarlyClose},
	} {
		if c.name == "SumOrder" && b.AnySumOrder {
			continue
		}
		b.run(t, c.name, func(s *stage) {
			for size := c.minSize; size <= b.maxRanks(); size++ {
				s.group(size, func(g collective.Group) error { return c.body(b, g) })
			}
		})
	}
	b.run(t, "BarrierWaits", testBarrierWaits)
	b.run(t, "AbortEndsWaits", testAbortEndsWaits)
	b.run(t, "OneFirstFailure", testOneFirstFailure)
	b.run(t, "CleanClose", testCleanClose)
	t.Run("Kill", func(t *testing.T) { testKill(t, b) })
}
