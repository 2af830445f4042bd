package store

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"lockstep/runner"
	"lockstep/source/feed"
)

// Join starts a session, and ends the worker's earlier ones. held is all that the worker has and that no
// Report has answered for. Its other leases, whose news it missed, return to the queue at no cost.
// stale is what it holds without a lease.
func (s *Store) Join(ctx context.Context, worker string, info json.RawMessage, held []Held) (session Session, stale []Held, err error) {
	if worker == "" {
		return session, nil, refuse(ErrInvalid, "a worker needs an id")
	}
	session, err = written(ctx, s, func(t *tx) (Session, error) {
		epoch, err := t.serial()
		if err != nil {
			return Session{}, err
		}
		t.exec(`INSERT INTO workers VALUES ($1, $2, 0, '', $3, $3, $4, NULL)
			ON CONFLICT (id) DO UPDATE SET epoch = $2, seen = $3, info = $4`, worker, epoch, t.now, []byte(info))
		t.news.Workers = append(t.news.Workers, worker)
		unleased := make(map[Held]bool, len(held))
		for _, h := range held {
			unleased[h] = true
		}
		leases, err := t.leases(worker)
		for i := 0; i < len(leases) && err == nil; i++ {
			if h := leases[i].held(); unleased[h] {
				delete(unleased, h)
			} else {
				err = t.conclude(&leases[i], nil, runner.Interrupted)
			}
		}
		stale = slices.DeleteFunc(slices.Clone(held), func(h Held) bool { return !unleased[h] })
		return Session{worker, epoch}, err
	})
	return session, stale, err
}

func (t *tx) leases(worker string) ([]subtask, error) {
	return t.subtasks(`worker = $1 AND state = `+sqlRunning, worker)
}

// The values of a worker's ordered, if it is not empty.
const (
	orderedDrain = "drain"
	orderedStop  = "stop"
)

func decodeOrders(ordered string) feed.Orders {
	return feed.Orders{Drain: ordered == orderedDrain, Stop: ordered == orderedStop}
}

// reply says how a session stands.
func (t *tx) reply(s Session) (Reply, error) {
	found, err := collect(t.ctx, t, column[string], `SELECT ordered FROM workers WHERE id = $1 AND epoch = $2`, s.Worker, s.Epoch)
	if len(found) == 0 {
		return Reply{Gone: true}, err
	}
	return Reply{Orders: decodeOrders(found[0])}, err
}

// Heartbeat keeps workers' leases alive, and returns the reply to each.
func (s *Store) Heartbeat(ctx context.Context, beats ...Beat) ([]Reply, error) {
	return written(ctx, s, func(t *tx) (replies []Reply, err error) {
		replies = make([]Reply, len(beats))
		for i := 0; i < len(beats) && err == nil; i++ {
			b := beats[i]
			t.exec(`UPDATE workers SET beats = beats + 1, seen = $3, status = COALESCE($4, status) WHERE id = $1 AND epoch = $2`,
				b.Worker, b.Epoch, t.now, []byte(b.Status))
			replies[i], err = t.reply(b.Session)
		}
		return replies, err
	})
}

// Report stores results, and may be repeated. A result that is interrupted uses no attempt. One that is
// Invalid fails its stage, and any other failure does once the stage's retries are used.
func (s *Store) Report(ctx context.Context, worker string, results []runner.Result) ([]Verdict, error) {
	ids := make([]int64, len(results))
	for i, r := range results {
		ids[i] = int64(parseID(r.ID))
	}
	return written(ctx, s, func(t *tx) ([]Verdict, error) {
		rows, err := t.subtasks(`id IN $1`, ids)
		byID := make(map[int64]*subtask, len(rows))
		for i := range rows {
			byID[int64(rows[i].id)] = &rows[i]
		}
		var held []subtask // a worker reports a crash for all that it holds at once
		if err == nil && slices.ContainsFunc(results, func(r runner.Result) bool { return isCrash(r.Failure) }) {
			held, err = t.leases(worker)
		}
		verdicts := make([]Verdict, len(results))
		for i := 0; i < len(results) && err == nil; i++ {
			switch r, sub := results[i], byID[ids[i]]; {
			case sub == nil || r.Attempt < 1:
			case sub.state == running && sub.attempt == r.Attempt && sub.worker == worker:
				if sub.reported, verdicts[i] = r.Attempt, Stored; len(held) > 1 {
					sub.pardon(r.Failure)
				}
				err = t.conclude(sub, r.Output, r.Failure)
			case sub.reported == r.Attempt:
				verdicts[i] = Repeated
			}
		}
		return verdicts, err
	})
}

// Leave removes a worker, and ends its leases as if it had reported cause, or Interrupted if that is nil.
// It does nothing if the session has ended.
func (s *Store) Leave(ctx context.Context, session Session, cause *runner.Failure) error {
	return s.write(ctx, func(t *tx) error {
		if reply, err := t.reply(session); reply.Gone || err != nil {
			return err
		}
		return t.remove(session.Worker, cmp.Or(cause, runner.Interrupted))
	})
}

func (t *tx) remove(worker string, cause *runner.Failure) error {
	t.exec(`DELETE FROM workers WHERE id = $1`, worker)
	t.news.Workers = append(t.news.Workers, worker)
	leases, err := t.leases(worker)
	for i := 0; i < len(leases) && err == nil; i++ {
		if t.revoke(&leases[i]); len(leases) > 1 {
			leases[i].pardon(cause)
		}
		err = t.conclude(&leases[i], nil, cause)
	}
	return err
}

// Order drains or stops a worker, or all that have joined if worker is empty, and returns their ids.
// A drain does not undo a stop.
func (s *Store) Order(ctx context.Context, worker string, o feed.Orders) ([]string, error) {
	if !o.Exit() {
		return nil, refuse(ErrInvalid, "the order must be to drain or stop")
	}
	ordered := orderedDrain
	if o.Stop {
		ordered = orderedStop
	}
	return written(ctx, s, func(t *tx) ([]string, error) {
		ids, err := collect(t.ctx, t, column[string], `UPDATE workers SET ordered = CASE WHEN ordered = $3 THEN ordered ELSE $2 END
			WHERE $1 = '' OR id = $1 RETURNING id`, worker, ordered, orderedStop)
		if err == nil && worker != "" && ids == nil {
			return nil, refuse(ErrNotFound, "there is no worker %q; `lockstep status` lists them", worker)
		}
		slices.Sort(ids)
		t.news.Workers = append(t.news.Workers, ids...)
		return ids, err
	})
}

// Workers lists the fleet, in the order in which it joined.
func (s *Store) Workers(ctx context.Context) ([]Worker, error) {
	return collect(ctx, s.engine, func(r row, w *Worker) error {
		var joined, seen moment
		var ordered string
		err := r.Scan(&w.ID, (*[]byte)(&w.Info), (*[]byte)(&w.Status), &ordered, &joined, &seen, &w.Leases)
		w.Orders = decodeOrders(ordered)
		w.Joined, w.Seen = joined.time(), seen.time()
		return err
	}, `SELECT w.id, info, status, ordered, joined, seen, (SELECT COUNT(*) FROM subtasks WHERE worker = w.id AND state = `+sqlRunning+`)
		FROM workers w ORDER BY joined, w.id`)
}
