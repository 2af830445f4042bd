package lease

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
)

// ErrNotLease means that something else is stored where the lease belongs.
var ErrNotLease = errors.New("is not a lease; move it away")

// awaitVacancy returns nil once the lease was free at some moment, having evicted
// a holder that is gone or stale.
func (l *Lease) awaitVacancy(ctx context.Context, log hclog.Logger) error {
	entries, err := os.ReadDir(l.path)
	switch {
	case vanished(err):
		if info, err := os.Lstat(l.path); err == nil && !info.IsDir() {
			return fmt.Errorf("%s %w", l.path, ErrNotLease)
		}
		return nil
	case errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("%s %w", l.path, ErrNotLease)
	case err != nil:
		return fmt.Errorf("read the lease: %w", err)
	}
	for _, e := range entries {
		if !e.IsDir() || !isToken(e.Name()) {
			return fmt.Errorf("%s holds %q and %w", l.path, e.Name(), ErrNotLease)
		}
	}
	for _, e := range entries {
		folder := filepath.Join(l.path, e.Name())
		if err := l.outlast(ctx, filepath.Join(folder, holderName), log); err != nil {
			return err
		}
		// If the holder wakes and refills its folder, the claim fails and we come back.
		if err := os.RemoveAll(folder); err != nil && !errors.Is(err, fs.ErrExist) && !vanished(err) {
			return fmt.Errorf("take over the lease: %w", err)
		}
	}
	return nil
}

// outlast watches a holder file. It returns nil if the holder may be evicted, and
// a *HeldError if it shows a heartbeat and does not die.
func (l *Lease) outlast(ctx context.Context, path string, log hclog.Logger) error {
	var (
		first     []byte
		began     time.Time
		announced bool
	)
	for {
		looked := time.Now() // before the read, so that a stall of ours is not held against the holder
		data, err := os.ReadFile(path)
		if vanished(err) {
			return nil // a release or an eviction has begun
		}
		if err != nil {
			return fmt.Errorf("read the lease: %w", err)
		}
		if began.IsZero() {
			first, began = data, time.Now()
		}
		h := decodeHolder(data)
		watched := looked.Sub(began)
		switch {
		case l.self.knowsGone(h.process):
			log.Debug("taking over the lease of a process that is gone", "lease", l.path, "pid", h.PID)
			return nil
		case watched < l.timing.grace:
		case !bytes.Equal(data, first):
			return &HeldError{Host: h.Host, PID: h.PID}
		case watched >= l.timing.stale:
			log.Warn("taking over a stale lease", "lease", l.path, "host", h.Host, "pid", h.PID)
			return nil
		case !announced:
			announced = true
			log.Info("waiting to see whether the run that holds the lease is alive",
				"lease", l.path, "host", h.Host, "pid", h.PID, "at_most", l.timing.stale)
		}
		if err := sleep(ctx, l.timing.poll); err != nil {
			return err
		}
	}
}
