package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/source/feed"
)

const (
	// reportPatience is how long a replica that has failed or been stopped waits for a Report.
	reportPatience = 5 * time.Second
	// quietProof is how long a replica must last without work for that to refill its restarts.
	quietProof = time.Minute
)

// open implements supply. The owner goes on watching the rank's pulse, since a server restarts nobody.
func (w *working) open(ctx context.Context, _ func()) (rank.Source, error) {
	offer, err := w.offer(ctx, w.first, w.g.Size())
	if err != nil {
		return nil, err
	}
	w.describeReplica(&offer)
	// What an earlier attempt left there belongs to leases that have ended.
	offer.Scratch = filepath.Join(w.worker.Scratch, fmt.Sprint("rank-", w.Rank))
	if err := errors.Join(os.RemoveAll(offer.Scratch), os.Mkdir(offer.Scratch, 0o700)); err != nil {
		return nil, fmt.Errorf("make a folder for subtasks' files: %w", err)
	}

	if slices.Max(w.g.Hosts()) > 0 && !w.Engine.NeedsModel() {
		w.Log.Warn("this replica spans hosts, so subtasks with files need --scratch-dir on storage that they all share", "scratch", offer.Scratch)
	}

	joining, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(w.fetching, cancel)()
	session, err := w.worker.Feed.Join(joining, offer)
	if err != nil && ctx.Err() == nil && w.fetching.Err() != nil {
		return nothing{}, nil
	} else if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	f := &fed{Relay: rank.Relay{Source: session}, w: w, orders: session.Orders(), close: sync.OnceValue(session.Close), ended: make(chan struct{})}
	f.lastWork.Store(new(time.Now()))
	w.source.Store(f)
	w.Log.Info("ready for work", "worker", offer.Name(), "replica", w.replicaNumber(), "model", w.plan.Name)
	go f.listen()
	go f.watchIdle()
	go func() {
		<-w.g.Done()
		time.Sleep(reportPatience)
		_ = f.close() // leave gets the same error
	}()
	return f, nil
}

// replicaNumber counts from 0.
func (w *working) replicaNumber() int { return w.first / w.g.Size() }

// describeReplica adds to an offer what this lead's replica has loaded.
func (w *working) describeReplica(o *feed.Offer) {
	o.Replicas = w.replicas()
	if o.Replicas > 1 {
		o.ID = fmt.Sprint(o.ID, "/", w.replicaNumber())
	}
	instance := w.instance.Load()
	o.Slots = instance.Slots
	o.Capacity = instance.Runner.Capacity()
	if slices.Contains(w.plan.Capabilities, "handler") {
		o.Handler = w.plan.Name
		o.Capabilities = w.plan.Capabilities[1:] // the names that follow "handler"
		return
	}
	o.Model = w.plan.Name
	o.Capabilities = w.plan.Capabilities
	o.Fingerprint = fingerprint(w.plan.Digests)
	o.Settings = map[string]string{}
	for _, s := range slices.Concat(w.plan.Digests, w.plan.Settings) {
		o.Settings[s.Name] = s.Value
	}
}

// fingerprint is the digest of a model's files to which 0.1.0 pinned its batches. It must never change.
func fingerprint(digests []batchfile.Setting) string {
	if len(digests) == 0 {
		return ""
	}
	pairs := make([]string, len(digests))
	for i, s := range digests {
		pairs[i] = "{" + s.Name + " " + cmp.Or(s.Format1, s.Value) + "}"
	}
	return fmt.Sprintf("%016x", xxh3.HashString("["+strings.Join(pairs, " ")+"]"))
}

// offer describes n ranks from first, without their model.
func (w *working) offer(ctx context.Context, first, n int) (feed.Offer, error) {
	unfit, err := w.unfit(ctx)
	if err != nil {
		return feed.Offer{}, err
	}
	profile := feed.Profile{ID: w.plan.Worker, Ranks: n, Assignable: w.assignable(), Unfit: slices.Sorted(maps.Keys(unfit))}
	o := feed.Offer{Profile: profile, Usage: w.usage, Pace: w.Recorder.Pace}
	var near []string // the UUIDs of its GPUs on this host
	if load := w.Hardware.GPULoad; load != nil {
		o.GPULoad = func() (float64, int64) { return load(near) }
	}
	for r := first; r < first+n; r++ {
		s, err := helloKey(r).await(ctx, w.Agent)
		if err != nil {
			return o, err
		}
		part := w.plan.Layout[r]
		o.Devices = append(o.Devices, feed.NewDevice(w.Hardware.Kind, part.UUID, int64(part.DeviceMemory)))
		o.Memory += int64(part.DeviceMemory)
		o.Host = s.Hostname // the last rank is the lead, whose host stands for the replica
		if s.Host == w.host() {
			o.PIDs = append(o.PIDs, s.PID)
			near = append(near, part.UUID)
		}
	}
	return o, nil
}

