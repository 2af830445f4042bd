package job

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	"lockstep/internal/permanent"
	"lockstep/rank"
	"lockstep/source/feed"
)

// leaveGrace is how long the other replicas have to report once the worker stops.
const leaveGrace = 15 * time.Second

// workerOwner is the owner of a Worker.
type workerOwner struct {
	owner
	w        *working
	assigned string // the model that the server chose
}

func (o *workerOwner) work() error {
	if why, err := o.Agent.Kept(o.ctx, keptLeaving); err != nil || len(why) > 0 {
		return err // a rank failed while the worker was on its way out
	}
	if err := o.gather(); err != nil {
		return err
	}
	if err := o.name(); err != nil {
		return err
	}
	if o.w.assignable() {
		if err := o.assign(); err != nil || o.assigned == "" {
			return err
		}
	}
	model := cmp.Or(o.Model, o.assigned)
	loading, loaded := context.WithCancel(o.ctx)
	defer loaded()
	go o.watchLoad(loading)
	if err := o.agree(model); err != nil {
		return err
	}
	o.plan.Settings = o.description.Settings
	if o.w.worker.IdleExit > 0 {
		go o.exitWhenIdle()
	}
	open := func(ctx context.Context) (rank.Source, error) {
		loaded()
		return o.w.open(ctx, nil)
	}
	err := o.explain(o.start(open, "worker", o.plan.Worker, "model", cmp.Or(model, o.Name)))
	if stopsOtherReplicas(err, closed(o.signalled)) {
		// The other replicas end with this one, and should hand their subtasks back first.
		o.tell(func(ctx context.Context) error { return stopKey.put(ctx, o.Agent, true) })
		o.halt(err)
	}
	err = o.w.leave(err)
	o.awaitReplicas()
	if cause := context.Cause(o.ctx); err == nil && permanent.Is(cause) {
		return cause
	}
	return err
}

func (o *workerOwner) watchLoad(ctx context.Context) {
	watcher, ok := o.w.worker.Feed.(feed.LoadWatcher)
	if !ok {
		return
	}
	if order, err := watcher.WatchLoad(ctx); order.Any() {
		o.w.obeyServer(order)
	} else if err != nil && ctx.Err() == nil {
		o.giveUpIf(err)
		o.halt(err)
	}
}

// name gives the worker the name that it had before, or a new one.
func (o *workerOwner) name() error {
	kept, err := o.Agent.Kept(o.ctx, keptName)
	if err != nil {
		return err
	}
	o.plan.Worker = cmp.Or(o.w.worker.Name, string(kept), feed.NewID())
	return o.Agent.Keep(o.ctx, keptName, []byte(o.plan.Worker))
}

// assign sets the model that an order has asked for, or else asks the server. It sets none if the worker is to exit.
func (o *workerOwner) assign() error {
	next, err := o.Agent.Kept(o.ctx, keptNext)
	if err != nil {
		return err
	}
	offer, err := o.w.offer(o.ctx, 0, o.Size)
	if err != nil {
		return err
	}
	order := feed.Orders{Model: string(next)}
	if len(next) == 0 {
		o.Log.Info("waiting for the server to choose a model", "worker", offer.ID)
		ctx, cancel := o.ctx, func() {}
		if idle := o.w.worker.IdleExit; idle > 0 {
			ctx, cancel = context.WithTimeout(ctx, idle)
		}
		defer cancel()
		if order, err = o.w.worker.Feed.Assign(ctx, offer); err != nil && ctx.Err() != nil && o.ctx.Err() == nil {
			o.exitIdle()
			return nil
		} else if err != nil {
			return cmp.Or(o.ctx.Err(), err)
		}
	}
	if order.Exit() {
		o.w.obeyServer(order)
		return nil
	}
	unfit, err := o.w.unfit(o.ctx)
	if err != nil {
		return err
	}
	if why, tried := unfit[order.Model]; tried {
		return permanentFailure(fmt.Sprintf("the server asks again for %s, which cannot run here: %s", order.Model, why))
	}
	o.assigned = order.Model
	return o.Agent.Keep(o.ctx, keptNext, nil)
}

func (w *working) unfit(ctx context.Context) (map[string]string, error) {
	unfit := map[string]string{}
	text, err := w.Agent.Kept(ctx, keptUnfit)
	if err == nil && len(text) > 0 {
		err = json.Unmarshal(text, &unfit)
	}
	return unfit, err
}

// leads lists the last rank of each replica.
func (o *workerOwner) leads(yield func(int) bool) {
	for lead := o.plan.ReplicaSize - 1; lead < o.Size && yield(lead); lead += o.plan.ReplicaSize {
	}
}

// exitWhenIdle waits for all replicas to be idle at once. One that left alone would give nothing back.
func (o *workerOwner) exitWhenIdle() {
	for tick := time.Tick(o.w.idleBeat()); o.w.fetching.Err() == nil; <-tick {
		all := true
		for lead := range o.leads {
			idle, err := idleKey(lead).await(o.ctx, o.Agent)
			if err != nil {
				return
			}
			all = all && idle
		}
		if all && o.w.fetching.Err() == nil {
			o.exitIdle()
			return
		}
	}
}

func (o *workerOwner) exitIdle() {
	o.w.obey(feed.Orders{Drain: true}, fmt.Sprint("it has had no work for ", o.w.worker.IdleExit))
}

// awaitReplicas waits for the other leads to leave the server, but not for long once they have been told to.
func (o *workerOwner) awaitReplicas() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer context.AfterFunc(o.ctx, func() {
		wait := leaveGrace
		if end := o.w.graceEnds.Load(); end != nil {
			wait += max(time.Until(*end), 0)
		}
		time.AfterFunc(wait, cancel)
	})()
	for lead := range o.leads {
		if lead != o.Rank {
			_, _ = leftKey(lead).await(ctx, o.Agent) // the launcher ends one that is late
		}
	}
}

// verdict tells the user why the ranks end, and returns their exit code. It may ask for new ones.
func (o *workerOwner) verdict(err error) int {
	ctx, cancel := context.WithTimeout(context.Background(), lastWordTimeout)
	defer cancel()
	switch endOfWorker(err, closed(o.signalled), o.assigned != "") {
	case endInterrupted:
		o.Log.Warn("the worker exits, since it was interrupted")
		return ExitInterrupted
	case endFailed:
		o.Log.Error(err.Error())
		return failureCode(err)
	case endRejectModel:
		o.Log.Error(fmt.Sprintf("%s cannot run here, so the server will be asked for another model: %v", o.assigned, err))
		err = o.reject(ctx, err.Error())
	case endExitOrReload:
		err = o.exitOrReload(ctx)
	}
	if err != nil {
		o.Log.Error(err.Error())
		return ExitError
	}
	return ExitOK
}

// reject adds the assigned model to those that are unfit, and starts again.
func (o *workerOwner) reject(ctx context.Context, why string) error {
	unfit, err := o.w.unfit(ctx)
	if err != nil {
		return err
	}
	unfit[o.assigned] = why
	text, _ := json.Marshal(unfit) // only strings are in it
	return cmp.Or(o.Agent.Keep(ctx, keptUnfit, text), o.Agent.Renew(ctx))
}

func (o *workerOwner) exitOrReload(ctx context.Context) error {
	why, err := o.Agent.Kept(ctx, keptLeaving)
	if err != nil {
		return err
	}
	if len(why) > 0 {
		o.Log.Info("the worker exits, since " + string(why))
		return nil
	}
	o.Log.Info("starting new ranks, since the server asks for another model")
	return o.Agent.Renew(ctx)
}
