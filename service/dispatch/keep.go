package dispatch

import (
	"context"
	"encoding/json"
	"fmt"

	"lockstep/service/store"
)

// keep renews the leases of the workers that have been heard, passes on their orders, and gives them models.
func (d *Dispatcher) keep() {
	a := newAssigner(d.options)
	for failing := false; d.rest(d.news, d.interval()); {
		ctx, cancel := context.WithTimeout(d.open, d.options.LeaseTimeout/2)
		err := d.beat(ctx)
		if err == nil {
			err = d.survey(ctx, a)
		}
		if err == nil {
			err = d.store.Ping(ctx)
		}
		cancel()
		if d.open.Err() != nil || failing == (err != nil) {
			continue
		}
		if failing = err != nil; failing {
			d.options.Log.Error("the database fails; workers will wait for it, or move to another server", "error", err)
		} else {
			d.options.Log.Info("the database answers again")
		}
		d.server.SetHealthy(!failing)
	}
}

func (d *Dispatcher) beat(ctx context.Context) error {
	var sessions []*session
	var beats []store.Beat
	d.locked(func() {
		for _, s := range d.joined() {
			if s.due {
				status, _ := json.Marshal(s.status()) // nil, for a number that JSON lacks, keeps the last
				sessions, beats, s.due = append(sessions, s), append(beats, store.Beat{Session: s.stored, Status: status}), false
			}
		}
	})
	if len(beats) == 0 {
		return nil
	}
	replies, err := d.store.Heartbeat(ctx, beats...)
	d.locked(func() {
		for i, s := range sessions {
			switch {
			case err != nil:
				s.notifier.End(fmt.Errorf("the server's database fails: %w", err))
			case replies[i].Gone:
				s.notifier.End(store.ErrSession)
			case replies[i].Orders.Any():
				s.order(replies[i].Orders)
			}
		}
	})
	return err
}

// survey reads the fleet, for deal, the assigner and the log.
func (d *Dispatcher) survey(ctx context.Context, a *assigner) error {
	fleet, err := d.Workers(ctx)
	if err != nil {
		return err
	}
	d.locked(func() { d.fleet = fleet })
	queues, err := d.store.Queues(ctx)
	if err != nil {
		return err
	}
	d.logStuck(queues, fleet)
	if len(d.options.Models) > 0 {
		d.assign(a, fleet, queues)
	}
	return nil
}

// sweep has the store end the leases of silent workers and those that have timed out.
// It has a goroutine of its own, so that a long sweep makes no worker seem silent.
func (d *Dispatcher) sweep() {
	for d.rest(nil, d.interval()) {
		if err := d.store.Sweep(d.open, d.options.LeaseTimeout); err != nil {
			d.options.Log.Debug("a sweep has failed", "error", err) // the keeper tells of a store that fails
		}
	}
}

// watchData logs why Ping fails for the data store. It too has its own goroutine, since a network filesystem can hang.
func (d *Dispatcher) watchData() {
	for failing := false; d.rest(nil, d.interval()); {
		err := d.data.Ping()
		if err != nil && !failing {
			d.options.Log.Error("the data store cannot take files", "error", err)
		} else if err == nil && failing {
			d.options.Log.Info("the data store takes files again")
		}
		failing = err != nil
	}
}
