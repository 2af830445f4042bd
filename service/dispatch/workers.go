package dispatch

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/feed"
	"lockstep/source/worker"
)

// Worker is a member of the fleet, as of its last heartbeat.
type Worker struct {
	feed.Profile
	Status
	Leases int       `json:"leases"`
	Joined time.Time `json:"joined"`
	Seen   time.Time `json:"seen"`

	offers []store.Offer
}

// Status is the part of a Worker that heartbeats renew.
type Status struct {
	worker.Vitals
	Orders feed.Orders `json:"orders"`
	// Progress has the last partial result of its subtasks, by id. Streams are left out.
	Progress map[string]json.RawMessage `json:"progress,omitempty"`
}

// status needs the lock.
func (s *session) status() Status {
	status := Status{Vitals: s.vitals, Orders: s.notifier.Orders(), Progress: map[string]json.RawMessage{}}
	for _, h := range s.held {
		if h.progress != nil {
			status.Progress[h.ID] = h.progress
		}
	}
	return status
}

// Runs reports whether the worker has that model loaded, or is that handler.
func (w Worker) Runs(r pipeline.Runner) bool { return able(w.offers, store.Queue{Runner: r}) }

// Takes reports whether the worker may run the subtasks of a queue.
func (w Worker) Takes(q store.Queue) bool { return able(w.offers, q) }

// State is one word for what the worker is doing.
func (w Worker) State() string {
	switch {
	case w.Orders.Stop:
		return "stopping"
	case w.Orders.Drain:
		return "draining"
	case w.Orders.Model != "":
		return "loading"
	case w.Slots == 0:
		return "unassigned"
	case w.Leases > 0:
		return "busy"
	}
	return "idle"
}

// Workers lists the workers of all the servers on the database.
func (d *Dispatcher) Workers(ctx context.Context) ([]Worker, error) {
	rows, err := d.store.Workers(ctx)
	if err != nil {
		return nil, err
	}
	fleet := make([]Worker, len(rows))
	for i, row := range rows {
		w := Worker{Leases: row.Leases, Joined: row.Joined, Seen: row.Seen}
		err := json.Unmarshal(row.Info, &w.Profile)
		if len(row.Status) > 0 {
			err = errors.Join(err, json.Unmarshal(row.Status, &w.Status))
		}
		if err != nil {
			return nil, fmt.Errorf("the record of worker %q: %w", row.ID, err)
		}
		if w.Orders.Model == w.Model { // from its session before it loaded that
			w.Orders.Model = ""
		}
		w.Orders = w.Orders.And(row.Orders)
		w.offers = offers(w.Profile)
		fleet[i] = w
	}
	return fleet, nil
}

// Order implements worker.Commander, on whichever server the workers are. It counts the
// replicas of a worker as one. A name that no worker has is store.ErrNotFound.
func (d *Dispatcher) Order(ctx context.Context, name string, o feed.Orders) (int, error) {
	targets := []string{""}
	if name != "" {
		fleet, err := d.Workers(ctx)
		if err != nil {
			return 0, err
		}
		targets = nil
		for _, w := range fleet {
			if w.ID == name || w.Name() == name {
				targets = append(targets, w.ID)
			}
		}
	}
	names := map[string]bool{}
	for _, target := range targets {
		ids, err := d.store.Order(ctx, target, o)
		if err != nil && !errors.Is(err, store.ErrNotFound) { // else it has just left
			return 0, err
		}
		for _, id := range ids {
			names[feed.Profile{ID: id}.Name()] = true
		}
	}
	if name != "" && len(names) == 0 {
		return 0, fmt.Errorf("worker %q: %w; lockstep status lists the workers", name, store.ErrNotFound)
	}
	return len(names), nil
}
