package collective

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

const (
	// unreachableAfter is how long a host's kernel may leave a link's packets
	// unanswered. It answers for a frozen process too, which tells the two apart.
	unreachableAfter = 6 * time.Second
	// proveWithin is how long a caller may take to prove the key.
	proveWithin = 20 * time.Second
)

// A purpose is one of the connections that a gateway expects.
type purpose struct {
	Rank int32 // at the other end
	Data bool  // a wire rather than a link
}

// greeting is the first that a caller says once both ends have proved the key.
// It gets one byte back. On a wire in the clear it then sends one byte outside
// TLS, to say that TLS will read no more.
type greeting struct {
	Nonce [16]byte
	purpose
}

// connection has passed the greeting.
type connection struct {
	purpose
	tcp    *net.TCPConn
	secure *tls.Conn
	socket *socket // between those two
}

// newConnection takes tls.Client or tls.Server.
func newConnection(conn net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) connection {
	config = config.Clone()
	config.DynamicRecordSizingDisabled = true // small records only help a reader that can use part of a message
	s := &socket{Conn: conn}
	return connection{tcp: conn.(*net.TCPConn), secure: side(s, config), socket: s}
}

// purposes lists the connections between rank and those above it, which it dials.
// Every rank has a link to the lead, and any two gateways a link and a wire.
func (l layout) purposes(rank int) []purpose {
	home := l.islandOf[rank]
	if rank != l.islands[home].gateway() {
		return []purpose{{Rank: int32(len(l.hosts) - 1)}}
	}
	var all []purpose
	for _, i := range l.islands[home+1:] {
		all = append(all, purpose{int32(i.gateway()), false}, purpose{int32(i.gateway()), true})
	}
	return all
}

// callers lists the connections that others dial to rank.
func (l layout) callers(rank int) []purpose {
	var all []purpose
	for r := range rank {
		for _, p := range l.purposes(r) {
			if int(p.Rank) == rank {
				all = append(all, purpose{int32(r), p.Data})
			}
		}
	}
	return all
}

// connect makes all of this rank's connections. With an error it returns those that it has.
func (j joiner) connect(ctx context.Context, l layout) ([]connection, error) {
	var mu sync.Mutex
	var made []connection
	keep := func(c connection) {
		mu.Lock()
		defer mu.Unlock()
		made = append(made, c)
	}
	tasks, running := errgroup.WithContext(ctx)
	callers := l.callers(j.Rank)
	if len(callers) > 0 {
		tasks.Go(func() error { return j.answer(running, l.nonce, slices.Clone(callers), keep) })
	}
	for _, p := range l.purposes(j.Rank) {
		tasks.Go(func() error {
			c, err := j.dial(running, l.nonce, p)
			if err == nil {
				keep(c)
			}
			return err
		})
	}
	err := tasks.Wait()
	if err == nil {
		return made, nil
	}
	var absent []int
	for _, p := range slices.Concat(callers, l.purposes(j.Rank)) {
		if !slices.ContainsFunc(made, func(c connection) bool { return c.purpose == p }) {
			absent = append(absent, int(p.Rank))
		}
	}
	return made, j.explain(ctx, err, slices.Compact(absent))
}

func (j joiner) dial(ctx context.Context, nonce [16]byte, p purpose) (connection, error) {
	address, err := j.Store.Get(ctx, j.key("address", int(p.Rank)))
	if err != nil {
		return connection{}, err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", string(address))
	if err != nil {
		return connection{}, &Error{Rank: int(p.Rank), Cause: fmt.Errorf(
			"rank %d cannot reach it: %w; the hosts must reach each other on any TCP port", j.Rank, err)}
	}
	c := newConnection(conn, tls.Client, j.ClientTLS)
	c.purpose = p
	err = c.within(ctx, func() error {
		if err := binary.Write(c.secure, binary.LittleEndian, greeting{nonce, purpose{int32(j.Rank), p.Data}}); err != nil {
			return err
		}
		one := make([]byte, 1)
		if _, err := io.ReadFull(c.secure, one); err != nil || !p.Data || !j.Plaintext {
			return err
		}
		_, err := c.tcp.Write(one)
		return err
	})
	if err != nil {
		return connection{}, &Error{Rank: int(p.Rank), Cause: fmt.Errorf(
			"rank %d could not greet it at %s: %w; check that it runs, and that all hosts have the same token", j.Rank, address, err)}
	}
	return c, nil
}

// within runs a greeting. It closes the connection if that fails, or ctx ends first.
func (c connection) within(ctx context.Context, greet func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = c.tcp.Close() })
	err := greet()
	if !stop() {
		return ctx.Err()
	}
	if err != nil {
		_ = c.tcp.Close()
	}
	return err
}

