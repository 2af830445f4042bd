package collective_test

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/collective/collectivetest"
	"lockstep/device"
	"lockstep/internal/auth"
)

// The suite forms groups of every size, so each layout also stands for its prefixes.
func TestConformanceAcrossHosts(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	for _, layout := range []string{"abc", "aabb", "abbca"} {
		t.Run(layout, func(t *testing.T) {
			hosts := collectivetest.NewHosts(t, layout)
			hosts.Plaintext = layout == "aabb"
			b := hosts.Backend()
			b.MaxRanks = len(layout)
			collectivetest.Run(t, b)
		})
	}
}

// These sizes take several pieces, by one hop in the first layout and by the chain in the others.
func TestLargeViewsAcrossHosts(t *testing.T) {
	const rows, cols = 3, 70001
	value := func(rank, row, col int) float32 { return float32(rank+1) / float32(1+row+col%1000) }
	for _, layout := range []string{"aab", "abb", "abbc"} {
		collectivetest.NewHosts(t, layout).Backend().Ranks(t, len(layout), func(g collective.Group) error {
			for _, stride := range []int{cols, cols + 7} {
				shape := device.Shape{Type: device.F32, Rows: rows, Cols: cols, Stride: stride}
				private, err1 := g.Alloc(shape, collective.Private)
				gathered, err2 := g.Alloc(shape, collective.Gathered)
				if err := errors.Join(err1, err2); err != nil {
					return err
				}
				counts := slices.Repeat([]int{5}, g.Size())
				counts[0] = cols - 5*(g.Size()-1)
				owner := func(col int) int { return max(col-counts[0]+5, 0) / 5 }
				for row := range rows {
					mine, ours := device.View[float32](private.Row(row)), device.View[float32](gathered.Row(row))
					for col := range cols {
						if mine[col] = value(g.Rank(), row, col); owner(col) == g.Rank() {
							ours[col] = mine[col]
						}
					}
				}
				g.AllReduce(private)
				g.AllGather(gathered, counts)
				for row := range rows {
					sums, ours := device.View[float32](private.Row(row)), device.View[float32](gathered.Row(row))
					for col := range cols {
						var want float32
						for r := range g.Size() {
							want += value(r, row, col)
						}
						if sums[col] != want || ours[col] != value(owner(col), row, col) {
							return errors.Join(fmt.Errorf("%s, stride %d: row %d, column %d is wrong", layout, stride, row, col), g.Err())
						}
					}
				}
			}
			return nil
		})
	}
}

func TestHostsAreNumberedInOrder(t *testing.T) {
	collectivetest.NewHosts(t, "bbab").Backend().Ranks(t, 4, func(g collective.Group) error {
		if !slices.Equal(g.Hosts(), []int{0, 0, 1, 0}) {
			return fmt.Errorf("got the hosts %v", g.Hosts())
		}
		return nil
	})
}

func TestDifferentCallsFailTheGroup(t *testing.T) {
	collectivetest.NewHosts(t, "ab").Backend().Ranks(t, 2, func(g collective.Group) error {
		if g.Rank() == 0 {
			g.Barrier()
		} else {
			_ = g.Exchange(0, make([]uint64, 2))
		}
		if !strings.Contains(fmt.Sprint(g.Err()), "it made a different call") {
			return errors.Join(errors.New("the calls were taken to match"), g.Err())
		}
		return nil
	})
}

// join starts a rank that exchanges a word and closes, and returns the way to wait for its outcome.
func join(ctx context.Context, cfg collective.Config) <-chan error {
	outcome := make(chan error, 1)
	go func() {
		g, err := collective.Join(ctx, cfg)
		if err == nil {
			err = errors.Join(g.Exchange(0, make([]uint64, cfg.Size)), g.Close())
		}
		outcome <- err
	}()
	return outcome
}

func wantText(t *testing.T, err error, text string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v, want %q", err, text)
	}
}

// gated runs a function on an address, before the rank that asked gets it.
type gated struct {
	collective.Store
	before func(address string)
}

func (g gated) Get(ctx context.Context, key string) ([]byte, error) {
	value, err := g.Store.Get(ctx, key)
	if err == nil && strings.Contains(key, "/address/") {
		g.before(string(value))
	}
	return value, err
}

func TestStrangersDisturbNothing(t *testing.T) {
	hosts := collectivetest.NewHosts(t, "ab")
	cfg := hosts.Config("job", 0, 2)
	var once sync.Once
	var listened string
	cfg.Store = gated{hosts.Store, func(address string) {
		once.Do(func() {
			listened = address
			for _, stranger := range []struct {
				key  *tls.Config
				says string
			}{
				{nil, ""},
				{nil, "GET / HTTP/1.1\r\n\r\n"},
				{auth.NewKey([]byte("another token"), "job").ClientTLS(), strings.Repeat("\x00", 21)},
				{cfg.ClientTLS, strings.Repeat("\x00", 21)}, // rank 0 of another group of the job
			} {
				conn, err := net.Dial("tcp", address)
				if err != nil {
					t.Error(err)
					return
				}
				t.Cleanup(func() { _ = conn.Close() })
				talk := conn
				if stranger.key != nil {
					talk = tls.Client(conn, stranger.key)
				}
				if stranger.says == "" {
					continue
				}
				_, _ = talk.Write([]byte(stranger.says))
				if n, err := talk.Read(make([]byte, 1)); stranger.key != nil && err == nil {
					t.Errorf("a stranger was answered with %d bytes", n)
				}
			}
		})
	}}
	lead := join(t.Context(), hosts.Config("job", 1, 2))
	if err := errors.Join(<-join(t.Context(), cfg), <-lead); err != nil || listened == "" {
		t.Fatalf("got %v, after strangers called at %q", err, listened)
	}
}

func TestJoinAcrossHostsRefuses(t *testing.T) {
	for want, spoil := range map[string]func(*collective.Config){
		"same token":             func(c *collective.Config) { c.ClientTLS = auth.NewKey([]byte("another token"), c.Job).ClientTLS() },
		"no key that each must":  func(c *collective.Config) { c.ServerTLS.ClientAuth = tls.NoClientCert },
		"whether to encrypt":     func(c *collective.Config) { c.Plaintext = true },
		"has no address":         func(c *collective.Config) { c.Host = "" },
		"group has 2 ranks, not": func(c *collective.Config) { c.Size = 3 },
	} {
		hosts := collectivetest.NewHosts(t, "ab")
		ctx, cancel := context.WithCancel(t.Context())
		lead, cfg := join(ctx, hosts.Config("job", 1, 2)), hosts.Config("job", 0, 2)
		spoil(&cfg)
		wantText(t, <-join(ctx, cfg), want)
		cancel()
		if <-lead == nil {
			t.Errorf("%s: the lead joined", want)
		}
	}
}

func TestJoinAcrossHostsListsTheMissing(t *testing.T) {
	cfg := collectivetest.NewHosts(t, "aabb").Config("job", 1, 4)
	cfg.Timeout = 500 * time.Millisecond
	wantText(t, <-join(t.Context(), cfg), "missing ranks: 0, 2, 3)")
}

func TestOneHostNeedsNoAddressOrKey(t *testing.T) {
	store := collectivetest.NewHosts(t, "a").Store
	lead := join(t.Context(), collective.Config{Job: "job", Rank: 1, Size: 2, Store: store})
	if err := errors.Join(<-join(t.Context(), collective.Config{Job: "job", Size: 2, Store: store}), <-lead); err != nil {
		t.Fatal(err)
	}
}
