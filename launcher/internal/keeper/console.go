package keeper

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// console is the keeper's stdout and stderr, which are the launcher's.
type console struct {
	outlets  [2]*outlet // stdout and stderr; the same if both go to one place
	terminal bool       // stderr is one
	// By whether they hide what comes. A stalled console must not hold up a rank that it does not show.
	boards  map[bool]*switchboard
	streams sync.WaitGroup // that have output left to pass on
}

func newConsole() (*console, error) {
	stderr := &outlet{fd: unix.Stderr}
	c := &console{outlets: [2]*outlet{{fd: unix.Stdout}, stderr}, terminal: term.IsTerminal(unix.Stderr)}
	a, errA := os.Stdout.Stat()
	b, errB := os.Stderr.Stat()
	if errA == nil && errB == nil && os.SameFile(a, b) {
		c.outlets[0] = stderr
	}
	shown, errShown := newSwitchboard(c, false)
	hidden, errHidden := newSwitchboard(c, true)
	c.boards = map[bool]*switchboard{false: shown, true: hidden}
	return c, cmp.Or(errShown, errHidden)
}

// outlet is a descriptor on which concurrent writes do not mix.
type outlet struct {
	mu sync.Mutex
	fd int
}

func (o *outlet) write(p []byte) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(p) > 0 {
		switch n, err := unix.Write(o.fd, p); {
		case err == nil:
			p = p[n:]
		case errors.Is(err, unix.EAGAIN): // whoever shares the descriptor can make it non-blocking
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(o.fd), Events: unix.POLLOUT}}, -1)
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
	return nil
}

// openChannel returns the ends of a stand-in for stderr: a terminal if that is
// one and another can be had, and otherwise a pipe.
func (c *console) openChannel() (r, w *os.File, err error) {
	if c.terminal {
		if r, w, err = openPTY(); err == nil {
			return r, w, nil
		}
	}
	return os.Pipe()
}

// copySize gives a stand-in terminal the size of the real one.
func (c *console) copySize(pty int) {
	if !c.terminal {
		return
	}
	if size, err := unix.IoctlGetWinsize(unix.Stderr, unix.TIOCGWINSZ); err == nil {
		_ = unix.IoctlSetWinsize(pty, unix.TIOCSWINSZ, size)
	}
}

// openPTY opens a pseudo-terminal that passes output on unchanged.
func openPTY() (master, slave *os.File, err error) {
	if master, err = os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0); err != nil {
		return nil, nil, err
	}
	fd := int(master.Fd())
	n, errN := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	mode, errMode := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err = cmp.Or(errN, errMode); err == nil {
		mode.Oflag &^= unix.OPOST
		err = cmp.Or(unix.IoctlSetTermios(fd, unix.TCSETS, mode), unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	}
	if err == nil {
		slave, err = os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|unix.O_NOCTTY, 0)
	}
	if err != nil {
		return nil, nil, errors.Join(err, master.Close())
	}
	return master, slave, nil
}
