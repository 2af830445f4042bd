package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/collective"
	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/model/checkpoint"
	"lockstep/model/hub"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/source/batchfile"
)

// tickGrace is how long a failed group waits for the op in hand before it leaves without it.
const tickGrace = 500 * time.Millisecond

// member is what the owner and the guests have in common.
type member struct {
	Options
	World
	hostname string
	paths    []batchfile.Setting // of a batch's input and output, absolute
	gpus     []placement.GPU     // that this rank sees

	ctx       context.Context // ends with the first reason to stop
	halt      context.CancelCauseFunc
	signalled <-chan struct{}
	gaveUp    sync.Once
	explained error // by explain, which must not renumber it again

	plan     plan
	first    int                               // rank of its replica
	g        collective.Group                  // its replica, once joined
	follows  atomic.Bool                       // it has joined one that another rank leads
	instance atomic.Pointer[workload.Instance] // once it is loaded
}

// opener gives a lead its source, once its replica is loaded.
type opener func(context.Context) (rank.Source, error)

func (m *member) owns() bool { return m.Rank == m.Size-1 }

func (m *member) replicas() int { return m.Size / m.plan.ReplicaSize }

func (m *member) host() int { return m.Rank - m.LocalRank }

// fetchesModel is true of one rank on each host, the owner among them.
func (m *member) fetchesModel() bool { return m.LocalRank == m.LocalSize-1 }

func (m *member) introduce() (err error) {
	if m.gpus, err = m.Hardware.GPUs(); err != nil {
		return permanentFailure(err.Error())
	}
	s, err := placement.OwnResources(m.Env, m.gpus)
	if err != nil {
		return err
	}
	return helloKey(m.Rank).put(m.ctx, m.Agent, hello{s, m.paths, m.Common, m.Hardware.Kernels, os.Getpid()})
}

// fetchModel finds or downloads the model for this host, and returns its folder.
// found is given the commit of a named model before its weights are fetched.
func (m *member) fetchModel(c choice, found func(commit string) error) (workload.Folder, error) {
	if !m.Engine.NeedsModel() {
		return workload.Folder{}, found("")
	}
	update, stop := m.Display.Downloads(m.Log)
	defer stop()
	f := workload.Folder{Ranks: max(m.ReplicaSize, 1)}
	options := hub.Options{
		Revision: c.Revision, Progress: update, Log: m.Log,
		Check: func(dir string) error {
			f.Dir = dir
			if err := m.Engine.Check(f); err != nil {
				return err
			}
			if dir == c.Model {
				return found("")
			}
			return found(filepath.Base(dir))
		},
		CheckHeaders: func(_ string, headers *checkpoint.Checkpoint) error { return m.Engine.CheckTensors(f, headers) },
	}
	var err error
	if f.Tokenizer, err = hub.ResolveTokenizer(m.ctx, m.Tokenizer, options); err == nil {
		f.Dir, err = hub.Resolve(m.ctx, c.Model, options)
	}
	if err != nil {
		if m.ctx.Err() == nil && !isPermanent(err) {
			err = permanentFailure(err.Error()) // the hub has retried what was worth it
		}
		return f, err
	}
	f.Dir, err = filepath.Abs(f.Dir)
	return f, err
}

// describe posts what this host has in f. inspect may look at the workload too.
func (m *member) describe(f workload.Folder, inspect func(workload.Workload)) (workload.Description, error) {
	f.Ranks = 1
	w, err := m.Engine.Open(f)
	if err != nil {
		return workload.Description{}, err
	}
	inspect(w)
	d, err := w.Describe(m.ctx)
	if err := cmp.Or(err, w.Close()); err != nil {
		return d, err
	}
	return d, modelKey(m.host()).put(m.ctx, m.Agent, localModel{f, d.Digests})
}

