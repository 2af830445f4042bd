package store

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"

	"lockstep/service/pipeline"
)

// A lane is the subtasks that may stand in for each other in a claim. It counts them by state, so that
// no depth needs a scan, and a claim reads only the front of a lane that has work for it.
type lane struct {
	laneKey
	id          int64
	fingerprint string // to which a batch is pinned
	counts      [states]int

	pipeline *pipeline.Pipeline
	changed  bool
}

type laneKey struct {
	batch           string
	digest          int64 // of the pipeline
	index, priority int   // of the stage
}

func (l *lane) stage() *pipeline.Stage { return &l.pipeline.Stages[l.index] }
func (l *lane) queued() int            { return l.counts[ready] + l.counts[suspect] }
func (l *lane) unfinished() int        { return l.counts[waiting] + l.queued() + l.counts[running] }

func (l *lane) count(s state, n int) {
	l.counts[s] += n
	l.changed = true
}

// definition is a pipeline as it is stored.
type definition struct {
	*pipeline.Pipeline
	digest int64
	text   []byte
}

func define(p *pipeline.Pipeline) (*definition, error) {
	text, err := json.Marshal(p)
	return &definition{p, hash(text), text}, err
}

// hash is never 0.
func hash(data []byte) int64 {
	sum := sha256.Sum256(data)
	return int64(binary.LittleEndian.Uint64(sum[:]) | 1)
}

func (s *Store) pipeline(ctx context.Context, q querier, digest int64) (*pipeline.Pipeline, error) {
	if p, ok := s.pipelines.Load(digest); ok {
		return p.(*pipeline.Pipeline), nil
	}
	var text []byte
	if err := q.query(ctx, `SELECT definition FROM pipelines WHERE digest = $1`, []any{digest}, into(&text)); err != nil {
		return nil, err
	}
	p := new(pipeline.Pipeline)
	if err := json.Unmarshal(text, p); err != nil {
		return nil, fmt.Errorf("read a stored pipeline: %w", err)
	}
	s.pipelines.Store(digest, p)
	return p, nil
}

func (s *Store) lanes(ctx context.Context, q querier, where string, args ...any) ([]lane, error) {
	lanes, err := collect(ctx, q, func(r row, l *lane) error {
		c := &l.counts
		return r.Scan(&l.id, &l.batch, &l.digest, &l.index, &l.priority, &l.fingerprint, &c[0], &c[1], &c[2], &c[3], &c[4], &c[5], &c[6], &c[7])
	}, `SELECT id, batch, pipeline, stage, priority, fingerprint, waiting, ready, suspect, running, succeeded, failed, cancelled, skipped
		FROM lanes WHERE `+where, args...)
	for i := 0; i < len(lanes) && err == nil; i++ {
		lanes[i].pipeline, err = s.pipeline(ctx, q, lanes[i].digest)
	}
	return lanes, err
}

// Queues counts the unfinished work, from counters alone.
func (s *Store) Queues(ctx context.Context) ([]Queue, error) {
	lanes, err := s.lanes(ctx, s.engine, `live = 1 ORDER BY id`)
	if err != nil {
		return nil, err
	}
	queues := make([]Queue, len(lanes))
	for i, l := range lanes {
		queues[i] = Queue{Runner: l.stage().Runner, Pipeline: l.pipeline.Name, Stage: l.stage().Name, Batch: l.batch,
			Fingerprint: l.fingerprint, Priority: l.priority, BatchSize: l.stage().BatchSize,
			Waiting: l.counts[waiting], Queued: l.queued(), Running: l.counts[running]}
	}
	return queues, nil
}

// loadLanes makes t.lanes hold every live lane.
func (t *tx) loadLanes() error {
	if t.lanes != nil {
		return nil
	}
	t.lanes = map[int64]*lane{}
	_, err := t.addLanes(`live = 1`)
	return err
}

// addLanes brings lanes that t.lanes lacks into it, and returns the last of them.
func (t *tx) addLanes(where string, args ...any) (last *lane, err error) {
	lanes, err := t.store.lanes(t.ctx, t, where, args...)
	for i := range lanes {
		last = &lanes[i]
		t.lanes[last.id] = last
	}
	return last, err
}

func (t *tx) lane(id int64) (*lane, error) {
	if err := t.loadLanes(); err != nil || t.lanes[id] != nil {
		return t.lanes[id], err
	}
	l, err := t.addLanes(`id = $1`, id)
	if l == nil && err == nil {
		err = fmt.Errorf("lane %d is missing", id)
	}
	return l, err
}

// laneFor returns the lane of a key, which it makes if need be.
func (t *tx) laneFor(key laneKey, d *definition) (*lane, error) {
	if err := t.loadLanes(); err != nil {
		return nil, err
	}
	for _, l := range t.lanes {
		if l.laneKey == key {
			return l, nil
		}
	}
	l, err := t.addLanes(`batch = $1 AND pipeline = $2 AND stage = $3 AND priority = $4`, key.batch, key.digest, key.index, key.priority)
	if l != nil || err != nil {
		return l, err
	}
	l = &lane{laneKey: key, pipeline: d.Pipeline}
	l.id, err = t.serial()
	t.lanes[l.id] = l
	t.exec(`INSERT INTO pipelines VALUES ($1, $2) ON CONFLICT DO NOTHING`, d.digest, d.text)
	t.exec(`INSERT INTO lanes VALUES ($1, $2, $3, $4, $5, '', 0, 0, 0, 0, 0, 0, 0, 0, 0)`, l.id, key.batch, key.digest, key.index, key.priority)
	return l, err
}

func (t *tx) saveLanes() {
	for _, l := range t.lanes {
		if !l.changed {
			continue
		}
		l.changed = false
		c := l.counts
		t.exec(`UPDATE lanes SET fingerprint = $2, live = $3, waiting = $4, ready = $5, suspect = $6, running = $7,
			succeeded = $8, failed = $9, cancelled = $10, skipped = $11 WHERE id = $1`,
			l.id, l.fingerprint, min(l.unfinished(), 1), c[0], c[1], c[2], c[3], c[4], c[5], c[6], c[7])
		if l.batch != "" && l.unfinished() == 0 {
			t.news.Batches = include(t.news.Batches, l.batch)
		}
	}
}

// include adds v to a short list that lacks it.
func include[T comparable](list []T, v T) []T {
	if slices.Contains(list, v) {
		return list
	}
	return append(list, v)
}