// answer listens until each of the expected has called. Anybody else is hung up on, and holds nobody up.
func (j joiner) answer(ctx context.Context, nonce [16]byte, expected []purpose, keep func(connection)) error {
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(j.Host, "0"))
	if err != nil {
		return fmt.Errorf("listen for the other hosts: %w", err)
	}
	ctx, cancel := context.WithCancel(ctx)
	var greeters sync.WaitGroup
	defer func() {
		cancel()
		_ = l.Close()
		greeters.Wait()
	}()
	arrivals := make(chan connection)
	greeters.Go(func() {
		for ctx.Err() == nil {
			conn, err := l.Accept()
			if err != nil { // strangers may have taken all descriptors, for a while
				time.Sleep(time.Millisecond)
				continue
			}
			greeters.Go(func() {
				if c, err := j.hear(ctx, conn, nonce); err == nil {
					select {
					case arrivals <- c:
					case <-ctx.Done():
						_ = conn.Close()
					}
				}
			})
		}
	})
	if err := j.Store.Put(ctx, j.key("address", j.Rank), []byte(l.Addr().String())); err != nil {
		return err
	}
	for len(expected) > 0 {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case c := <-arrivals:
			if i := slices.Index(expected, c.purpose); i >= 0 {
				expected = slices.Delete(expected, i, i+1)
				keep(c)
			} else {
				_ = c.tcp.Close()
			}
		}
	}
	return nil
}

func (j joiner) hear(ctx context.Context, conn net.Conn, nonce [16]byte) (connection, error) {
	ctx, cancel := context.WithTimeout(ctx, proveWithin)
	defer cancel()
	c := newConnection(conn, tls.Server, j.ServerTLS)
	var said greeting
	err := c.within(ctx, func() error {
		if err := binary.Read(c.secure, binary.LittleEndian, &said); err != nil {
			return err
		}
		if said.Nonce != nonce {
			return errors.New("it belongs to another group")
		}
		one := make([]byte, 1)
		if _, err := c.secure.Write(one); err != nil || !said.Data || !j.Plaintext {
			return err
		}
		_, err := io.ReadFull(c.tcp, one)
		return err
	})
	c.purpose = said.purpose
	return c, err
}

// control runs f on the connection's descriptor.
func (c connection) control(f func(fd int) error) error {
	raw, err := c.tcp.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	err = raw.Control(func(fd uintptr) { inner = f(int(fd)) })
	return errors.Join(err, inner)
}

// probe makes reads fail once the other host is unreachable. That would not suit
// a wire, where it also strikes when the receiver is merely slow to read.
func (c connection) probe() error {
	return errors.Join(
		c.tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second}),
		c.control(func(fd int) error {
			return unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(unreachableAfter.Milliseconds()))
		}))
}

// detach takes the socket away from Go's poller, which would wake a thread for every packet.
func (c connection) detach(plaintext bool) (fd int, ch channel, err error) {
	fd = -1
	err = c.control(func(old int) (err error) {
		fd, err = unix.FcntlInt(uintptr(old), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	c.socket.detached = &plain{fd: fd}
	ch = &sealed{tls: c.secure, socket: c.socket}
	if plaintext {
		ch = c.socket.detached
	}
	return fd, ch, errors.Join(err, c.tcp.Close())
}
