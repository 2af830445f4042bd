package dispatch

import (
	"context"
	"encoding/json"
	"fmt"

	"lockstep/service/store"
	"lockstep/source/worker"
)

// keep renews the leases of the workers that have been heard, passes on their orders, and gives them models.
func (c *Coordinator) keep() {
	a := newAssigner(c.options)
	for failing := false; c.rest(c.news, c.interval()); {
		ctx, cancel := context.WithTimeout(c.open, c.options.LeaseTimeout/2)
		err := c.beat(ctx)
		if err == nil {
			err = c.survey(ctx, a)
		}
		if err == nil {
			err = c.store.Ping(ctx)
		}
		cancel()
		if c.open.Err() != nil || failing == (err != nil) {
			continue
		}
		if failing = err != nil; failing {
			c.options.Log.Error("the database fails; workers will wait for it, or move to another server", "error", err)
		} else {
			c.options.Log.Info("the database answers again")
		}
		c.server.SetHealthy(!failing)
	}
}

func (c *Coordinator) beat(ctx context.Context) error {
	var seats []*seat
	var beats []store.Beat
	c.locked(func() {
		for _, s := range c.joined() {
			if s.due {
				status, _ := json.Marshal(s.status()) // nil, for a number that JSON lacks, keeps the last
				seats, beats, s.due = append(seats, s), append(beats, store.Beat{Session: s.session, Status: status}), false
			}
		}
	})
	if len(beats) == 0 {
		return nil
	}
	orders, err := c.store.Heartbeat(ctx, beats...)
	c.locked(func() {
		for i, s := range seats {
			switch {
			case err != nil:
				s.line.End(fmt.Errorf("the server's database fails: %w", err))
			case orders[i] == store.Gone:
				s.line.End(store.ErrSession)
			case orders[i] != "":
				s.order(decodeOrder(orders[i]))
			}
		}
	})
	return err
}

func decodeOrder(o store.Order) worker.Orders {
	return worker.Orders{Drain: o == store.Drain, Stop: o == store.Stop}
}

// survey reads the fleet, for the dispatcher, the assigner and the log.
func (c *Coordinator) survey(ctx context.Context, a *assigner) error {
	fleet, err := c.Workers(ctx)
	if err != nil {
		return err
	}
	c.locked(func() { c.fleet = fleet })
	queues, err := c.store.Queues(ctx)
	if err != nil {
		return err
	}
	c.logStuck(queues, fleet)
	if len(c.options.Models) > 0 {
		c.assign(a, fleet, queues)
	}
	return nil
}

// sweep has the store end the leases of silent workers and those that have timed out.
// It has a goroutine of its own, so that a long sweep makes no worker seem silent.
func (c *Coordinator) sweep() {
	for c.rest(nil, c.interval()) {
		if err := c.store.Sweep(c.open, c.options.LeaseTimeout); err != nil {
			c.options.Log.Debug("a sweep has failed", "error", err) // the keeper tells of a store that fails
		}
	}
}

// watchData logs why Ping fails for the data store. It too has its own goroutine, since a network filesystem can hang.
func (c *Coordinator) watchData() {
	for failing := false; c.rest(nil, c.interval()); {
		err := c.data.Ping()
		if err != nil && !failing {
			c.options.Log.Error("the data store cannot take files", "error", err)
		} else if err == nil && failing {
			c.options.Log.Info("the data store takes files again")
		}
		failing = err != nil
	}
}
