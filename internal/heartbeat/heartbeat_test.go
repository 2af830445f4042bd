package heartbeat

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestSilenceIsCountedInBeats(t *testing.T) {
	for _, c := range []struct {
		name               string
		patience, interval time.Duration
		answered           int           // the peer answers this many beats
		suspended          time.Duration // at the first beat
		sent               int
	}{
		{name: "never heard", patience: 800 * time.Millisecond, sent: 7},
		{name: "heard at first", patience: 800 * time.Millisecond, answered: 20, sent: 27},
		{name: "a long patience", patience: time.Minute, sent: 59},
		{name: "a short patience", patience: 4 * time.Millisecond, sent: 3},
		{name: "a given interval", patience: 7 * time.Second, interval: time.Second, sent: 6},
		{name: "suspended", patience: 800 * time.Millisecond, suspended: time.Hour, sent: 7},
	} {
		synctest.Test(t, func(t *testing.T) {
			m := Monitor{Patience: c.patience, Interval: c.interval}
			sent := 0
			err := m.Run(t.Context(), func() {
				sent++
				if sent <= c.answered {
					m.Heard()
				}
				if sent == 1 {
					time.Sleep(c.suspended)
				}
			})
			if !errors.Is(err, ErrSilent) || sent != c.sent {
				t.Errorf("%s: got %v after %d beats, want silence after %d", c.name, err, sent, c.sent)
			}
		})
	}
}

func TestRunEndsWithItsContext(t *testing.T) {
	closed := errors.New("closed")
	ctx, cancel := context.WithCancelCause(t.Context())
	cancel(closed)
	m := Monitor{Patience: time.Hour}
	if err := m.Run(ctx, func() {}); !errors.Is(err, closed) {
		t.Errorf("got %v", err)
	}
}
