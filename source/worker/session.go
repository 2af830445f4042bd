package worker

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"lockstep/internal/convert"
	"lockstep/internal/heartbeat"
	"lockstep/internal/wake"
	"lockstep/source/worker/workerpb"
)

// A worker has two long polls, so that interactive subtasks need not wait for room.
const (
	ordinary = iota
	urgent
	lanes
)

// serverSession is a Server's end of a call of Attend.
type serverSession struct {
	Arrival
	number   uint64
	notifier *Notifier
	session  Session      // set once, under the server's lock
	stamp    atomic.Int64 // of the pulse that has yet to be echoed

	lanes [lanes]struct {
		sync.Mutex
		answers uint64                  // to Fetch, so far
		answer  *workerpb.FetchResponse // the last, in case it was lost
	}
}

func (w *serverSession) durable() (DurableSession, error) {
	if t, ok := w.session.(DurableSession); ok {
		return t, nil
	}
	return nil, errOnlyAServer()
}

// Attend implements workerpb.WorkServer.
func (s *Server) Attend(stream workerpb.Work_AttendServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	ctx, end := context.WithCancelCause(stream.Context())
	defer end(nil)
	hello := first.GetHello()
	w := &serverSession{notifier: &Notifier{due: wake.New(), end: end}, Arrival: Arrival{
		decodeProfile(hello.GetProfile()), hello.GetResumed(), convert.All(hello.GetHeld(), decodeLease), decodeOrders(hello.GetOrders()),
	}}
	if err := s.open(w); err != nil {
		return refusal(err)
	}
	defer s.close(w)
	opened, err := s.dispatcher.Open(ctx, w.Arrival, w.notifier)
	if err != nil {
		return refusal(err)
	}
	s.mu.Lock()
	w.session = opened
	s.mu.Unlock()

	h := &heartbeat.Monitor{Patience: s.patience}
	go w.listen(stream, h)
	w.notifier.Order(w.Orders) // which sends the first notice
	go s.notify(ctx, stream, w)
	if err = h.Run(ctx, w.notifier.due.Raise); errors.Is(err, ErrSilent) {
		s.silent(w.Profile)
	}
	return refusal(err)
}

func (w *serverSession) listen(stream workerpb.Work_AttendServer, h *heartbeat.Monitor) {
	for {
		pulse, err := stream.Recv()
		if err != nil {
			w.notifier.End(err)
			return
		}
		h.Heard()
		w.stamp.Store(pulse.GetStamp())
		w.notifier.due.Raise()
		w.session.Heard(decodeVitals(pulse.GetVitals()))
	}
}

// notify alone sends, since that may block on a frozen worker.
func (s *Server) notify(ctx context.Context, stream workerpb.Work_AttendServer, w *serverSession) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.notifier.due:
		}
		notice := &workerpb.Notice{Session: w.number, PatienceNs: int64(s.patience), Echo: w.stamp.Swap(0),
			Cancels: convert.All(w.notifier.takeCancels(), encodeLease), Orders: encodeOrders(w.notifier.Orders())}
		if stream.Send(notice) != nil {
			return // Recv has the cause
		}
	}
}

// open numbers a session, and ends any other of the same worker: a connection
// can outlive its process, whose silence would then be held against the successor.
func (s *Server) open(w *serverSession) error {
	if w.Capacity < w.Slots || w.Slots < 1 && !w.Assignable {
		return fmt.Errorf("%w: a session starts with a hello that has a slot, and capacity for its slots", ErrRefused)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, other := range s.sessions {
		if other.ID != w.ID || w.ID == "" && other.Rank != w.Rank {
			continue
		}
		switch {
		case other.Started.Equal(w.Started):
			other.notifier.End(errors.New("the worker has started another session"))
		case other.Started.After(w.Started) && w.ID != "":
			return Replaced()
		default:
			other.notifier.End(Replaced())
		}
	}
	s.last++
	w.number, s.sessions[s.last] = s.last, w
	return nil
}

func (s *Server) close(w *serverSession) {
	s.mu.Lock()
	delete(s.sessions, w.number)
	s.mu.Unlock()
	if w.session != nil {
		w.session.Close()
	}
}
