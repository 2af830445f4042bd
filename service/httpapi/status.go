package httpapi

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"time"

	"lockstep/internal/version"
	"lockstep/service/dispatch"
	"lockstep/service/pipeline"
)

const probeTimeout = 5 * time.Second

// CodeStarting is the code with which /readyz says that the local worker is on its way.
const CodeStarting = "starting"

// Status is the queues and the workers of all the servers on one database.
type Status struct {
	Version   string    `json:"version"`
	Time      time.Time `json:"time"` // by the server's clock, to compare with a worker's Seen
	Models    []string  `json:"models"`
	Pipelines []string  `json:"pipelines"`
	Queues    []Queue   `json:"queues"`
	Workers   []Worker  `json:"workers"`
}

// Queue counts the unfinished subtasks of a stage at one priority, or of a model in one batch.
type Queue struct {
	Runner   pipeline.Runner `json:"runner"`
	Pipeline string          `json:"pipeline,omitempty"`
	Stage    string          `json:"stage"`
	Batch    string          `json:"batch,omitempty"`
	Priority int             `json:"priority"`
	Waiting  int             `json:"waiting"` // for earlier stages
	Queued   int             `json:"queued"`
	Running  int             `json:"running"`
	Workers  int             `json:"workers"`          // that can take its work
	Reason   string          `json:"reason,omitempty"` // why no worker of its model can
}

// Worker is a member of the fleet.
type Worker struct {
	dispatch.Worker
	State string `json:"state"`
}

func (a *api) status(_ http.ResponseWriter, r *http.Request) (any, error) {
	workers, err := a.workers(r.Context(), 0)
	if err != nil {
		return nil, err
	}
	queues, err := a.Store.Queues(r.Context())
	s := Status{ // an empty list is [], not null
		Version: version.Version, Time: time.Now(), Queues: []Queue{}, Workers: []Worker{},
		Models: append([]string{}, a.catalog(workers).Names...), Pipelines: append([]string{}, slices.Sorted(maps.Keys(a.Pipelines))...),
	}
	for _, w := range workers {
		s.Workers = append(s.Workers, Worker{Worker: w, State: w.State()})
	}
	for _, q := range queues {
		queue := Queue{
			Runner: q.Runner, Pipeline: q.Pipeline, Stage: q.Stage, Batch: q.Batch, Priority: q.Priority,
			Waiting: q.Waiting, Queued: q.Queued, Running: q.Running, Reason: dispatch.WhyStuck(q, workers),
		}
		for _, w := range workers {
			if w.Takes(q) {
				queue.Workers++
			}
		}
		s.Queues = append(s.Queues, queue)
	}
	return s, err
}

func (a *api) metrics(w http.ResponseWriter, r *http.Request) (any, error) {
	a.Metrics.ServeHTTP(w, r)
	return nil, nil
}

func (*api) health(http.ResponseWriter, *http.Request) (any, error) {
	return map[string]string{"status": "ok"}, nil
}

// ready tells anyone, so it names nothing.
func (a *api) ready(w http.ResponseWriter, r *http.Request) (any, error) {
	select {
	case <-a.Stopping:
		return nil, ErrStopping
	default:
	}
	if _, starting := a.Starting(); starting {
		return nil, refuse(http.StatusServiceUnavailable, CodeStarting, "", "the local worker is starting")
	}
	// Probes that come together share one answer, so that a flood of them takes little of the database.
	_, err, _ := a.probes.Do("", func() (any, error) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), probeTimeout)
		defer cancel()
		return nil, a.Fleet.Ping(ctx)
	})
	if err != nil {
		return nil, refuse(http.StatusServiceUnavailable, "storage_failed", "", "the database or the data store does not answer, or cannot store; the server's log says why")
	}
	return a.health(w, r)
}
