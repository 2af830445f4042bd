package job

import (
	"context"
	"fmt"
	"time"

	"lockstep/collective"
)

// A group notices a frozen rank only once it has formed, and the pool a frozen lead only once
// that has loaded and dialled. Until then ranks show that they run, however long they take.
// No stream joins them yet, so a pulse is a value in the store, which the watcher polls.

// pulse is a sign of life.
type pulse struct {
	Attempt, Beats int
	Relieved       bool // the rank's group or the pool watches it from now on
}

func pulseKey(rank int) key[pulse] { return key[pulse](fmt.Sprint("run/pulse/", rank)) }

func (m *member) beat() time.Duration { return min(m.Patience/8, time.Second) }

// startPulse posts a pulse now, and at every beat until relieve is called.
func (m *member) startPulse() (relieve func()) {
	watched, relieve := context.WithCancel(context.Background())
	p := pulse{Attempt: m.Agent.Attempt()}
	_ = pulseKey(m.Rank).put(m.ctx, m.Agent, p) // the agent names a lost coordinator
	go func() {
		for tick := time.Tick(m.beat()); !p.Relieved; {
			<-tick
			p.Beats, p.Relieved = p.Beats+1, watched.Err() != nil
			if pulseKey(m.Rank).put(context.Background(), m.Agent, p) != nil {
				return
			}
		}
	}()
	return relieve
}

// watchPulse blames a rank whenever its pulse stops unrelieved, through its restarts, until
// m.ctx ends. It counts beats, not time, so that a job that is suspended as a whole accuses nobody.
func (m *member) watchPulse(rank int) {
	first, cancel := context.WithTimeout(m.ctx, m.startTimeout())
	defer cancel()
	last, err := pulseKey(rank).await(first, m.Agent)
	if err != nil && first.Err() != nil && m.ctx.Err() == nil {
		m.blameSilence(rank)
	}
	for left, tick := m.Patience, time.Tick(m.beat()); err == nil; {
		<-tick
		var now pulse
		now, err = pulseKey(rank).await(m.ctx, m.Agent)
		if now != last || now.Relieved {
			last, left = now, m.Patience
		}
		left -= m.beat()
		if left <= 0 && err == nil {
			m.blameSilence(rank)
			left = m.startTimeout() // for its successor
		}
	}
}

// startTimeout is how long a rank's process may take to its first word.
func (m *member) startTimeout() time.Duration { return max(m.Patience, collective.DefaultJoinTimeout) }
