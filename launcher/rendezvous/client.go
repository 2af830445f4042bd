// Package rendezvous is a rank's line to the coordinator of its job: a store in
// which ranks leave word for each other, and the notices that steer restarts.
//
// The launcher gives the line to ranks that it starts with Config.Native. A call
// fails if the coordinator is gone or the job has lost a host; the rank's agent
// then stops the rank, and names the cause.
package rendezvous

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"sync"
	"time"

	"lockstep/internal/auth"
	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
	"lockstep/launcher/stopsignal"
)

// ErrNoAgent says that this process was not started as a rank by an agent.
var ErrNoAgent = errors.New("this process is not a rank of a Lockstep agent")

var errHostLost = errors.New("the job has lost a host")

const (
	// progressEvery is the least time between two reports of progress.
	progressEvery = time.Second
	// noticeTimeout bounds a notice. A coordinator that is silent for longer counts as lost.
	noticeTimeout = 8 * time.Second
	// blameTimeout is shorter, because the peer that is out of reach is often on the coordinator's host.
	blameTimeout = 2 * time.Second
)

// Client is safe for concurrent use.
type Client struct {
	ticket meeting.Ticket
	key    *auth.Key
	conn   *meeting.Conn
	calls  wire.CoordinatorClient
	lost   chan struct{}

	mu       sync.Mutex
	reported time.Time
}

// IsRank says whether an agent started this process as a rank.
func IsRank() bool { return os.Getenv(meeting.TicketVar) != "" }

// Dial finds the coordinator in the environment. The first call connects.
func Dial() (*Client, error) {
	ticket, ok, err := meeting.OwnTicket()
	if err != nil {
		return nil, err
	} else if !ok {
		return nil, ErrNoAgent
	}
	c := &Client{ticket: ticket, lost: make(chan struct{})}
	if c.key, err = ticket.Key(); err != nil {
		return nil, err
	}
	if c.conn, err = meeting.Dial(ticket.Address, c.key); err != nil {
		return nil, err
	}
	c.calls = wire.NewCoordinatorClient(c.conn)
	loss := make(chan os.Signal, 1)
	signal.Notify(loss, stopsignal.HostLost)
	go func() {
		<-loss
		close(c.lost)
		_ = c.conn.Close() // which ends every call
	}()
	return c, nil
}

// HostLost is closed once the job has lost a host. The job is then over, and a rank
// should wait for nothing from another host. All calls fail from then on.
func (c *Client) HostLost() <-chan struct{} { return c.lost }

// Close ends the connection. A rank that is about to exit need not call it.
func (c *Client) Close() error { return c.conn.Close() }

// Key is for the ranks' own connections. A job on one host has one of its own, and needs no token.
func (c *Client) Key() *auth.Key { return c.key }

// Host is an address of this host that the other ranks reach. It is loopback if the job has one host.
func (c *Client) Host() string { return c.ticket.Host }

// Attempt is how often this rank's replica has been started before.
func (c *Client) Attempt() int { return c.ticket.Attempt }

// Put sets a key, or replaces its value. Keys live until the whole world restarts.
func (c *Client) Put(ctx context.Context, key string, value []byte) error {
	_, err := c.calls.Put(ctx, &wire.Entry{Key: key, Value: value})
	return c.explain(ctx, err)
}

// Get waits until a key is set.
func (c *Client) Get(ctx context.Context, key string) ([]byte, error) {
	entry, err := c.calls.Get(ctx, &wire.Entry{Key: key})
	return entry.GetValue(), c.explain(ctx, err)
}

// Keep records a value for as long as the job lasts, through all its restarts.
func (c *Client) Keep(ctx context.Context, name string, value []byte) error {
	return c.Put(ctx, meeting.MarkPrefix+name, value)
}

// Kept returns what Keep was last given under that name. It does not wait for it.
func (c *Client) Kept(ctx context.Context, name string) ([]byte, error) {
	return c.Get(ctx, meeting.MarkPrefix+name)
}

// Mark records, as Keep does, that something was done.
func (c *Client) Mark(ctx context.Context, name string) error { return c.Keep(ctx, name, []byte{1}) }

// Marked reports whether Mark was called with that name.
func (c *Client) Marked(ctx context.Context, name string) (bool, error) {
	value, err := c.Kept(ctx, name)
	return len(value) > 0, err
}

// SetReplicaSize splits the world into replicas of size consecutive ranks, until
// it all restarts. A failure outside the last replica then restarts only its own.
// Any number of ranks may call it, with the same size.
func (c *Client) SetReplicaSize(ctx context.Context, size int) error {
	return c.tell(ctx, &wire.Notice{Kind: &wire.Notice_ReplicaSize{ReplicaSize: int32(size)}})
}

// Progress refills every replica's count of restarts. A process's first call waits
// for the coordinator, so that it counts even if a crash follows. The others do not block.
func (c *Client) Progress() {
	c.mu.Lock()
	first, due := c.reported.IsZero(), time.Since(c.reported) >= progressEvery
	if due {
		c.reported = time.Now()
	}
	c.mu.Unlock()
	if first {
		c.reportProgress()
	} else if due {
		go c.reportProgress()
	}
}

func (c *Client) reportProgress() {
	_ = c.tell(context.Background(), &wire.Notice{Kind: &wire.Notice_Progress{Progress: &wire.Empty{}}}) // the agent names a lost coordinator
}

// Blame says that a peer is frozen or out of reach. It is killed, and named as the
// first cause with the reason, unless it turns out to have ended by itself.
func (c *Client) Blame(ctx context.Context, worldRank int, reason string) error {
	ctx, cancel := context.WithTimeout(ctx, blameTimeout)
	defer cancel()
	return c.tell(ctx, &wire.Notice{Kind: &wire.Notice_Blame{Blame: &wire.Blame{Rank: int32(worldRank), Reason: strings.ToValidUTF8(reason, "?")}}})
}

// GiveUp says that no restart would mend the failure with which the caller is about to exit.
func (c *Client) GiveUp(ctx context.Context) error {
	return c.tell(ctx, &wire.Notice{Kind: &wire.Notice_GiveUp{GiveUp: &wire.Empty{}}})
}

// Renew has all ranks start again once they have ended, at once and without using
// up a restart, unless a signal or the loss of a host ends the job. It overrides GiveUp.
func (c *Client) Renew(ctx context.Context) error {
	return c.tell(ctx, &wire.Notice{Kind: &wire.Notice_Renew{Renew: &wire.Empty{}}})
}

func (c *Client) tell(ctx context.Context, n *wire.Notice) error {
	ctx, cancel := context.WithTimeout(ctx, noticeTimeout)
	defer cancel()
	n.Rank, n.Attempt = int32(c.ticket.Rank), int32(c.ticket.Attempt)
	_, err := c.calls.Tell(ctx, n)
	return c.explain(ctx, err)
}

// explain keeps the identity of a context's error, which gRPC loses.
func (c *Client) explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		<-ctx.Done() // the coordinator's copy of the deadline may pass first
	}
	err = c.conn.Explain(err)
	select {
	case <-c.lost:
		err = errHostLost
	default:
	}
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	return fmt.Errorf("call the job's coordinator: %w", err)
}
