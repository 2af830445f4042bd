package collective

import (
	"crypto/tls"
	"errors"
	"io"
	"net"
	"unsafe"

	"golang.org/x/sys/unix"
)

// channel moves a wire's bytes without blocking. Each call moves the start of head followed
// by body, and returns how much. Unless that is all, the caller must poll the socket
// before it calls again, with the rest.
type channel interface {
	send(head, body []byte) (int, error)
	receive(head, body []byte) (int, error)
}

// plain is a channel in the clear.
type plain struct {
	fd  int
	iov [2]unix.Iovec
	msg unix.Msghdr
}

func (p *plain) send(head, body []byte) (int, error) { return p.call(unix.SYS_SENDMSG, head, body) }

func (p *plain) receive(head, body []byte) (int, error) { return p.call(unix.SYS_RECVMSG, head, body) }

func (p *plain) call(trap uintptr, head, body []byte) (int, error) {
	for i, part := range [...][]byte{head, body} {
		p.iov[i].Base = unsafe.SliceData(part)
		p.iov[i].SetLen(len(part))
	}
	p.msg.Iov = &p.iov[0]
	p.msg.SetIovlen(len(p.iov))
	n, _, errno := unix.RawSyscall(trap, uintptr(p.fd), uintptr(unsafe.Pointer(&p.msg)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	switch {
	case errno == unix.EAGAIN || errno == unix.EINTR:
		return 0, nil
	case errno != 0:
		return 0, errno
	case n == 0:
		return 0, io.EOF
	}
	return int(n), nil
}

// socket is what TLS reads and writes. It is an ordinary connection until detached
// is set, and never blocks after that.
type socket struct {
	net.Conn
	detached *plain
	records  []byte // that TLS has written since
}

// Read fails as at a deadline if nothing has come, which TLS survives.
func (s *socket) Read(p []byte) (int, error) {
	if s.detached == nil {
		return s.Conn.Read(p)
	}
	n, err := s.detached.receive(nil, p)
	if n == 0 && err == nil {
		return 0, unix.EAGAIN
	}
	return n, err
}

// Write keeps what it is given, since TLS would not survive a write that was cut short.
func (s *socket) Write(p []byte) (int, error) {
	if s.detached == nil {
		return s.Conn.Write(p)
	}
	s.records = append(s.records, p...)
	return len(p), nil
}

// sealBytes is how much is encrypted at a time, so that the other end decrypts one part while this one encrypts the next.
const sealBytes = 64 << 10

// sealed is a channel inside TLS.
type sealed struct {
	tls    *tls.Conn
	socket *socket // detached

	unsent  []byte // the end of the socket's records
	pending int    // bytes of head and body in those records, which count as moved once all are sent
}

func (s *sealed) send(head, body []byte) (moved int, err error) {
	for moved < len(head)+len(body) {
		if len(s.unsent) == 0 {
			if err := s.seal(after(head, body, moved)); err != nil {
				return moved, err
			}
		}
		n, err := s.socket.detached.send(nil, s.unsent)
		s.unsent = s.unsent[n:]
		if len(s.unsent) > 0 {
			return moved, err
		}
		moved += s.pending
		s.socket.records = s.socket.records[:0]
	}
	return moved, nil
}

func (s *sealed) seal(head, body []byte) error {
	body = body[:min(len(body), sealBytes)]
	for _, part := range [...][]byte{head, body} {
		if _, err := s.tls.Write(part); err != nil {
			return err
		}
	}
	s.unsent, s.pending = s.socket.records, len(head)+len(body)
	return nil
}

// receive goes on until the socket is empty, since a poll knows nothing of what TLS has read ahead.
func (s *sealed) receive(head, body []byte) (moved int, err error) {
	for moved < len(head)+len(body) {
		into, rest := after(head, body, moved)
		if len(into) == 0 {
			into = rest
		}
		n, err := s.tls.Read(into)
		moved += n
		if errors.Is(err, unix.EAGAIN) {
			break
		} else if err != nil {
			return moved, err
		}
	}
	return moved, nil
}

// after is what is left of head followed by body, once n bytes have moved.
func after(head, body []byte, n int) ([]byte, []byte) {
	return head[min(n, len(head)):], body[max(n-len(head), 0):]
}
