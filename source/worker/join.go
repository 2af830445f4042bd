package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/hashicorp/go-hclog"

	"lockstep/internal/auth"
	"lockstep/internal/retry"
	"lockstep/runner"
	"lockstep/source/feed"
)

const (
	defaultOutage = 10 * time.Minute
	// greetingPatience is with a server that takes a connection and does not answer.
	greetingPatience = 5 * time.Second
	// farewell is the longest that Close takes.
	farewell = 10 * time.Second
	// The pause between tries stays well within the time for which a server keeps leases.
	firstPause, longestPause = 20 * time.Millisecond, time.Second
)

// JoinOptions configures the Client of a server.
type JoinOptions struct {
	feed.Profile          // ID and Host have defaults
	Servers      []string // the URLs of servers on one database, tried in turn
	Token        []byte
	Outage       time.Duration // for which it goes on trying; 0 for 10 minutes

	// These may be nil. Any goroutine calls them.
	Log   hclog.Logger
	Usage func() runner.Usage
	Pace  func() runner.Pace
	GPU   func() (percent float64, bytes int64)
	PIDs  func() []int // whose CPU and memory count; nil for this process
}

// roamer keeps a Client attached to one of its servers.
type roamer struct {
	addresses []string
	next      int
	outage    time.Duration
	pauses    *backoff.ExponentialBackOff
	log       hclog.Logger
	meter     meter
}

// Join waits for one of the servers, and attaches to it. ctx covers only the joining.
// The error wraps ErrRefused if the token or the profile is at fault.
func Join(ctx context.Context, o JoinOptions) (*Client, error) {
	r := &roamer{outage: cmp.Or(o.Outage, defaultOutage), log: cmp.Or(o.Log, hclog.NewNullLogger()), meter: meter{gpu: o.GPU, pace: o.Pace, pids: o.PIDs}}
	r.pauses = retry.Pauses(firstPause, longestPause)
	for _, server := range o.Servers {
		address, err := auth.Address(server)
		if err != nil {
			return nil, fmt.Errorf("%w: %w", ErrRefused, err)
		}
		r.addresses = append(r.addresses, address)
	}
	if len(r.addresses) == 0 {
		return nil, fmt.Errorf("%w: no server was named", ErrRefused)
	}
	host, _ := os.Hostname() // it is only shown
	o.ID, o.Host = cmp.Or(o.ID, feed.NewID()), cmp.Or(o.Host, host)
	if o.Usage == nil {
		o.Usage = func() runner.Usage { return runner.Usage{} }
	}

	c := newClient(ClientOptions{Profile: o.Profile, TLS: auth.ServiceTLS(o.Token), Patience: greetingPatience, Usage: o.Usage})
	c.roamer = r
	defer context.AfterFunc(ctx, func() { c.end(context.Cause(ctx)) })()
	l, err := c.seek(true)
	if err != nil {
		return nil, c.cutOff(err)
	}
	go func() { _ = c.cutOff(c.roam(l)) }() // alive keeps it
	return c, nil
}

// seek tries the servers in turn. Only at first is a stranger taken for a mistake:
// later it may hold the port just while the server is away, and it learns nothing.
func (c *Client) seek(first bool) (*link, error) {
	r := c.roamer
	for start, told := time.Now(), map[string]bool{}; ; {
		address := r.addresses[r.next%len(r.addresses)]
		r.next++
		l, err := c.start(address)
		switch {
		case err == nil, errors.Is(err, ErrRefused), c.alive.Err() != nil:
			return l, err
		case first && (errors.Is(err, auth.ErrToken) || errors.Is(err, auth.ErrStranger)):
			return nil, fmt.Errorf("%w: %w", ErrRefused, err)
		case time.Since(start) > r.outage:
			return nil, fmt.Errorf("no server has answered for %v: %w", r.outage, err)
		case !told[address]:
			told[address] = true
			r.log.Warn("cannot reach the server; will keep trying", "error", err, "for", r.outage)
		}
		c.pause()
	}
}

// roam replaces each session that ends, and returns why it cannot.
func (c *Client) roam(l *link) (err error) {
	r := c.roamer
	for {
		<-l.alive.Done()
		if err = context.Cause(l.alive); errors.Is(err, ErrRefused) || c.alive.Err() != nil {
			return err
		}
		r.log.Warn("lost the server; work in hand goes on", "server", l.address, "error", err)
		// A server that greets and then fails every call must not be called in a tight loop.
		if time.Since(l.born) > 2*longestPause {
			r.pauses.Reset()
		}
		c.pause()
		if l, err = c.seek(false); err != nil {
			return err
		}
		r.log.Info("attached again", "server", l.address)
	}
}

func (c *Client) pause() {
	select {
	case <-time.After(c.roamer.pauses.NextBackOff()):
	case <-c.alive.Done():
	}
}
