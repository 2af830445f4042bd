package server

import (
	"context"
	"maps"
	"net/http"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"lockstep/observe/metrics"
	"lockstep/service/dispatch"
	"lockstep/service/pipeline"
	"lockstep/service/store"
)

// scrapePatience is how long a scrape waits for the database.
const scrapePatience = 5 * time.Second

// stageName labels a stage. A plain request, whatever its model, has no pipeline.
type stageName struct{ pipeline, stage string }

// meters counts what one server does. Its gauges are read from the store, and so cover all the servers on it.
type meters struct {
	state          *store.Store
	stages         []stageName // that are shown even when empty
	queued, leased *prometheus.HistogramVec
	stop           func()

	mu    sync.Mutex
	ended map[string]int64 // tasks, by status
	heard int64            // tasks that have ended, on any server
}

func newMeters(state *store.Store, pipelines map[string]*pipeline.Pipeline) *meters {
	histogram := func(name, help string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: metrics.Buckets[:]}, []string{"pipeline", "stage"})
	}
	m := &meters{
		state: state, stages: []stageName{{"", pipeline.Single(pipeline.Model("")).Stages[0].Name}},
		queued: histogram("lockstep_stage_queue_seconds", "Time of a subtask from being ready to its lease."),
		leased: histogram("lockstep_stage_run_seconds", "Time of a subtask from its lease to its report."),
		ended:  map[string]int64{string(store.Succeeded): 0, string(store.Failed): 0, string(store.Cancelled): 0},
	}
	for _, p := range pipelines {
		for _, stage := range p.Stages {
			m.stages = append(m.stages, stageName{p.Name, stage.Name})
		}
	}
	for _, s := range m.stages {
		m.queued.WithLabelValues(s.pipeline, s.stage)
		m.leased.WithLabelValues(s.pipeline, s.stage)
	}
	m.stop = state.Watch(m.count)
	return m
}

// count leaves another server's commits to that one, so that the counters of all add up.
func (m *meters) count(c store.Changes) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.heard += int64(len(c.Ended))
	if !c.Local {
		return
	}
	m.ended[string(store.Cancelled)] += int64(c.CancelledLines)
	for _, e := range c.Ended {
		m.ended[string(e.Status)]++
	}
}

func (m *meters) reported(l store.Lease, leased time.Time) {
	m.queued.WithLabelValues(l.Pipeline, l.Stage).Observe(max(leased.Sub(l.Queued), 0).Seconds())
	m.leased.WithLabelValues(l.Pipeline, l.Stage).Observe(time.Since(leased).Seconds())
}

// handler adds the ranks of the local worker, if there is one.
func (m *meters) handler(fleet *dispatch.Dispatcher, local *Local) http.Handler {
	return metrics.Handler(m.queued, m.leased, metrics.Collector(func(s metrics.Sink) {
		up := 0.0
		if m.collectStore(s, fleet) == nil {
			up = 1
		}
		s.Put("store_up", "Whether the database answered this scrape, and both it and the data store can store.", up)
		c := fleet.Counts()
		s.Put("leases_granted_total", "Leases that this server has given.", float64(c.Leased))
		s.Put("leases_revoked_total", "Leases of its workers that were cancelled, timed out or lost.", float64(c.Revoked))
		s.Put("results_stale_total", "Results that came after their lease had ended, and were dropped.", float64(c.Stale))
		s.Put("worker_sessions_total", "Times that a worker has attached to this server.", float64(c.Sessions))
		if local != nil && local.Ranks != nil {
			local.Ranks().Collect(s, false)
		}
	}))
}

func (m *meters) collectStore(s metrics.Sink, fleet *dispatch.Dispatcher) error {
	ctx, cancel := context.WithTimeout(context.Background(), scrapePatience)
	defer cancel()
	queues, err := m.state.Queues(ctx)
	if err != nil {
		return err
	}
	workers, err := fleet.Workers(ctx)
	if err != nil {
		return err
	}

	depths := map[stageName]store.Queue{}
	for _, name := range m.stages {
		depths[name] = store.Queue{}
	}
	var running, waiting int64
	for _, q := range queues {
		name := stageName{q.Pipeline, q.Stage}
		depths[name] = store.Queue{Queued: depths[name].Queued + q.Queued, Running: depths[name].Running + q.Running}
		running, waiting = running+int64(q.Running), waiting+int64(q.Queued)
	}
	for name, q := range depths {
		s := s.With("pipeline", name.pipeline).With("stage", name.stage)
		s.Put("queue_depth", "Subtasks that are ready, and have no worker.", float64(q.Queued))
		s.Put("leases", "Subtasks that workers hold.", float64(q.Running))
	}
	m.mu.Lock()
	ended, progress := maps.Clone(m.ended), m.heard
	m.mu.Unlock()
	s.Requests(ended, running, waiting)

	states := map[string]float64{"idle": 0, "busy": 0}
	for _, w := range workers {
		states[w.State()]++
		progress += w.Pace.Results + w.PromptTokens + w.OutputTokens
	}
	s.Put("fleet_progress", "A number that changes whenever the work of any server on the database advances.", float64(progress))
	for state, n := range states {
		s.With("state", state).Put("workers", "Replicas in the fleet.", n)
	}
	return fleet.Ping(ctx)
}
