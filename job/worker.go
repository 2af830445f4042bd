package job

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"lockstep/rank"
	"lockstep/source/feed"
)

// Worker is a job that works for a server, until that or a signal ends it.
type Worker struct {
	Feed     feed.Feed
	Name     string        // by which the server knows it; one is made up if it is empty
	IdleExit time.Duration // for which no replica may have had work; 0 is for ever
	Grace    time.Duration // for work in hand after a signal
	Scratch  string        // an existing folder, in which each lead makes its own
}

// The keys by which an order that one lead hears reaches all ranks.
const (
	drainKey key[bool] = "worker/drain"
	stopKey  key[bool] = "worker/stop"
)

// idleKey says whether a lead has been without work for IdleExit.
func idleKey(lead int) key[bool] { return key[bool](fmt.Sprint("worker/idle/", lead)) }

// leftKey says that a guest has reported all that it ever will.
func leftKey(rank int) key[bool] { return key[bool](fmt.Sprint("worker/left/", rank)) }

// What a worker keeps through restarts and reloads.
const (
	keptName    = "worker/name"
	keptLeaving = "worker/leaving" // why it is to exit
	keptNext    = "worker/next"    // the model that it is to load
	keptUnfit   = "worker/unfit"   // the models that cannot run here, with the reasons, as JSON
)

// working is what the ranks of a Worker have in common.
type working struct {
	*member
	worker Worker

	fetching     context.Context // ends when the replica is to take no more work
	stopFetching context.CancelFunc
	graceEnds    atomic.Pointer[time.Time] // once it is signalled
	stoppedAt    atomic.Pointer[time.Time] // once the whole worker is stopping
	source       atomic.Pointer[fed]       // of a lead, once it has joined
}

// Run does this rank's part and returns its exit code. Ending ctx starts the
// grace. The process must then exit: a device op may still be running.
func (k Worker) Run(ctx context.Context, world World, o Options) int {
	w := &working{member: newMember(ctx, world, o), worker: k}
	defer w.halt(nil)
	w.fetching, w.stopFetching = context.WithCancel(context.Background())
	defer w.stopFetching()
	defer context.AfterFunc(ctx, func() { w.onSignal(rank.Interruption(ctx)) })()
	go func() {
		if _, err := drainKey.await(w.ctx, w.Agent); err == nil {
			w.stopFetching()
		}
	}()
	go func() {
		// A follower hears it from its lead, which must not take it for a signal.
		if _, err := stopKey.await(w.ctx, w.Agent); err == nil && !w.follows.Load() {
			w.stoppedAt.Store(new(time.Now()))
			w.halt(errOver)
		}
	}()
	if !w.owns() {
		return (&guest{member: w.member, supply: w}).run()
	}
	own := &workerOwner{owner: owner{member: w.member}, w: w}
	return own.run(own.work, own.verdict)
}

// onSignal affects this replica alone, since the launcher also signals the survivors of a crash.
func (w *working) onSignal(cause error) {
	w.graceEnds.Store(new(time.Now().Add(w.worker.Grace)))
	source := w.source.Load()
	if w.worker.Grace == 0 || source == nil && !w.follows.Load() {
		w.halt(cause)
		return
	}
	w.stopFetching()
	if source != nil {
		w.Log.Info("signalled; finishing the work in hand", "subtasks", source.held.Load(), "grace", w.worker.Grace.String())
	}
	time.AfterFunc(w.worker.Grace, func() { w.halt(cause) })
}

// assignable says whether the server chooses the model.
func (w *working) assignable() bool { return w.Model == "" && w.Engine.NeedsModel() }

// obey passes orders to all ranks. why is what the log will give for an exit.
func (w *working) obey(orders feed.Orders, why string) {
	name, value, wake := keptLeaving, why, drainKey
	switch {
	case orders.Stop:
		wake = stopKey
	case orders.Drain:
	case !w.assignable():
		w.Log.Warn("the server asks for another model, which a worker that was given its own does not load", "model", orders.Model)
		return
	default:
		name, value = keptNext, orders.Model
	}
	w.tell(func(ctx context.Context) error { return w.Agent.Keep(ctx, name, []byte(value)) })
	w.tell(func(ctx context.Context) error { return wake.put(ctx, w.Agent, true) })
}

func (w *working) obeyServer(orders feed.Orders) {
	if orders.Stop {
		w.obey(orders, "the server stopped it")
	} else {
		w.obey(orders, "the server drained it")
	}
}

// leave implements supply.
func (w *working) leave(err error) error {
	if source := w.source.Load(); source != nil {
		if closeErr := source.close(); closeErr != nil {
			w.Log.Warn("the server may lack this worker's last reports, and will then run those subtasks again", "cause", closeErr)
		}
	}
	if leavesForGood(err) {
		w.tell(func(ctx context.Context) error { return leftKey(w.Rank).put(ctx, w.Agent, true) })
	}
	return err
}

// ownerIsStopping implements supply.
func (w *working) ownerIsStopping() bool {
	at := w.stoppedAt.Load()
	return at != nil && time.Since(*at) < 2*leaveGrace
}
