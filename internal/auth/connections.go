package auth

import (
	"bufio"
	"container/list"
	"context"
	"crypto/tls"
	"math"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"
)

const (
	// mostUnproven bounds the memory that peers without a key can take, however many files the process may open.
	mostUnproven = 4096
	// evictionGrace is how long a connection is safe after it opens or falls idle, so that it can show its key.
	evictionGrace = 250 * time.Millisecond
	roomPoll      = 10 * time.Millisecond
	warnEvery     = 10 * time.Second
)

// connectionLimit is the process's limit on open files, less a share for the database and the data.
func connectionLimit() int {
	files := syscall.Rlimit{Cur: 1024}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files) // it fails only for an unknown resource
	n := int(min(files.Cur, math.MaxInt32))
	return max(n-max(n/8, 64), 8)
}

// connections counts a port's open connections. When they reach the limit it closes those that do no work,
// so that peers without a key cannot keep out those with one. A connection that is in use is never closed.
type connections struct {
	limit   int
	log     hclog.Logger
	warning rate.Sometimes

	mu       sync.Mutex
	open     int
	unproven list.List // of *conn that have shown no key, oldest first
	idle     list.List // of *conn that have, and are between requests
}

func newConnections(limit int, log hclog.Logger) *connections {
	return &connections{limit: limit, log: log, warning: rate.Sometimes{Interval: warnEvery}}
}

// conn is an accepted connection. Its first bytes can be looked at before they are read.
type conn struct {
	halfCloser
	reader *bufio.Reader
	all    *connections

	// These are guarded by all.mu.
	uses   int
	closed bool
	queue  *list.List // nil while it is in use
	place  *list.Element
	since  time.Time
}

// halfCloser lets net/http deliver a refusal to a client that is still sending.
type halfCloser interface {
	net.Conn
	CloseWrite() error
}

func (cs *connections) add(raw net.Conn) *conn {
	c := &conn{halfCloser: raw.(halfCloser), reader: bufio.NewReaderSize(raw, len(http2Preface)), all: cs}
	silent := silence(raw)
	cs.mu.Lock()
	defer cs.mu.Unlock()
	cs.open++
	c.moveTo(&cs.unproven)
	c.since = c.since.Add(-silent)
	return c
}

// silence is how long a connection has been open, if nothing has come over it. Its time in the kernel's queue
// counts as grace, or a client behind thousands of silent ones would wait while each had its grace in turn.
func silence(raw net.Conn) (silent time.Duration) {
	tcp, ok := raw.(*net.TCPConn)
	if !ok {
		return 0
	}
	if socket, err := tcp.SyscallConn(); err == nil {
		_ = socket.Control(func(fd uintptr) { // on any failure it has its whole grace
			if info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.Bytes_received == 0 {
				silent = time.Duration(info.Last_data_recv) * time.Millisecond
			}
		})
	}
	return silent
}

// makeRoom returns once the connections are within their limits, or ctx has ended.
func (cs *connections) makeRoom(ctx context.Context) {
	for ctx.Err() == nil {
		cs.mu.Lock()
		open, unproven := cs.open, cs.unproven.Len()
		cs.mu.Unlock()
		if open <= cs.limit && unproven <= mostUnproven {
			return
		}
		cs.warning.Do(func() {
			cs.log.Warn("too many connections; closing the oldest that have shown no key, then idle ones; `ulimit -n` sets the limit",
				"open", open, "without_key", unproven, "limit", cs.limit)
		})
		if !cs.evict(open > cs.limit) {
			time.Sleep(roomPoll)
		}
	}
}

// evict closes the oldest connection without a key or else, with orIdle, the one that has been idle longest.
func (cs *connections) evict(orIdle bool) (found bool) {
	cs.mu.Lock()
	victim := oldestPastGrace(&cs.unproven)
	if victim == nil && orIdle {
		victim = oldestPastGrace(&cs.idle)
	}
	cs.mu.Unlock()
	if victim != nil {
		victim.Close()
	}
	return victim != nil
}

func oldestPastGrace(queue *list.List) *conn {
	if first := queue.Front(); first != nil && time.Since(first.Value.(*conn).since) >= evictionGrace {
		return first.Value.(*conn)
	}
	return nil
}

// moveTo puts c at the end of a queue, or in none. The caller holds the lock.
func (c *conn) moveTo(queue *list.List) {
	if c.queue != nil {
		c.queue.Remove(c.place)
		c.queue = nil
	}
	if queue != nil && !c.closed {
		c.queue, c.place, c.since = queue, queue.PushBack(c), time.Now()
	}
}

// use keeps c from eviction until done is called.
func (c *conn) use() (done func()) {
	c.all.mu.Lock()
	defer c.all.mu.Unlock()
	c.uses++
	c.moveTo(nil)
	return func() {
		c.all.mu.Lock()
		defer c.all.mu.Unlock()
		if c.uses--; c.uses == 0 {
			c.moveTo(&c.all.idle)
		}
	}
}

func (c *conn) Read(p []byte) (int, error) { return c.reader.Read(p) }

func (c *conn) Close() error {
	c.all.mu.Lock()
	if !c.closed {
		c.closed = true
		c.all.open--
		c.moveTo(nil)
	}
	c.all.mu.Unlock()
	return c.halfCloser.Close()
}

type connKey struct{}

// ConnContext must be the field of that name in the http.Server that serves a Listener.
// Through it, Admit keeps the connection of a request that it lets in from being closed for room.
func ConnContext(ctx context.Context, c net.Conn) context.Context {
	if secure, ok := c.(*tls.Conn); ok {
		c = secure.NetConn()
	}
	return context.WithValue(ctx, connKey{}, c)
}
