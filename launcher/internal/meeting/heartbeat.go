package meeting

import (
	"context"
	"errors"
	"fmt"
	"time"

	"lockstep/internal/heartbeat"
)

const (
	beat = time.Second
	// missedBeats may go unanswered. The next ends the line.
	missedBeats = 6
)

var (
	errSilent = fmt.Errorf("it has been silent for %v, so the host is down or frozen, or the link is cut", missedBeats*beat)
	errClosed = errors.New("its connection closed, so its launcher was killed or the host went down")
)

type stream[In, Out any] interface {
	Send(*Out) error
	Recv() (*In, error)
}

// converse sends what is put in outbox, with heartbeats between, and passes all
// that comes to deliver. It returns why the peer is gone. The caller must then end the stream.
func converse[In, Out any](s stream[In, Out], outbox *Mailbox[*Out], deliver func(*In)) error {
	monitor := heartbeat.Monitor{Interval: beat, Patience: (missedBeats + 1) * beat}
	open, closeLine := context.WithCancel(context.Background())
	done := make(chan struct{})
	defer close(done)
	go func() {
		defer closeLine()
		for in, err := s.Recv(); err == nil; in, err = s.Recv() {
			monitor.Heard()
			deliver(in)
		}
	}()
	go func() { // apart, since a send blocks on a dead link
		for {
			select {
			case <-done:
				return
			case <-outbox.Ready():
				for _, out := range outbox.Take() {
					_ = s.Send(out) // Recv fails too
				}
			}
		}
	}()
	err := monitor.Run(open, func() { outbox.Put(new(Out)) })
	if errors.Is(err, heartbeat.ErrSilent) {
		return errSilent
	}
	return errClosed
}
