package store

import (
	"context"
	"crypto/rand"
	"errors"
	"time"
)

const (
	// probeBytes is more than most commits write, so that a disk's last few pages do not pass for room.
	probeBytes   = 256 << 10
	tidyInterval = time.Second
	// The budgets of deleteSome. A task counts as its params and outputs, and rowBytes.
	deleteBytes, leastDeleteBytes, rowBytes = 16 << 20, 32 << 10, 256
)

// Ping fails unless the database answers and can store. It writes nothing, unless a write has failed.
func (s *Store) Ping(ctx context.Context) error {
	if err := s.engine.query(ctx, selectCounters, nil, into(new(int64), new(int64))); err != nil {
		return err
	}
	if err := s.engine.checkRoom(); err != nil {
		return err
	}
	if !s.writeFailed.Load() {
		return nil
	}
	return s.probe(ctx)
}

// probe finds out whether writes work again.
func (s *Store) probe(ctx context.Context) error {
	select {
	case s.probing <- struct{}{}:
		defer func() { <-s.probing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if !s.writeFailed.Load() { // the last in line has found out
		return nil
	}
	filler := make([]byte, probeBytes)
	rand.Read(filler) // so that nothing compresses it
	err := s.write(ctx, func(t *tx) error {
		t.exec(`DELETE FROM probes`)
		t.exec(`INSERT INTO probes VALUES ($1)`, filler)
		return nil
	})
	if err == nil {
		s.writeFailed.Store(false)
	}
	return err
}

// writeToFree is write for a deletion. On a full disk, it draws on the space that is set aside for that.
func (s *Store) writeToFree(ctx context.Context, fn func(*tx) error) error {
	for {
		err := s.write(ctx, fn)
		if err == nil || errors.As(err, new(refusal)) || ctx.Err() != nil || !s.engine.makeRoom() {
			return err
		}
	}
}

// deleteSome runs one step of a long deletion, which should stop once it has deleted budget bytes.
// What SQLite deletes it overwrites, by way of its log, so a full disk takes only small steps.
func (s *Store) deleteSome(ctx context.Context, step func(t *tx, budget int) error) error {
	if s.write(ctx, func(t *tx) error { return step(t, deleteBytes) }) == nil {
		return nil
	}
	return s.writeToFree(ctx, func(t *tx) error { return step(t, leastDeleteBytes) })
}

// tidyAll gives unused space back, and erases lines, until life ends.
func (s *Store) tidyAll(life context.Context) {
	for ticks := time.Tick(tidyInterval); ; {
		select {
		case <-ticks:
			if err := s.engine.tidy(life, false); err != nil {
				s.options.Log.Debug("cannot give unused space back", "error", err)
			}
		case <-s.erasureDue:
			s.eraseNow(life)
		case <-life.Done():
			return
		}
	}
}
