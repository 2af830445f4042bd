package keeper

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// switchboard serves relays one read at a time, in the order in which they got
// something to say. Ranks that take turns to print therefore appear in turn,
// unless one has its next turn before its last has been read.
type switchboard struct {
	console *console
	hidden  bool // what comes is dropped

	mu      sync.Mutex // held from a read until its bytes are written
	epoll   int
	relays  sync.Map // by descriptor; adding one must not wait for the console
	buf     [chunk]byte
	midLine bool
}

// relay passes a rank's stderr to the console byte for byte, and keeps its tail.
// A slow console slows the rank, just as if the rank wrote to it.
type relay struct {
	board *switchboard
	tail  *tail
	from  *os.File // nil once the stream has ended
	fd    int      // from's
}

func newSwitchboard(c *console, hidden bool) (*switchboard, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	b := &switchboard{console: c, hidden: hidden, epoll: epoll}
	queue, err := pollable(epoll, "relays").SyscallConn()
	if err != nil {
		return nil, err
	}
	go func() { // for the keeper's life
		_ = queue.Read(func(uintptr) (done bool) {
			for served := true; served; {
				b.mu.Lock()
				served = b.serveNext()
				b.mu.Unlock()
			}
			return false
		})
	}()
	return b, nil
}

func readable(fd int) bool {
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// connect starts a relay, and returns the end that the rank writes to.
func (b *switchboard) connect(t *tail) (*relay, *os.File, error) {
	from, to, err := b.console.openChannel()
	if err != nil {
		return nil, nil, err
	}
	r := &relay{board: b, tail: t, from: from, fd: int(from.Fd())}
	b.console.copySize(r.fd)
	b.relays.Store(r.fd, r)
	if err := errors.Join(unix.SetNonblock(r.fd, true), r.enqueue(unix.EPOLL_CTL_ADD)); err != nil {
		return nil, nil, errors.Join(err, from.Close(), to.Close())
	}
	return r, to, nil
}

// enqueue gives the relay a place at the back of the kernel's queue, now or when it next has something to read.
func (r *relay) enqueue(op int) error {
	return unix.EpollCtl(r.board.epoll, op, r.fd, &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(r.fd)})
}

// serveNext reports whether the queue held anything. It does not wait, and so is never interrupted.
func (b *switchboard) serveNext() bool {
	var ready [1]unix.EpollEvent
	if n, _ := unix.EpollWait(b.epoll, ready[:], 0); n <= 0 {
		return false
	}
	if r, ok := b.relays.Load(int(ready[0].Fd)); ok {
		r.(*relay).pass()
	}
	return true
}

func (r *relay) pass() {
	b := r.board
	n, err := unix.Read(r.fd, b.buf[:])
	_ = r.enqueue(unix.EPOLL_CTL_MOD) // cannot fail for a member
	switch {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR):
	case n <= 0: // a terminal ends with EIO
		r.end()
	default:
		r.tail.add(b.buf[:n])
		b.midLine = b.buf[n-1] != '\n'
		b.console.copySize(r.fd)
		if !b.hidden && errors.Is(b.console.outlets[1].write(b.buf[:n]), unix.EPIPE) {
			r.end() // so that the rank gets the SIGPIPE that it would have
		}
	}
}

// endLine takes a terminal's cursor past a progress line, which a rank that dies leaves it on.
func (c *console) endLine() {
	b := c.boards[false]
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.terminal && b.midLine {
		b.midLine = false
		_ = c.outlets[1].write([]byte{'\n'})
	}
}

func (r *relay) end() {
	r.board.relays.Delete(r.fd)
	_ = unix.EpollCtl(r.board.epoll, unix.EPOLL_CTL_DEL, r.fd, nil) // a child between fork and exec may hold it open
	_ = r.from.Close()
	r.from = nil
}

func (r *relay) catchUp() {
	for b, behind := r.board, true; behind; {
		b.mu.Lock()
		behind = r.from != nil && readable(r.fd)
		if behind {
			b.serveNext()
		}
		b.mu.Unlock()
	}
}

// retire leaves the relay open for as long as anything can write to it.
func (r *relay) retire() { r.board.console.streams.Go(r.catchUp) }
