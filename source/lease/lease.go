// Package lease gives one process at a time the right to change some files in a
// folder, on any file system with an atomic rename, NFS and Lustre included.
//
// A lease is a folder that holds one subfolder, named by its holder's random token:
//
//	PATH/TOKEN/holder    who holds it, and a heartbeat counter
//
// It is taken by renaming a prepared folder onto PATH, which fails unless PATH is
// absent or empty, so of several takers exactly one wins. A dead holder is evicted
// by removing PATH/TOKEN, which cannot touch a newer holder. No clock is compared
// with another host's: a holder is stale when the taker has itself watched the
// counter stand still.
//
// Acquire fails with a *HeldError while the holder lives. A holder that was
// evicted gets ErrLost from Check, and its Fence paths stop resolving.
package lease

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/permanent"
)

// ErrLost means that another process has taken the lease over, or someone removed it.
var ErrLost = permanent.Mark(errors.New("the lease was lost"))

// HeldError names the live process that holds a lease.
type HeldError struct {
	Host string
	PID  int
}

func (e *HeldError) Error() string {
	return fmt.Sprintf("held by pid %d on host %q", e.PID, e.Host)
}

// timing is the pace of a lease.
type timing struct {
	beat  time.Duration // between heartbeats
	poll  time.Duration // between a taker's looks at the holder
	grace time.Duration // a holder that is being killed gets this long to die
	stale time.Duration // a holder that is silent this long is evicted
}

var standard = timing{
	beat:  500 * time.Millisecond,
	poll:  50 * time.Millisecond,
	grace: time.Second,
	stale: 15 * time.Second,
}

const (
	tokenPrefix = "held-"
	holderName  = "holder"
)

// isToken tells a holder's folder from one of a user's that starts alike, such as "held-out".
var isToken = regexp.MustCompile(`^` + tokenPrefix + `[A-Z2-7]{26,}$`).MatchString

// Lease is a held lease. Its methods are safe for concurrent use.
type Lease struct {
	path   string
	token  string
	self   process
	timing timing

	stop    context.CancelFunc
	stopped chan struct{}

	mu        sync.Mutex
	confirmed time.Time // when the last successful heartbeat began
	lost      bool
}

// Acquire takes the lease at path, whose parent folder must exist. It returns at
// once if the lease is free or its holder is known to be gone, fails within about
// a second if the holder lives, and otherwise waits 15 s for it to go stale.
func Acquire(ctx context.Context, path string, log hclog.Logger) (*Lease, error) {
	return acquire(ctx, path, log, identify(), standard)
}

func acquire(ctx context.Context, path string, log hclog.Logger, self process, t timing) (*Lease, error) {
	l := &Lease{path: path, token: tokenPrefix + rand.Text(), self: self, timing: t}
	for {
		if err := l.awaitVacancy(ctx, log); err != nil {
			return nil, err
		}
		l.confirmed = time.Now()
		won, err := l.claim()
		if err != nil {
			return nil, fmt.Errorf("take the lease %s: %w", path, err)
		}
		if won {
			break
		}
		if err := sleep(ctx, t.poll); err != nil {
			return nil, err
		}
	}
	l.sweepClaims()

	var beating context.Context
	beating, l.stop = context.WithCancel(context.WithoutCancel(ctx))
	l.stopped = make(chan struct{})
	go l.heartbeat(beating)
	return l, nil
}

// claim tries once to move a prepared folder into place.
func (l *Lease) claim() (won bool, err error) {
	prepared := l.path + "." + l.token
	if err := os.Mkdir(prepared, 0o777); err != nil {
		return false, err
	}
	defer func() { _ = os.RemoveAll(prepared) }()

	err = os.Mkdir(filepath.Join(prepared, l.token), 0o777)
	if err == nil {
		err = os.WriteFile(filepath.Join(prepared, l.token, holderName), holder{l.self, 0}.encode(), 0o666)
	}
	if err == nil {
		err = syscall.Rename(prepared, l.path) // os.Rename will not replace an empty folder
	}
	// The outcome decides, not the reply: NFS can report a rename that it made as failed.
	if _, statErr := os.Stat(l.holderPath()); statErr == nil {
		return true, nil
	}
	if errors.Is(err, fs.ErrExist) || vanished(err) { // a rival won, and may have swept our folder
		return false, nil
	}
	return false, err
}

// sweepClaims removes the prepared folders of takers that were killed in claim.
func (l *Lease) sweepClaims() {
	folder, name := filepath.Dir(l.path), filepath.Base(l.path)
	entries, _ := os.ReadDir(folder)
	for _, e := range entries {
		if token, ok := strings.CutPrefix(e.Name(), name+"."); ok && isToken(token) {
			_ = os.RemoveAll(l.Fence(e.Name()))
		}
	}
}

func (l *Lease) heartbeat(ctx context.Context) {
	defer close(l.stopped)
	for beats := uint64(1); sleep(ctx, l.timing.beat) == nil; beats++ {
		began := time.Now()
		err := overwrite(l.holderPath(), holder{l.self, beats}.encode())
		// Other errors may pass, and if they last, a taker sees a stale lease.
		l.mu.Lock()
		if err == nil {
			l.confirmed = began
		}
		l.lost = l.lost || vanished(err)
		l.mu.Unlock()
	}
}

// overwrite never creates the file, so an evicted holder cannot come back. It needs
// no new block on a full disk, and closing makes the data visible over NFS.
func overwrite(path string, data []byte) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return errors.Join(err, f.Close())
}

// Check returns an error that wraps ErrLost if the lease is no longer held. It
// asks the file system only when heartbeats are overdue, as after a freeze.
func (l *Lease) Check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.lost && time.Since(l.confirmed) > 4*l.timing.beat {
		_, err := os.ReadFile(l.holderPath())
		l.lost = vanished(err)
	}
	if l.lost {
		return fmt.Errorf("%w: %s was removed, or another run took it over while this one was stalled", ErrLost, l.path)
	}
	return nil
}

// Fence returns a path to name, given relative to the lease's parent folder, that
// resolves only while the lease is held. A process can freeze between a Check and
// the step it guards; a rename or unlink through this path makes the two one system
// call. The path runs through the holder's own folder, so it must not be cleaned.
func (l *Lease) Fence(name string) string {
	return l.Private() + "/../../" + name
}

// Private returns a folder that is removed, with all it holds, when the lease is
// released or taken over.
func (l *Lease) Private() string { return filepath.Join(l.path, l.token) }

func (l *Lease) holderPath() string { return filepath.Join(l.Private(), holderName) }

// Release gives the lease up. It leaves a newer holder's lease alone.
func (l *Lease) Release() error {
	l.stop()
	<-l.stopped
	l.mu.Lock()
	l.lost = true
	l.mu.Unlock()
	if err := os.RemoveAll(l.Private()); err != nil {
		return fmt.Errorf("release the lease %s: %w", l.path, err)
	}
	_ = syscall.Rmdir(l.path) // fails, as it should, if the next holder has moved in
	return nil
}

func vanished(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESTALE)
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}
