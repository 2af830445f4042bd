// Package native is the feed.Feed of a Lockstep server.
package native

import (
	"cmp"
	"context"
	"errors"
	"fmt"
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
func (f *Feed) Assign(ctx context.Context, o feed.Offer) (feed.Orders, error) {
	c, err := f.join(ctx, o)
	if err != nil {
		return feed.Orders{}, err
	}
	select {
	case <-c.Ordered():
	case <-c.Alive().Done():
		return feed.Orders{}, explain(context.Cause(c.Alive()))
	case <-ctx.Done():
		c.Close()
		return feed.Orders{}, ctx.Err()
	}
	orders := c.Orders()
	if orders.Exit() {
		c.Close()
	} else {
		f.asking = c
	}
	return orders, nil
}

// WatchLoad implements feed.LoadWatcher. It hears a stop, or finds that the token is wrong.
func (f *Feed) WatchLoad(ctx context.Context) (feed.Orders, error) {
	if f.asking != nil {
		select {
		case <-f.asking.Stopping():
			f.asking.Close()
			return feed.Orders{Stop: true}, nil
		case <-ctx.Done():
			return feed.Orders{}, nil
		}
	}
	token, tokenErr := auth.Token()
	address, addressErr := auth.Address(f.Servers[0])
	if err := cmp.Or(tokenErr, addressErr); err != nil {
		return feed.Orders{}, feed.Refused(err)
	}
	conn, err := auth.DialGRPC(ctx, address, auth.ServiceTLS(token))
	if err == nil {
		conn.Close()
	} else if errors.Is(err, auth.ErrToken) || errors.Is(err, auth.ErrStranger) {
		return feed.Orders{}, feed.Refused(fmt.Errorf("%s: %w", address, err))
	}
	return feed.Orders{}, nil // Join waits for a server that is away
}

// Join implements feed.Feed.
func (f *Feed) Join(ctx context.Context, o feed.Offer) (feed.Session, error) {
	s := &session{orders: make(chan feed.Orders, 3)}
	if f.asking != nil {
		if missed := f.asking.Orders(); missed.Exit() {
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
	c, err := worker.Join(ctx, worker.JoinOptions{
		Profile: o.Profile, Servers: f.Servers, Token: token, Outage: f.Outage, Log: f.Log, PIDs: func() []int { return o.PIDs }, GPU: o.GPULoad,
		Usage: o.Usage, Pace: o.Pace,
	})
	return c, explain(err)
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
	orders  chan feed.Orders
	ordered chan struct{} // closed once the client's first order is in orders
}

func (s *session) passOrders() {
	for _, news := range []<-chan struct{}{s.client.Ordered(), s.client.Stopping()} {
		select {
		case <-news:
			s.orders <- s.client.Orders()
		case <-s.client.Alive().Done():
		}
		if news == s.client.Ordered() {
			close(s.ordered)
		}
	}
}

func (s *session) Orders() <-chan feed.Orders { return s.orders }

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
