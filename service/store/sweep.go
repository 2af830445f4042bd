package store

import (
	"context"
	"fmt"
	"sync"
	"time"

	"lockstep/runner"
)

// pulse changes whenever a worker is heard.
type pulse struct {
	Session
	beats int64
}

// silence is how long this process has watched each pulse stay the same. Time in which it was not
// looking does not count, so neither its own absence nor another server's clock can expire a worker.
type silence struct {
	mu      sync.Mutex
	looked  time.Time
	watched map[pulse]time.Duration
}

// look returns the pulses that have stayed the same for limit.
func (s *silence) look(now time.Time, pulses []pulse, limit time.Duration) (silent []pulse) {
	s.mu.Lock()
	defer s.mu.Unlock()
	passed := max(0, min(now.Sub(s.looked), limit/4))
	watched := make(map[pulse]time.Duration, len(pulses))
	for _, p := range pulses {
		watched[p] = 0
		if before, ok := s.watched[p]; ok {
			if watched[p] = before + passed; watched[p] >= limit {
				silent = append(silent, p)
			}
		}
	}
	s.looked, s.watched = now, watched
	return silent
}

// Sweep removes the workers that have been silent for limit, and ends the leases that have timed out. Each
// of those leases uses an attempt. Call it regularly: the time between calls counts as at most limit/4.
func (s *Store) Sweep(ctx context.Context, limit time.Duration) error {
	pulses, err := collect(ctx, s.engine, func(r row, p *pulse) error { return r.Scan(&p.Worker, &p.Epoch, &p.beats) },
		`SELECT id, epoch, beats FROM workers`)
	if err != nil {
		return err
	}
	silent := s.silence.look(s.options.Now(), pulses, limit)
	return s.write(ctx, func(t *tx) error {
		for _, p := range silent {
			var still int
			err := t.query(t.ctx, `SELECT 1 FROM workers WHERE id = $1 AND epoch = $2 AND beats = $3`, []any{p.Worker, p.Epoch, p.beats}, into(&still))
			if err == nil && still == 1 {
				err = t.remove(p.Worker, &runner.Failure{Code: CodeWorkerLost, Message: fmt.Sprintf("worker %s was silent for %v", p.Worker, limit)})
			}
			if err != nil {
				return err
			}
		}
		if s.shared {
			t.exec(`DELETE FROM events WHERE created < $1`, t.now.add(-eventLife))
		}
		late, err := t.subtasks(`deadline > 0 AND deadline <= $1`, t.now)
		for i := 0; i < len(late) && err == nil; i++ {
			stage := late[i].lane.stage()
			t.revoke(&late[i])
			err = t.conclude(&late[i], nil, &runner.Failure{Code: CodeTimeout,
				Message: fmt.Sprintf("stage %s passed its timeout of %v on worker %s", stage.Name, stage.Timeout, late[i].worker)})
		}
		return err
	})
}