// join forms this rank's replica, as the plan says, and ties it to m.ctx.
func (m *member) join() error {
	size := m.plan.ReplicaSize
	m.first = m.Rank - m.Rank%size
	cfg := m.Group
	cfg.Job, cfg.Rank, cfg.Size = fmt.Sprint(cfg.Job, "/", m.first), m.Rank-m.first, size
	cfg.Cores, cfg.StallTimeout = m.plan.Layout[m.first:][:size].Cores(m.host()), m.Patience
	if !m.Engine.NeedsModel() { // each rank shares its cores with a handler, which a spinning rank would keep waiting
		cfg.Cores = max(cfg.Cores/2, 1)
	}
	g, err := collective.Join(m.ctx, cfg)
	if err != nil {
		return err
	}
	m.g = m.Recorder.Meter(g)
	m.Recorder.Place(m.first, m.plan.Layout[m.Rank].UUID)
	m.follows.Store(!rank.IsLead(g))
	context.AfterFunc(m.ctx, func() { g.Abort(context.Cause(m.ctx)) })
	return nil
}

// serve loads this rank's part of the workload in f and runs the rank loop. A lead then gets
// its source from open. If the group fails, serve returns as soon as all that was fetched
// is reported, and leaves the op in hand behind.
func (m *member) serve(f workload.Folder, open opener) error {
	ctx, cancel := context.WithCancel(m.ctx)
	defer cancel()
	var source tally
	done := make(chan error, 1)
	go func() {
		done <- m.loadAndRun(ctx, f, func() (_ rank.Source, err error) {
			if !rank.IsLead(m.g) {
				return nil, nil
			}
			source.opening.Lock()
			defer source.opening.Unlock()
			if err = ctx.Err(); err == nil {
				source.Source, err = open(ctx)
			}
			return &source, err
		})
	}()

	select {
	case err := <-done:
		return err
	case <-m.g.Done():
		cancel()
	}
	if !rank.IsLead(m.g) {
		return m.g.Err()
	}
	for overdue := time.Tick(tickGrace); ; {
		select {
		case err := <-done:
			if errors.Is(err, context.Canceled) {
				return m.g.Err()
			}
			return err
		case <-overdue:
			if idle, err := source.idle(); idle {
				return cmp.Or(err, m.g.Err())
			}
		}
	}
}

func (m *member) loadAndRun(ctx context.Context, f workload.Folder, open func() (rank.Source, error)) (err error) {
	start := time.Now()
	var w workload.Workload
	defer func() {
		// The other ranks must hear the cause before they see this one leave.
		if err != nil {
			m.giveUpIf(err)
			m.g.Abort(err)
		}
		if w != nil {
			_ = w.Close() // nothing depends on it
		}
	}()
	f.Name, f.Ranks = m.plan.Name, m.g.Size()
	if w, err = m.Engine.Open(f); err != nil {
		return err
	}
	replica := m.plan.Layout.Group(m.first, m.g.Size())
	instance, err := w.Start(ctx, workload.Site{
		Group: m.g, Replica: replica, Part: replica[m.g.Rank()], First: m.first, Replicas: m.replicas(),
		GPUs: m.gpus, Address: m.Agent.Host(), Log: m.Log,
	})
	if err != nil {
		return err
	}
	level, what := hclog.Debug, "handler ready"
	if rank.IsLead(m.g) {
		level = hclog.Info
	}
	if m.Engine.NeedsModel() {
		what = "model loaded"
	}
	facts := append([]any{"rank", m.Rank, "ranks", m.g.Size()}, instance.Facts...)
	m.Log.Log(level, what, append(facts, "took", time.Since(start).Round(time.Millisecond).String())...)
	m.instance.Store(instance)
	source, err := open()
	if err != nil {
		return err
	}
	// join has tied the group to the job's context.
	return rank.RunObserved(context.Background(), instance.Group, instance.Runner, source, m.Recorder.Observe(instance.Group, instance.Stats))
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func (m *member) usage() runner.Usage {
	if i := m.instance.Load(); i != nil && i.Stats != nil {
		s := i.Stats()
		return runner.Usage{PromptTokens: int64(s.PromptTokens), OutputTokens: int64(s.OutputTokens)}
	}
	return runner.Usage{}
}
