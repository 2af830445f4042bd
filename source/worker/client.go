package worker

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"lockstep/internal/convert"
	"lockstep/internal/guard"
	"lockstep/internal/heartbeat"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/staging"
	"lockstep/source/worker/workerpb"
)

var (
	// ErrCutOff is in every error of a Client that its caller's context did not cause, but for a server's refusal.
	ErrCutOff = errors.New("cut off from the source of work")
	// ErrSilent is in it too if the other end stopped its heartbeats.
	ErrSilent = heartbeat.ErrSilent
)

// ClientOptions configures Dial.
type ClientOptions struct {
	feed.Profile
	TLS      *tls.Config
	Patience time.Duration // with a silent server; one that is slow to store is not silent
	// Usage returns the worker's total so far. Any goroutine calls it.
	Usage func() runner.Usage
}

// Client is a worker's source of work. One from Dial has a single session.
// One from Join starts another whenever it must. Neither is used again after an error.
type Client struct {
	options ClientOptions
	roamer  *roamer // nil unless it is from Join

	alive             context.Context
	end               context.CancelCauseFunc
	stopping, ordered chan struct{}
	cancels           chan string

	// fetching is held for reading until an answer is in held, and so for writing to list all that has arrived.
	fetching sync.RWMutex

	mu      guard.Mutex
	link    *link // the latest, which may have ended
	orders  feed.Orders
	held    map[Lease]*holding  // from Fetch until the result is acknowledged
	running map[string]*holding // those that are with the caller
	early   map[Lease]time.Time // cancels that may have overtaken their subtasks
	outbox
}

var _ interface {
	rank.Source
	rank.Canceller
	rank.Listener
	rank.UrgentSource
	staging.Files
} = (*Client)(nil)

func newClient(o ClientOptions) *Client {
	o.Started = time.Now()
	c := &Client{
		options:  o,
		stopping: make(chan struct{}), ordered: make(chan struct{}), cancels: make(chan string),
		held: map[Lease]*holding{}, running: map[string]*holding{}, early: map[Lease]time.Time{},
	}
	c.alive, c.end = context.WithCancelCause(context.Background())
	go c.send()
	return c
}

// Dial joins the pool at HOST:PORT. ctx covers only the joining.
func Dial(ctx context.Context, address string, o ClientOptions) (*Client, error) {
	c := newClient(o)
	defer context.AfterFunc(ctx, func() { c.end(context.Cause(ctx)) })()
	l, err := c.start(address)
	if err != nil {
		return nil, c.cutOff(err)
	}
	context.AfterFunc(l.alive, func() { _ = c.cutOff(context.Cause(l.alive)) }) // alive keeps it
	return c, nil
}

// lasting reports whether the client's leases outlast its sessions.
func (c *Client) lasting() bool { return c.roamer != nil }

// start begins a session, once any earlier one has ended.
func (c *Client) start(address string) (*link, error) {
	c.fetching.Lock()
	c.mu.Lock()
	hello := &workerpb.Hello{Profile: encodeProfile(c.options.Profile), Resumed: c.link != nil,
		Held: c.heldLeases(), Orders: encodeOrders(c.orders)}
	c.mu.Unlock()
	c.fetching.Unlock()
	l, err := c.attend(address, hello)
	if err == nil {
		c.mu.Update(func() { c.link = l })
	}
	return l, err
}

// heldLeases needs the lock.
func (c *Client) heldLeases() []*workerpb.Lease {
	return convert.All(slices.Collect(maps.Keys(c.held)), encodeLease)
}

// await also ends with the client.
func (c *Client) await(ctx context.Context, ready func() bool) error {
	return c.mu.Await(ctx, c.alive, ready)
}

// call makes a call, in one session after another, until it succeeds or ctx or the client ends.
// Any failure ends its session: the next has the same leases, and perhaps a sounder server.
func (c *Client) call(ctx context.Context, do func(context.Context, *link) error) error {
	for ctx.Err() == nil {
		var l *link
		if err := c.await(ctx, func() bool { l = c.link; return l != nil && l.alive.Err() == nil }); err != nil {
			return err
		}
		within, cancel := context.WithCancel(l.alive)
		unhook := context.AfterFunc(ctx, cancel)
		err := do(within, l)
		unhook()
		cancel()
		if err == nil {
			return nil
		}
		if ctx.Err() == nil {
			_ = l.failed(err) // whoever watches the link takes it from here
		}
	}
	return ctx.Err()
}

// cutOff ends the client, unless it has ended, and returns why it did.
func (c *Client) cutOff(cause error) error {
	if !c.lasting() || !errors.Is(cause, ErrRefused) {
		cause = fmt.Errorf("%w: %w", ErrCutOff, cause)
	}
	c.end(cause)
	return context.Cause(c.alive)
}

func (c *Client) hear(notice *workerpb.Notice) {
	c.mu.Update(func() {
		c.obey(notice.GetOrders())
		c.revoke(convert.All(notice.GetCancels(), decodeLease))
	})
}

// obey needs the lock.
func (c *Client) obey(news *workerpb.Orders) {
	before := c.orders
	c.orders = before.And(decodeOrders(news))
	if c.orders.Stop && !before.Stop {
		close(c.stopping)
	}
	if c.orders.Any() && !before.Any() {
		close(c.ordered)
	}
}

func (c *Client) vitals() (v Vitals) {
	if c.lasting() {
		v = c.roamer.meter.read()
	}
	v.Usage = c.options.Usage()
	c.mu.Lock()
	defer c.mu.Unlock()
	v.Load = len(c.running)
	return v
}

// Cancels implements rank.Canceller. It also names the subtasks whose leases have been lost.
func (c *Client) Cancels() <-chan string { return c.cancels }

// Ordered is closed at the first order, which is before Fetch returns io.EOF on its account.
func (c *Client) Ordered() <-chan struct{} { return c.ordered }

// Orders returns the orders so far.
func (c *Client) Orders() feed.Orders {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.orders
}

// Stopping is closed when the server asks the worker to report what it holds and leave.
func (c *Client) Stopping() <-chan struct{} { return c.stopping }

// Alive ends with the client, and has the reason as its cause.
func (c *Client) Alive() context.Context { return c.alive }

// Close leaves. Subtasks that were fetched and not reported count as lost in a crash.
// A client from Join first takes a few seconds, if it must, to deliver its reports.
func (c *Client) Close() {
	if c.lasting() && c.alive.Err() == nil && c.Leave() != nil {
		c.roamer.log.Warn("leaving with results that no server has taken; their subtasks will run again")
	}
	c.end(nil)
}

// Leave delivers what was reported, or fails to, and has the server end the remaining leases now.
// Those of an answer to Fetch that never arrived then do not count as lost in a crash.
func (c *Client) Leave() error {
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	if err := c.Flush(ctx); err != nil {
		return err
	}
	c.mu.Lock()
	l, held := c.link, c.heldLeases()
	c.mu.Unlock()
	_, _ = l.Leave(ctx, &workerpb.LeaveRequest{Session: l.session, Held: held}) // else the leases end with the session, or expire
	return nil
}
