package job

import (
	"context"
	"fmt"
	"net"
	"time"

	"lockstep/job/pool"
	"lockstep/rank"
	"lockstep/source/feed"
	"lockstep/source/worker"
)

const (
	// gatherTimeout is how long the first replica to load waits for the others, so that a small input is shared.
	gatherTimeout = 5 * time.Second
	// reportGrace is how long the other replicas have to report when the job stops.
	reportGrace = 500 * time.Millisecond
)

// share offers a source to the other replicas, and returns this one's view of it. The
// server lasts as long as the process, which is how guests know that a verdict may still come.
func (o *batchOwner) share(ctx context.Context, source rank.Source) (rank.Source, error) {
	l, err := net.Listen("tcp", net.JoinHostPort(o.Agent.Host(), "0"))
	if err != nil {
		return nil, fmt.Errorf("listen for the other replicas: %w", err)
	}
	o.pool = pool.New(source, pool.Options{Workers: o.replicas(), Gather: gatherTimeout, Key: o.description.Key})
	context.AfterFunc(o.ctx, o.pool.Stop)
	worker.ServeTLS(l, o.pool, worker.ServerOptions{TLS: o.Agent.Key().ServerTLS(), Patience: o.Patience, Silent: func(w feed.Profile) { o.blameSilence(w.Rank) }})
	return o.pool.Join(o.profile()), poolKey.put(ctx, o.Agent, l.Addr().String())
}

// profile describes the replica that this rank leads, once it is loaded.
func (m *member) profile() feed.Profile {
	i := m.instance.Load()
	return feed.Profile{Rank: m.Rank, Slots: i.Slots, Capacity: i.Runner.Capacity()}
}

// poolGuest is the supply of a Batch.
type poolGuest struct {
	*member
	client *worker.Client // if it leads a replica, once that is loaded
}

// open joins the owner's pool, and ties the replica to that session.
func (g *poolGuest) open(ctx context.Context, relieve func()) (rank.Source, error) {
	defer relieve()
	address, err := poolKey.await(ctx, g.Agent)
	if err != nil {
		return nil, err
	}
	c, err := worker.Dial(ctx, address, worker.ClientOptions{
		Profile: g.profile(), TLS: g.Agent.Key().ClientTLS(), Patience: g.Patience,
		Usage: g.usage,
	})
	if err != nil {
		return nil, err
	}
	g.client = c
	go func() {
		select {
		case <-c.Stopping():
			g.halt(errOver)
		case <-c.Alive().Done():
			g.halt(context.Cause(c.Alive()))
		}
	}()
	return c, nil
}

// leave tells the pool of an interruption, which it would otherwise take for a crash if nothing unfinished was reported.
func (g *poolGuest) leave(err error) error {
	if g.client != nil && bySignal(err) {
		_ = g.client.Leave() // a failure to report is in err already
	}
	return err
}

func (g *poolGuest) ownerIsStopping() bool {
	return g.client != nil && g.client.Alive().Err() == nil && closed(g.client.Stopping())
}
