// Package native is the feed.Feed of a Lockstep server.
package native

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/auth"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/lightx2v"
	"lockstep/source/staging"
	"lockstep/source/worker"
)

// Feed reaches any of some servers that share a database.
type Feed struct {
	Servers []string      // their URLs
	Outage  time.Duration // for which it goes on trying them
	Log     hclog.Logger

	// asking is Assign's client. While it lasts, the server knows that the model is on its way.
	asking *worker.Client
}

// Assign implements feed.Feed.
func (f *Feed) Assign(ctx context.Context, o feed.Offer) (feed.Order, error) {
	c, err := f.join(ctx, o)
	if err != nil {
		return feed.Order{}, err
	}
	select {
	case <-c.Ordered():
	case <-c.Alive().Done():
		return feed.Order{}, explain(context.Cause(c.Alive()))
	case <-ctx.Done():
		c.Close()
		return feed.Order{}, ctx.Err()
	}
	order := translate(c.Orders())
	if order.Verb == feed.Load {
		f.asking = c
	} else {
		c.Close()
	}
	return order, nil
}

// WatchLoad implements feed.LoadWatcher. It hears a stop, or finds that the token is wrong.
func (f *Feed) WatchLoad(ctx context.Context) (feed.Order, error) {
	if f.asking != nil {
		select {
		case <-f.asking.Stopping():
			f.asking.Close()
			return feed.Order{Verb: feed.Stop}, nil
		case <-ctx.Done():
			return feed.Order{}, nil
		}
	}
	token, tokenErr := auth.Token()
	address, addressErr := auth.Address(f.Servers[0])
	if err := cmp.Or(tokenErr, addressErr); err != nil {
		return feed.Order{}, feed.Refused(err)
	}
	conn, err := auth.DialGRPC(ctx, address, auth.ServiceTLS(token))
	if err == nil {
		conn.Close()
	} else if errors.Is(err, auth.ErrToken) || errors.Is(err, auth.ErrStranger) {
		return feed.Order{}, feed.Refused(fmt.Errorf("%s: %w", address, err))
	}
	return feed.Order{}, nil // Join waits for a server that is away
}

// Join implements feed.Feed.
func (f *Feed) Join(ctx context.Context, o feed.Offer) (feed.Session, error) {
	s := &session{orders: make(chan feed.Order, 3)}
	if f.asking != nil {
		if missed := translate(f.asking.Orders()); missed.Verb != feed.Load {
			s.orders <- missed
		}
		f.asking.Close()
	}
	c, err := f.join(ctx, o)
	if err != nil {
		return nil, err
	}
	s.client, s.Relay = c, rank.Relay{Source: staging.New(c.Alive(), c, lightx2v.WithoutLeaves{Files: c}, o.Scratch)}
	s.ordered = make(chan struct{})
	go s.passOrders()
	return s, nil
}

func (f *Feed) join(ctx context.Context, o feed.Offer) (*worker.Client, error) {
	token, err := auth.Token()
	if err != nil {
		return nil, feed.Refused(err)
	}
	var pids []int
	for _, d := range o.Devices {
		if d.PID != 0 {
			pids = append(pids, d.PID)
		}
	}
	c, err := worker.Join(ctx, worker.JoinOptions{
		Profile: profile(o), Servers: f.Servers, Token: token, Outage: f.Outage, Log: f.Log, PIDs: func() []int { return pids }, GPU: o.GPULoad,
		Usage: o.Usage, Pace: o.Pace,
	})
	return c, explain(err)
}

func profile(o feed.Offer) worker.Profile {
	p := worker.Profile{
		ID: o.Worker, Host: o.Devices[len(o.Devices)-1].Host, Ranks: len(o.Devices), Slots: o.Slots, Capacity: o.Capacity,
		Capabilities: o.Capabilities, Assignable: o.Assignable, Unfit: slices.Sorted(maps.Keys(o.Unfit)),
	}
	if o.Replicas > 1 {
		p.ID = fmt.Sprint(o.Worker, "/", o.Replica)
	}
	if slices.Contains(o.Capabilities, "handler") {
		p.Handler, p.Capabilities = o.Model, o.Capabilities[1:]
	} else {
		p.Model, p.Fingerprint, p.Settings = o.Model, o.Fingerprint, o.Settings
	}
	for _, d := range o.Devices {
		name := d.Kind
		if d.UUID != "" {
			name += " " + d.UUID
		}
		p.Devices, p.Memory = append(p.Devices, worker.Device{Name: name, Memory: int64(d.Memory)}), p.Memory+int64(d.Memory)
	}
	return p
}

func translate(o worker.Orders) feed.Order {
	switch {
	case o.Stop:
		return feed.Order{Verb: feed.Stop}
	case o.Drain:
		return feed.Order{Verb: feed.Drain}
	}
	return feed.Order{Verb: feed.Load, Model: o.Model}
}

// explain marks the errors after which the client has given up for good. It has retried all else.
func explain(err error) error {
	if errors.Is(err, worker.ErrRefused) || errors.Is(err, worker.ErrCutOff) && !errors.Is(err, context.Canceled) {
		return feed.Fatal(errors.Is(err, worker.ErrRefused), err)
	}
	return err
}

// session is a client whose subtasks have their files staged.
type session struct {
	rank.Relay
	client  *worker.Client
	orders  chan feed.Order
	ordered chan struct{} // closed once the client's first order is in orders
}

func (s *session) passOrders() {
	for _, news := range []<-chan struct{}{s.client.Ordered(), s.client.Stopping()} {
		select {
		case <-news:
			s.orders <- translate(s.client.Orders())
		case <-s.client.Alive().Done():
		}
		if news == s.client.Ordered() {
			close(s.ordered)
		}
	}
}

func (s *session) Orders() <-chan feed.Order { return s.orders }

func (s *session) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	subtasks, err := s.Source.Fetch(ctx, limit)
	if err != nil && s.client.Orders().Any() {
		<-s.ordered
	}
	return subtasks, explain(err)
}

func (s *session) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	subtasks, err := s.Relay.FetchUrgent(ctx, limit)
	return subtasks, explain(err)
}

func (s *session) Report(results []runner.Result) error { return explain(s.Source.Report(results)) }

// Close leaves the staged files to the owner of the scratch folder.
func (s *session) Close() error {
	s.client.Close()
	return nil
}
