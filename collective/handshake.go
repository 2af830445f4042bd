package collective

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"lockstep/internal/peercred"
)

// The handshake is two packets on a socket that the lead hosts. A rank sends a
// hello, and gets back either the memfd or, as text, the reason why not.
type hello struct {
	Version, Rank, Size int32
}

const network = "unixpacket"

// address is in the abstract namespace, where a name vanishes with its process.
// Anyone may bind or dial such a name, so both ends check the other's user.
func address(job string) *net.UnixAddr {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d/%s", os.Geteuid(), job))
	return &net.UnixAddr{Net: network, Name: fmt.Sprintf("@lockstep-%x", sum[:16])}
}

func listen(job string) (*net.UnixListener, error) {
	l, err := net.ListenUnix(network, address(job))
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, errors.New("another process is leading a job of this name; give each job its own")
	}
	return l, err
}

// caller is a connection that has said hello.
type caller struct {
	conn *net.UnixConn
	hello
}

// admit hands the memfd to each of the other ranks, until all have it or the
// group fails. It closes l, which frees the job's name.
func (g *shm) admit(l *net.UnixListener) {
	ctx, cancel := context.WithCancel(context.Background())
	var greeters sync.WaitGroup
	defer func() {
		cancel()
		_ = l.Close()
		greeters.Wait()
	}()
	callers := make(chan caller)
	greeters.Go(func() {
		for {
			conn, err := l.AcceptUnix()
			if err != nil {
				if ctx.Err() == nil {
					g.Abort(fmt.Errorf("accept a rank: %w", err))
				}
				return
			}
			greeters.Go(func() { greet(ctx, conn, callers) })
		}
	})

	for admitted := map[int32]bool{}; len(admitted) < g.size-1; {
		select {
		case <-g.Done():
			return
		case c := <-callers:
			if reason := g.refusal(c.hello, admitted); reason != "" {
				_, _ = c.conn.Write([]byte(reason))
				_ = c.conn.Close()
				continue
			}
			admitted[c.Rank] = true
			if _, _, err := c.conn.WriteMsgUnix([]byte{0}, unix.UnixRights(g.fd), nil); err != nil {
				g.fail(int(c.Rank), fmt.Errorf("%w: %w", ErrLost, err))
			}
			g.keep(c.conn, int(c.Rank))
		}
	}
}

// greet passes conn on once it has said hello, so that a silent one holds nobody up.
func greet(ctx context.Context, conn *net.UnixConn, callers chan<- caller) {
	c := caller{conn: conn}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if peercred.Check(conn) == nil && binary.Read(conn, binary.LittleEndian, &c.hello) == nil && stop() {
		select {
		case callers <- c:
			return
		case <-ctx.Done():
		}
	}
	_ = conn.Close()
}

func (g *shm) refusal(h hello, admitted map[int32]bool) string {
	switch {
	case h.Version != layoutVersion:
		return errVersion.Error()
	case int(h.Size) != g.size:
		return fmt.Sprintf("its group has %d ranks, not %d", g.size, h.Size)
	case h.Rank < 0 || int(h.Rank) >= g.lead() || admitted[h.Rank]:
		return fmt.Sprintf("rank %d is taken; give each job its own name", h.Rank)
	}
	return ""
}

// knock waits for the lead to listen, and gets the memfd from it. Errors count ranks from first.
func knock(ctx context.Context, cfg Config, first int) (*net.UnixConn, int, error) {
	for delay := 100 * time.Microsecond; ; delay = min(delay*5/4, 50*time.Millisecond) {
		conn, err := net.DialUnix(network, nil, address(cfg.Job))
		if err == nil {
			fd, err := sayHello(ctx, conn, cfg, first)
			if err != nil {
				_ = conn.Close()
				return nil, -1, err
			}
			return conn, fd, nil
		}
		if !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.EAGAIN) {
			return nil, -1, err
		}
		// A Go timer would round the first delays up to a millisecond.
		pause := unix.NsecToTimespec(int64(delay))
		_ = unix.Nanosleep(&pause, nil)
		if ctx.Err() != nil {
			return nil, -1, ctx.Err()
		}
	}
}

func sayHello(ctx context.Context, conn *net.UnixConn, cfg Config, first int) (fd int, err error) {
	if err := peercred.Check(conn); err != nil {
		return -1, err
	}
	lead := first + cfg.Size - 1
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()
	if binary.Write(conn, binary.LittleEndian, hello{layoutVersion, int32(cfg.Rank), int32(cfg.Size)}) != nil {
		return -1, &Error{Rank: lead, Cause: ErrLost}
	}
	text, oob := make([]byte, 256), make([]byte, unix.CmsgSpace(4))
	n, oobn, flags, _, err := conn.ReadMsgUnix(text, oob)
	switch {
	case err != nil || n == 0:
		return -1, &Error{Rank: lead, Cause: ErrLost}
	case flags&unix.MSG_CTRUNC != 0:
		return -1, errors.New("receive the shared memory: no file descriptor is free; check ulimit -n")
	case oobn == 0:
		return -1, fmt.Errorf("the lead refused: %s", text[:n])
	}
	msgs, err := unix.ParseSocketControlMessage(oob[:oobn])
	if err != nil {
		return -1, fmt.Errorf("receive the shared memory: %w", err)
	}
	fds, err := unix.ParseUnixRights(&msgs[0])
	if err != nil {
		return -1, fmt.Errorf("receive the shared memory: %w", err)
	}
	if !stop() { // conn is being closed, which must not pass for the lead's death
		return -1, errors.Join(ctx.Err(), unix.Close(fds[0]))
	}
	return fds[0], nil
}
