package httpapi

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"lockstep/service/dispatch"
)

// orphanWait is how long a request outlasts the last worker of its model, which may be only restarting.
const orphanWait = 10 * time.Second

// prospect is how near a model is to having a worker.
type prospect int

const (
	unserved prospect = iota
	leaving           // its workers finish what they hold, and take no more
	coming            // a worker is loading it, or may be told to
	served
)

func (a *api) prospect(workers []dispatch.Worker, model string) (best prospect) {
	if name, starting := a.Starting(); starting && name == model {
		best = coming
	}
	for _, w := range workers {
		switch staying := !w.Orders.Exit(); {
		case w.Model == model && !w.Orders.Any():
			return served
		case staying && w.Assignable && slices.Contains(a.Models, model) && !slices.Contains(w.Unfit, model):
			best = coming
		case w.Model == model:
			best = max(best, leaving)
		}
	}
	return best
}

// route gives the model for a request, or refuses it if no worker is in prospect. Only a fresh list of workers can refuse.
func (a *api) route(ctx context.Context, name string) (model string, err error) {
	for _, age := range []time.Duration{recent, 0} {
		var workers []dispatch.Worker
		if workers, err = a.workers(ctx, age); err != nil {
			return "", err
		}
		if model, err = a.chooseModel(workers, name); err != nil {
			continue
		}
		if a.prospect(workers, model) >= coming {
			return model, nil
		}
		err = noWorker(model)
	}
	return "", err
}

func noWorker(model string) error {
	return refuse(http.StatusServiceUnavailable, "no_worker", "model", "no worker serves the model %q; start one with `lockstep worker`", model)
}

// watch returns an error once a model has gone too long without a worker, or nil when ctx ends.
func (a *api) watch(ctx context.Context, model string) error {
	lastServed, ticks := time.Now(), time.Tick(min(recent, a.WorkerWait))
	for lastComing := lastServed; ; {
		select {
		case <-ticks:
		case <-ctx.Done():
			return nil
		}
		workers, err := a.workers(ctx, recent)
		switch p := a.prospect(workers, model); {
		case p == served || p == leaving:
			lastServed, lastComing = time.Now(), time.Now()
		case p == coming && time.Since(lastServed) > a.WorkerWait:
			return refuse(http.StatusServiceUnavailable, "model_loading", "model", "no worker has loaded the model %q after %v; try again later", model, a.WorkerWait)
		case p == coming:
			lastComing = time.Now()
		case time.Since(lastComing) > min(orphanWait, a.WorkerWait):
			return cmp.Or(err, noWorker(model))
		}
	}
}
