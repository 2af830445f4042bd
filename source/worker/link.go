package worker

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"lockstep/internal/auth"
	"lockstep/internal/heartbeat"
	"lockstep/internal/wake"
	"lockstep/source/worker/workerpb"
)

// connect makes one connection, which ends with ctx. gRPC is handed it after the handshake, so that a
// failure keeps its type, and is given no other, so that a session's calls all reach one server.
func connect(ctx context.Context, address string, config *tls.Config) (workerpb.WorkClient, error) {
	secure, err := auth.DialGRPC(ctx, address, config)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { secure.Close() })
	var used atomic.Bool
	conn, err := grpc.NewClient("passthrough:///lockstep",
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			if used.Swap(true) {
				return nil, errors.New("the connection was lost")
			}
			return secure, nil
		}),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(mostBytesSent)))
	if err != nil {
		return nil, err
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	return workerpb.NewWorkClient(conn), nil
}

// remoteError is the failure of a call, in the server's words.
type remoteError struct{ *status.Status }

func remote(call error) error { return remoteError{status.Convert(call)} }

func (e remoteError) Error() string { return e.Message() }

func (e remoteError) Is(target error) bool {
	return target == ErrRefused && e.Code() == codes.PermissionDenied
}

// link is a Client's end of one session, on a connection of its own.
type link struct {
	workerpb.WorkClient
	address string
	session uint64
	answers [lanes]uint64 // to Fetch
	born    time.Time
	lag     atomic.Int64

	alive context.Context
	end   context.CancelCauseFunc
}

// failed ends the link, unless it has ended, and returns why it did.
func (l *link) failed(call error) error {
	l.end(remote(call))
	return context.Cause(l.alive)
}

// attend starts a session.
func (c *Client) attend(address string, hello *workerpb.Hello) (*link, error) {
	l := &link{address: address, born: time.Now()}
	l.alive, l.end = context.WithCancelCause(c.alive)
	stream, welcome, err := l.greet(c.options, hello)
	if err != nil {
		l.end(err)
		return nil, fmt.Errorf("%s: %w", address, context.Cause(l.alive))
	}
	l.session = welcome.GetSession()
	h, due := &heartbeat.Monitor{Patience: c.options.Patience}, wake.New()
	if c.lasting() {
		// It must give up on a silent server in time to reach another before its leases end.
		h.Patience = time.Duration(welcome.GetPatienceNs()) / 2
	}
	due.Raise()
	c.hear(welcome)
	go func() { l.end(h.Run(l.alive, due.Raise)) }()
	go l.listen(stream, h, c.hear)
	go l.pulse(stream, due, c.vitals)
	return l, nil
}

func (l *link) greet(o ClientOptions, hello *workerpb.Hello) (stream workerpb.Work_AttendClient, welcome *workerpb.Notice, err error) {
	greeting, greeted := context.WithCancel(l.alive)
	defer greeted()
	go func() {
		if err := (&heartbeat.Monitor{Patience: o.Patience}).Run(greeting, func() {}); errors.Is(err, ErrSilent) {
			l.end(err)
		}
	}()
	if l.WorkClient, err = connect(l.alive, l.address, o.TLS); err != nil {
		return nil, nil, err
	}
	if stream, err = l.Attend(l.alive); err == nil {
		_ = stream.Send(&workerpb.Pulse{Hello: hello}) // Recv has the cause
		welcome, err = stream.Recv()
	}
	if err != nil {
		return nil, nil, remote(err)
	}
	return stream, welcome, nil
}

func (l *link) pulse(stream workerpb.Work_AttendClient, due wake.Signal, vitals func() Vitals) {
	for {
		select {
		case <-due:
			v := vitals()
			v.Lag = time.Duration(l.lag.Load())
			_ = stream.Send(&workerpb.Pulse{Vitals: encodeVitals(v), Stamp: int64(time.Since(l.born))}) // Recv has the cause
		case <-l.alive.Done():
			return
		}
	}
}

func (l *link) listen(stream workerpb.Work_AttendClient, h *heartbeat.Monitor, hear func(*workerpb.Notice)) {
	for {
		notice, err := stream.Recv()
		if err != nil {
			_ = l.failed(err) // alive keeps it
			return
		}
		h.Heard()
		if echo := notice.GetEcho(); echo > 0 {
			l.lag.Store(int64(time.Since(l.born)) - echo)
		}
		hear(notice)
	}
}
