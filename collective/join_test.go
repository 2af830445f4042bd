package collective

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// joining starts a Join, and returns the way to wait for its outcome.
func joining(ctx context.Context, cfg Config) <-chan error {
	outcome := make(chan error, 1)
	go func() {
		g, err := Join(ctx, cfg)
		if err == nil {
			err = errors.Join(g.Exchange(0, make([]uint64, cfg.Size)), g.Close())
		}
		outcome <- err
	}()
	return outcome
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

// impersonate does a rank's handshake and no more.
func impersonate(t *testing.T, cfg Config) *net.UnixConn {
	t.Helper()
	conn, fd, err := knock(t.Context(), cfg, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = errors.Join(conn.Close(), unix.Close(fd)) })
	return conn
}

func TestJoinChecksItsConfig(t *testing.T) {
	wantError(t, <-joining(t.Context(), Config{Job: "j", Rank: 2, Size: 2}), "no rank 2 in a group of 2")
	wantError(t, <-joining(t.Context(), Config{Job: "j"}), "no rank 0 in a group of 0")
	wantError(t, <-joining(t.Context(), Config{Size: 2}), "no name")
}

func TestJoinTimeoutListsTheMissing(t *testing.T) {
	job := rand.Text()
	lead := joining(t.Context(), Config{Job: job, Rank: 3, Size: 4})
	wantError(t, <-joining(t.Context(), Config{Job: job, Rank: 1, Size: 4, Timeout: time.Second}), "missing ranks: 0, 2)")
	wantError(t, <-lead, "missing ranks: 0, 2)")
	wantError(t, <-joining(t.Context(), Config{Job: job, Size: 4, Timeout: 20 * time.Millisecond}), "missing ranks: 3)")
}

func TestJoinIsInterrupted(t *testing.T) {
	for rank := range 2 {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(10*time.Millisecond, cancel)
		err := <-joining(ctx, Config{Job: rand.Text(), Rank: rank, Size: 2})
		if !errors.Is(err, ErrInterrupted) || !errors.Is(err, context.Canceled) {
			t.Errorf("rank %d: got %v, want an interruption", rank, err)
		}
	}
}

func TestJoinRefusesMisfitsAndNamesALostRank(t *testing.T) {
	job := rand.Text()
	lead := joining(t.Context(), Config{Job: job, Rank: 2, Size: 3})
	first := impersonate(t, Config{Job: job, Rank: 0, Size: 3})
	wantError(t, <-joining(t.Context(), Config{Job: job, Rank: 0, Size: 3}), "rank 0 is taken")
	wantError(t, <-joining(t.Context(), Config{Job: job, Rank: 1, Size: 4}), "has 3 ranks, not 4")
	wantError(t, <-joining(t.Context(), Config{Job: job, Rank: 2, Size: 3}), "another process is leading")
	if err := first.Close(); err != nil {
		t.Fatal(err)
	}
	wantError(t, <-lead, "rank 0: its process is gone")
}

func TestJoinPassesOverASilentCaller(t *testing.T) {
	job := rand.Text()
	lead := joining(t.Context(), Config{Job: job, Rank: 1, Size: 2})
	for {
		if conn, err := net.DialUnix(network, nil, address(job)); err == nil {
			t.Cleanup(func() { _ = conn.Close() })
			break
		}
		time.Sleep(time.Millisecond)
	}
	if err := errors.Join(<-joining(t.Context(), Config{Job: job, Size: 2}), <-lead); err != nil {
		t.Fatal(err)
	}
}

func TestWaiterCountsTheCoresOfAllRanks(t *testing.T) {
	for _, c := range []struct {
		name  string
		cores []int // the one that each rank is bound to
		limit int
		spins bool
	}{
		{"a core each", []int{0, 70}, 0, true},
		{"one core", []int{3, 3}, 0, false},
		{"a quota of one", []int{0, 1}, 1, false},
	} {
		statuses := make([]rankStatus, len(c.cores))
		for r, core := range c.cores {
			statuses[r].cores.Set(core)
		}
		if w := newWaiter(statuses, c.limit); (w.pause > 0) != c.spins {
			t.Errorf("%s: pauses for %v", c.name, w.pause)
		}
	}
}

func TestStatusesStartOnTheirOwnLines(t *testing.T) {
	if h, s := unsafe.Sizeof(header{}), unsafe.Sizeof(rankStatus{}); h%line != 0 || s%line != 0 {
		t.Errorf("the header has %d bytes and a status %d, want multiples of %d", h, s, line)
	}
}
