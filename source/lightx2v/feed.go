// Package lightx2v is the feed.Feed of a LightX2V deploy server.
//
// That server times a subtask from its fetch and never retries one. So a session holds
// few, pings each until its report is accepted, and leaves none unreported when it closes.
// Files bypass the server, in a folder or a bucket that both reach.
package lightx2v

import (
	"context"
	"errors"
	"strings"
	"time"

	"lockstep/internal/retry"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/staging"
)

// SecretVar is the environment variable that holds the server's key for workers.
const SecretVar = "WORKER_SECRET_KEY"

// Feed serves one of a server's queues.
type Feed struct {
	Server       string // its URL
	Secret       string
	Keys         [4]string // task, model, stage and worker
	MaxBatch     int       // most subtasks that a replica holds
	PollSeconds  int       // for which the server may keep a fetch waiting
	PingInterval time.Duration
	Data         Data
	Retry        retry.Policy
}

// Assign implements feed.Feed.
func (*Feed) Assign(context.Context, feed.Offer) (feed.Orders, error) {
	return feed.Orders{}, feed.Refused(errors.New("a LightX2V server assigns no model; give --model or --handler"))
}

// WatchLoad implements feed.LoadWatcher. It finds a fault in the data's place before a long load.
func (f *Feed) WatchLoad(ctx context.Context) (feed.Orders, error) {
	_, err := f.Data.open(ctx, f.Retry)
	return feed.Orders{}, err
}

// Join implements feed.Feed. The server first hears of a worker by its fetch.
func (f *Feed) Join(ctx context.Context, o feed.Offer) (feed.Session, error) {
	generates, err := o.Generates("a LightX2V server")
	if err != nil {
		return nil, err
	}
	data, err := f.Data.open(ctx, f.Retry)
	if err != nil {
		return nil, err
	}
	identity := strings.Replace(o.ID, "/", "-", 1)
	s := &session{queue: newQueue(f, identity)}
	s.moving, s.stopMoving = context.WithCancel(context.Background())
	if generates {
		s.Source = &completions{Relay: rank.Relay{Source: s.queue}, queue: s.queue, data: data, moving: s.moving}
	} else {
		s.Source = staging.New(s.moving, s.queue, files{data, s.queue}, o.Scratch)
	}
	return s, nil
}

// session is a queue whose subtasks have their files moved.
type session struct {
	rank.Relay
	queue      *queue
	moving     context.Context // files
	stopMoving context.CancelFunc
}

// Fetch lets ctx end only the poll. A subtask that has come cannot be handed back, so it still gets its inputs.
func (s *session) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	s.queue.polling = ctx
	return s.Source.Fetch(s.moving, limit)
}

func (*session) Orders() <-chan feed.Orders { return nil }

func (s *session) Close() error {
	s.stopMoving()
	s.queue.close()
	return nil
}