// nothing is the source of a replica that was drained before it could join.
type nothing struct{}

func (nothing) Fetch(context.Context, int) ([]runner.Subtask, error) { return nil, io.EOF }
func (nothing) Report([]runner.Result) error                         { return nil }

// fed is a session as the rank loop sees it: one that ends when the worker is to take no more work.
type fed struct {
	rank.Relay
	w      *working
	orders <-chan feed.Orders
	ended  chan struct{} // gets a value when the session has no more work, and another once that is dealt with
	close  func() error

	held     atomic.Int64
	lastWork atomic.Pointer[time.Time]
}

func (f *fed) Fetch(ctx context.Context, limit int) ([]runner.Subtask, error) {
	subtasks, err := f.take(ctx, limit, f.Source.Fetch)
	if errors.Is(err, io.EOF) && f.w.fetching.Err() == nil {
		f.ended <- struct{}{}
		f.ended <- struct{}{}
	}
	return subtasks, err
}

func (f *fed) FetchUrgent(ctx context.Context, limit int) ([]runner.Subtask, error) {
	return f.take(ctx, limit, f.Relay.FetchUrgent)
}

func (f *fed) take(ctx context.Context, limit int, fetch fetcher) ([]runner.Subtask, error) {
	if f.w.fetching.Err() != nil {
		return nil, io.EOF
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(f.w.fetching, cancel)()
	subtasks, err := fetch(ctx, limit)
	f.held.Add(int64(len(subtasks)))
	if err != nil && f.w.fetching.Err() != nil {
		err = io.EOF
	}
	return subtasks, err
}

func (f *fed) Report(results []runner.Result) error {
	// Before the server hears of it, and sends the next subtask, which may be one that crashes the rank.
	if slices.ContainsFunc(results, ranToItsEnd) {
		f.w.Agent.Progress()
	}
	err := f.Source.Report(results)
	f.lastWork.Store(new(time.Now()))
	f.held.Add(-int64(len(results)))
	return err
}

func ranToItsEnd(r runner.Result) bool {
	return r.Failure == nil || !slices.Contains([]string{runner.CodeInterrupted, runner.CodeRankFailed, runner.CodeCancelled}, r.Failure.Code)
}

// listen obeys the server for as long as the process lasts.
func (f *fed) listen() {
	heard := false
	hear := func(order feed.Orders, open bool) {
		if !open {
			f.orders = nil
			return
		}
		f.w.obeyServer(order)
		heard = heard || order.Exit() || f.w.assignable()
	}
	for {
		select {
		case order, open := <-f.orders:
			hear(order, open)
		case <-f.ended:
			select {
			case order, open := <-f.orders:
				hear(order, open)
			default:
			}
			if !heard {
				hear(feed.Orders{Drain: true}, true)
			}
			<-f.ended
		}
	}
}

// idleBeat is how often idleness is looked at.
func (w *working) idleBeat() time.Duration {
	if w.worker.IdleExit == 0 {
		return quietProof / 4
	}
	return min(max(w.worker.IdleExit/8, 10*time.Millisecond), time.Second)
}

// watchIdle tells the owner whether this replica has been without work for long.
func (f *fed) watchIdle() {
	w := f.w
	for tick, told, first := time.Tick(w.idleBeat()), false, true; w.fetching.Err() == nil; first = false {
		var quiet time.Duration
		if f.held.Load() == 0 {
			quiet = time.Since(*f.lastWork.Load())
		}
		if quiet >= quietProof {
			w.Agent.Progress()
		}
		if idle := w.worker.IdleExit > 0 && quiet >= w.worker.IdleExit; first || idle != told {
			told = idle
			_ = idleKey(w.Rank).put(w.ctx, w.Agent, idle) // the agent names a lost coordinator
		}
		<-tick
	}
}
