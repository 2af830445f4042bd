// Package launcher starts the ranks of a job, restarts them, and sees to it that
// they all end: one failing stops the others, and no descendant of theirs
// outlives the launcher, however that dies.
//
// Each call of Run is an agent, which supervises some ranks on its host. The
// agents of a job meet at a coordinator, which one of them hosts. It numbers the
// ranks, hears of every failure and signal, and orders stops and restarts. The
// loss of an agent ends the job.
//
// The ranks are children of a keeper, a second copy of this executable that
// kills everything below it when its socket to the launcher closes. Importing
// the package is all that a program needs to serve as one: the keeper runs from
// an init function, and never reaches main.
//
// Run reports the first cause of a failure, not its echoes.
package launcher

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/launcher/cluster"
	"lockstep/launcher/stopsignal"
)

// DefaultGrace is torchrun's time between asking ranks to stop and killing them.
const DefaultGrace = 30 * time.Second

// Config describes a job.
type Config struct {
	Program string   // looked up in PATH unless it holds a slash
	Args    []string // without the program's name
	Env     []string // KEY=value, on top of this process's and below torchrun's variables
	NProc   int      // ranks that this agent starts; agents may differ
	RankOptions

	// Hosts says how to find the other agents. Its zero value is a job on this
	// host alone, unless another launcher started this process as one of several tasks.
	Hosts

	// MaxRestarts is how often failed ranks start again, with a growing pause. Agents that differ in it are refused.
	MaxRestarts int
	// Native says that the ranks use package rendezvous. Agents that another
	// launcher started on one host then count as one node, and not as one each.
	Native bool

	// Grace is how long ranks have to end once asked. Zero means DefaultGrace.
	Grace time.Duration
	// StopSignal, if set, is forwarded in place of whichever of StopSignals comes.
	// TERM suits Go ranks, which lose a USR1 that comes before they ask for it.
	StopSignal syscall.Signal
	// Signals, if set, is a buffered channel on which the caller already catches
	// StopSignals. Run takes it over, and acts on those that came before it.
	Signals chan os.Signal
	// LastAct says that the process exits once it has reported Run's result. Signals then
	// stay caught: an outer launcher sends TERM when the first agent exits, and must not cut that report short.
	LastAct bool
	// Verdicts are exit codes by which the ranks, all giving the same one, report
	// the job's outcome. No rank is blamed for one, and the first to give it
	// leaves the others a second to do so. The job is over, so then they are killed.
	Verdicts []int
	// Final are those of Verdicts that never cause a restart.
	Final []int

	// The ranks share these. Nil is the null device. Stderr is relayed, so that
	// its last lines are known, and a terminal stays a terminal.
	Stdin, Stdout, Stderr *os.File

	Logger   hclog.Logger // nil logs nothing
	Observer Observer     // may be nil
}

// Run starts this agent's ranks once all agents have met, and returns when the
// job is over, and they and all their descendants are gone. Every agent gives the
// same account: nil if every rank exited with 0 unasked, and otherwise
//
//   - a *SignalError if an agent got TERM, INT, USR1, HUP or QUIT, which goes to all ranks;
//   - the cause of ctx if that ended first, upon which the ranks get TERM;
//   - a *RankError if a rank failed and no restart is left, upon which the others get TERM;
//   - a *LostError if another agent was lost;
//   - a *UsageError if Hosts does not say where to meet, or contradicts the environment;
//   - another error if the agents did not meet, the ranks could not be started, or a keeper died.
//
// While Run lasts, this process is a subreaper, and TSTP stops the ranks along
// with it. If the keeper is killed, Run takes for a stray, and kills, any child
// of this process that is younger than the keeper and in another session.
func Run(ctx context.Context, cfg Config) error {
	switch {
	case cfg.NProc < 1:
		return fmt.Errorf("cannot start %d ranks; ask for at least 1", cfg.NProc)
	case cfg.Grace < 0:
		return fmt.Errorf("the grace period %v is negative", cfg.Grace)
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	cfg.Grace = cmp.Or(cfg.Grace, DefaultGrace)
	if cfg.Logger == nil {
		cfg.Logger = hclog.NewNullLogger()
	}
	p, err := makePlan(cfg, os.Getenv)
	if err != nil {
		return &UsageError{err}
	}
	if p.unused != "" {
		cfg.Logger.Warn(p.unused)
	}
	if p.agents > 1 && p.task != nil && p.task.Launcher == cluster.Unknown {
		// They may only be left over, and the wait would then look like a hang.
		cfg.Logger.Info(fmt.Sprintf("RANK and WORLD_SIZE make this task %d of %d, so it waits for the others; to run alone, unset them or pass --nnodes 1",
			p.task.Index, p.agents))
	}
	if cfg.Native && cfg.Endpoint != "" && cfg.NNodes == 0 && p.task == nil {
		cfg.Logger.Warn("running on this host alone, so --rdzv-endpoint has no effect; to span hosts, give each the same --nnodes")
	}

	signals := cfg.Signals
	if signals == nil {
		signals = make(chan os.Signal, 16)
	}
	signal.Notify(signals, append(cfg.stopSignals(), syscall.SIGTSTP, syscall.SIGCONT)...)
	if !cfg.LastAct {
		defer signal.Stop(signals)
	}

	k, err := startKeeper(cfg)
	if err != nil {
		return err
	}
	s := supervisor{Config: cfg, plan: p, keeper: k, events: k.Events, signals: signals, ranks: make([]supervised, cfg.NProc)}
	return s.run(ctx)
}

// StopSignals are those that end a job. HUP is not one under nohup.
func StopSignals() []os.Signal { return stopsignal.All() }
