package collectivetest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"testing"
	"time"

	"lockstep/collective"
	"lockstep/internal/auth"
)

// Hosts makes ranks of this machine count as on several hosts, joined by loopback TCP.
type Hosts struct {
	// Layout has a letter for the host of each rank, as in "aab". It repeats as far as needed.
	Layout       string
	StallTimeout time.Duration
	Store        collective.Store
	Plaintext    bool
}

// NewHosts suits the ranks of one test, be they goroutines or the processes of Start.
func NewHosts(t testing.TB, layout string) Hosts {
	if child, ok := AsChild(); ok {
		return Hosts{Layout: layout, Store: folder(child.dir)}
	}
	return Hosts{Layout: layout, Store: folder(t.TempDir())}
}

// Config is that of one rank.
func (h Hosts) Config(job string, rank, size int) collective.Config {
	key := auth.NewKey([]byte("the token of a test"), job)
	return collective.Config{
		Job: job, Rank: rank, Size: size, StallTimeout: h.StallTimeout, Machine: string(h.Layout[rank%len(h.Layout)]),
		Store: h.Store, Host: "127.0.0.1", ServerTLS: key.ServerTLS(), ClientTLS: key.ClientTLS(), Plaintext: h.Plaintext,
	}
}

// Backend is SharedMemory, spread over the hosts.
func (h Hosts) Backend() Backend {
	b := SharedMemory()
	b.Join = func(ctx context.Context, job string, rank, size int) (collective.Group, error) {
		return collective.Join(ctx, h.Config(job, rank, size))
	}
	return b
}

// folder is a Store with a file for each key.
type folder string

func (f folder) path(key string) string { return filepath.Join(string(f), "key-"+url.PathEscape(key)) }

func (f folder) Put(_ context.Context, key string, value []byte) error {
	draft := f.path(rand.Text())
	if err := os.WriteFile(draft, value, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, f.path(key))
}

func (f folder) Get(ctx context.Context, key string) ([]byte, error) {
	for delay := 200 * time.Microsecond; ; delay = min(2*delay, 10*time.Millisecond) {
		if value, err := os.ReadFile(f.path(key)); !errors.Is(err, fs.ErrNotExist) {
			return value, err
		}
		select {
		case <-ctx.Done():
			return nil, fmt.Errorf("get %s: %w", key, ctx.Err())
		case <-time.After(delay):
		}
	}
}
