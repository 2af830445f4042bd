package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"lockstep/collective"
	"lockstep/job/workload"
	"lockstep/rank"
	"lockstep/source/worker"
)

const (
	// echoGrace is how long a guest waits to hear that the owner has had the same signal.
	echoGrace = 500 * time.Millisecond
	// cutOffGrace is how long one that has lost the owner waits to be stopped, so that it is not taken for the cause.
	cutOffGrace = 3 * time.Second
)

// errOver stops a guest's work when the owner has ended the job.
var errOver = fmt.Errorf("the job has ended, so this replica is %w", collective.ErrInterrupted)

// guest is the part of every rank but the last.
type guest struct {
	*member
	supply  supply
	decided chan struct{} // closed once verdict is set
	verdict int
}

// supply is where a guest that leads a replica gets its work.
type supply interface {
	// open is an opener. It calls relieve if the rank is watched by other means from then on.
	open(ctx context.Context, relieve func()) (rank.Source, error)
	// leave is called on every guest with the cause of its end, and returns that or a more serious one.
	leave(err error) error
	// ownerIsStopping says whether a verdict is known to be on its way.
	ownerIsStopping() bool
}

func (g *guest) run() int {
	g.decided = make(chan struct{})
	go func() {
		code, err := verdictKey.await(context.Background(), g.Agent)
		if err == nil { // else the agent stops this rank
			g.verdict = code
			close(g.decided)
			g.halt(errOver)
		}
	}()
	if g.Rank == 0 {
		go g.watchPulse(g.Size - 1)
	}
	err := g.supply.leave(g.explain(g.work()))
	if g.g == nil {
		return g.exitCode(err)
	}
	code := ExitError
	if rank.IsLead(g.g) {
		code = g.exitCode(err)
	}
	code, err = g.g.Conclude(code)
	if err != nil {
		return ExitError // the agent names the lead
	}
	return code
}

func (g *guest) work() error {
	relieve := g.startPulse()
	if err := g.introduce(); err != nil {
		return err
	}
	local, err := g.findModel()
	if err != nil {
		return err
	}
	if g.plan, err = planKey.await(g.ctx, g.Agent); err != nil {
		return err
	}
	// The owner has compared them, but a restarted replica may find the files changed.
	if err := sameModel(local.Digests, g.plan.Digests, g.hostname); err != nil {
		return err
	}
	if err := g.join(); err != nil {
		return err
	}
	if !rank.IsLead(g.g) {
		relieve()
	}
	return g.serve(local.Folder, func(ctx context.Context) (rank.Source, error) {
		source, err := g.supply.open(ctx, relieve)
		if pool, ok := source.(*worker.Client); ok {
			go g.hangUpIfHostLost(pool)
		}
		return source, err
	})
}

// hangUpIfHostLost ends the wait for an owner that may be out of reach, once one within reach has had time to take the last reports.
func (g *guest) hangUpIfHostLost(pool *worker.Client) {
	<-g.Agent.HostLost()
	time.Sleep(reportGrace)
	pool.Close()
}

func (g *guest) findModel() (localModel, error) {
	if !g.fetchesModel() {
		return modelKey(g.host()).await(g.ctx, g.Agent)
	}
	c, err := choiceKey.await(g.ctx, g.Agent)
	if err != nil {
		return localModel{}, err
	}
	c.Model = cmp.Or(g.Model, c.Model) // a host may have its own path to it
	folder, err := g.fetchModel(c, func(string) error { return nil })
	if err != nil {
		return localModel{}, err
	}
	d, err := g.describe(folder, func(workload.Workload) {})
	return localModel{folder, d.Digests}, err
}

// exitCode waits for the owner's, unless this replica alone has failed or been signalled.
func (g *guest) exitCode(err error) int {
	if errors.Is(err, worker.ErrSilent) {
		g.blameSilence(g.Size - 1)
	}
	switch waitForVerdict(err) {
	case waitForEver:
		g.awaitVerdict(nil)
	case waitEcho:
		g.awaitVerdict(time.After(echoGrace))
	case waitCutOff:
		g.awaitVerdict(time.After(cutOffGrace))
	case waitNot:
		g.Log.Error(fmt.Sprintf("the replica of rank %d has failed: %v", g.Rank, err))
		return ExitError
	}
	if closed(g.decided) {
		return g.verdict
	}
	code := codeWithoutVerdict(err, closed(g.signalled))
	if code == ExitError {
		g.Log.Error(fmt.Sprintf("rank %d has lost rank %d, which owns the job: %v", g.Rank, g.Size-1, err))
	}
	return code
}

// awaitVerdict waits until timeout, or until shortly after a signal. It goes on
// waiting for an owner that is known to be making the output safe.
func (g *guest) awaitVerdict(timeout <-chan time.Time) {
	for signalled := g.signalled; ; {
		select {
		case <-g.decided:
			return
		case <-signalled:
			signalled, timeout = nil, time.After(echoGrace)
		case <-timeout:
			if !g.supply.ownerIsStopping() {
				return
			}
			timeout = time.After(echoGrace)
		}
	}
}
