package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"

	"github.com/spf13/pflag"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/collective"
	"lockstep/internal/limits"
	"lockstep/job"
	"lockstep/launcher"
	"lockstep/launcher/cluster"
	"lockstep/launcher/rendezvous"
	"lockstep/rank"
)

// maxRanks bounds the ranks on one host.
const maxRanks = 256

// maxNodes bounds the hosts of a job.
const maxNodes = 1 << 16

// world is the flags that say how the ranks of a command find each other, and how often they restart.
type world struct {
	launcher.Hosts
	maxRestarts  int
	stallTimeout time.Duration
	plaintext    bool
	grace        time.Duration // for which signalled ranks may go on working
	monitor      *monitorFlags // nil if the command has none
}

func worldFlags(f *pflag.FlagSet, maxRestarts int) *world {
	w := &world{maxRestarts: maxRestarts}
	count(f, &w.NNodes, maxNodes, "nnodes", "hosts that each run this command (default: what srun, mpirun, torchrun or Kubeflow started, or one)")
	f.Var(checked{"N", "", func(s string) error {
		w.NodeRank = new(int)
		return wholeNumber(s, w.NodeRank)
	}}, "node-rank", "this host's place among --nnodes, from 0 (default: in order of arrival)")
	f.StringVar(&w.Endpoint, "rdzv-endpoint", "", "`HOST[:PORT]` of one of the hosts, where the others meet it")
	f.StringVar(&w.RunID, "rdzv-id", "", "`name` of the job, the same on all its hosts")
	duration(f, &w.JoinTimeout, launcher.DefaultJoinTimeout, 0, "rdzv-timeout", "how long to wait for the other hosts")
	f.Var(checked{"N", strconv.Itoa(maxRestarts), func(s string) error { return wholeNumber(s, &w.maxRestarts) }},
		"max-restarts", "how often to restart failed ranks; progress refills the count")
	duration(f, &w.stallTimeout, collective.DefaultStallTimeout, time.Second, "collective-timeout", "how long a rank may be frozen or stuck before it is blamed")
	f.BoolVar(&w.plaintext, "plaintext-collectives", false, "send tensors and prompts between hosts outside TLS: faster, but open to whoever can tap the network")
	return w
}

// rankBody is one rank's part of a command. It returns the exit code. Signals end ctx.
type rankBody func(ctx context.Context, env rank.Env, agent *rendezvous.Client) int

// onRanks runs body on each rank. If this process is not an agent's rank yet, it becomes
// the agent, and launches that many copies of its own command line, or fallback if ranks is 0.
func (w *world) onRanks(out *console, ranks, fallback int, body rankBody) error {
	agent, err := rendezvous.Dial()
	if errors.Is(err, rendezvous.ErrNoAgent) {
		if ranks, err = w.ownRanks(ranks, fallback); err != nil {
			return err
		}
		return w.launchSelf(out, ranks)
	} else if err != nil {
		return out.fail(err)
	}
	env, _, err := rank.FromEnv()
	if err != nil {
		return err
	}

	// The handler stays until the process exits, so that a repeated signal changes nothing.
	ctx, _ := signal.NotifyContext(context.Background(), launcher.StopSignals()...)
	if earlier := early.Take(); len(earlier) > 0 {
		_ = syscall.Kill(os.Getpid(), (<-earlier).(syscall.Signal)) // again, for ctx
	}
	// A panic would otherwise exit with 2, and pass for bad usage.
	debug.SetTraceback("crash")
	return exit(body(ctx, env, agent))
}

// ownEnv is this process's place in its job, if an agent started it as a rank. Under another
// launcher it is yet to become that agent, and its place, if known, serves only to say things once.
func ownEnv() (env rank.Env, isRank bool, err error) {
	if rendezvous.IsRank() {
		return rank.FromEnv()
	}
	env, _, _ = rank.FromEnv() // package cluster judges another launcher's variables
	return env, false, nil
}

// ownRanks is how many ranks this process supervises. As one of another launcher's tasks it has one,
// unless it may be alone on its node and was asked for more.
func (w *world) ownRanks(asked, fallback int) (int, error) {
	task, _ := cluster.Detect(os.Getenv) // the launcher reports an error, unless the flags make up for it
	switch {
	case task == nil, w.NNodes != 0 && w.NodeRank != nil, task.Count == 1 && task.Launcher != cluster.Torchrun && task.Ranks == 0,
		w.NNodes == 1 && task.Launcher == cluster.Unknown:
		return cmp.Or(asked, fallback), nil
	case task.Launcher == cluster.Scheduler && asked == 0 && task.Ranks > maxRanks:
		return 0, fmt.Errorf("PET_NPROC_PER_NODE asks for %d ranks, and a host can have %d", task.Ranks, maxRanks)
	case task.Launcher == cluster.Scheduler:
		return cmp.Or(asked, task.Ranks, fallback), nil
	case task.Launcher != cluster.Torchrun && task.Local <= 1:
		return cmp.Or(asked, 1), nil
	case asked != 0 && asked != task.Local:
		return 0, fmt.Errorf("the flags ask for %d ranks, but this process was started as one of %d on this host", asked, task.Local)
	}
	return 1, nil
}

// groupConfig describes the group of all ranks. For a smaller one, change Rank and Size, and add to Job.
func (w *world) groupConfig(env rank.Env, agent *rendezvous.Client) collective.Config {
	cfg := collective.Config{Job: env.Job, Rank: env.Rank, Size: env.Size, Cores: limits.Quota(), StallTimeout: w.stallTimeout, Plaintext: w.plaintext}
	if env.LocalSize < env.Size {
		cfg.Store, cfg.Host, cfg.ServerTLS, cfg.ClientTLS = agent, agent.Host(), agent.Key().ServerTLS(), agent.Key().ClientTLS()
	}
	return cfg
}

// together runs a short task on the group of all ranks, and returns one exit code for all, with the first failure logged once.
func together(ctx context.Context, out *console, agent *rendezvous.Client, cfg collective.Config, task func(collective.Group) error) int {
	g, err := collective.Join(ctx, cfg)
	if err != nil && (ctx.Err() != nil || errors.Is(err, collective.ErrInterrupted)) {
		return job.ExitInterrupted
	} else if err != nil {
		out.log.Error(err.Error())
		return job.ExitError
	}
	defer context.AfterFunc(ctx, func() { g.Abort(rank.Interruption(ctx)) })()
	if err := task(g); err != nil {
		g.Abort(err)
	}
	g.Barrier()
	if failure, ok := errors.AsType[*collective.Error](g.Err()); ok && errors.Is(failure, collective.ErrFrozen) {
		_ = agent.Blame(ctx, failure.Rank, failure.Cause.Error()) // the agent names a lost coordinator
	}
	code := job.ExitOK
	if err := g.Err(); err != nil && rank.IsLead(g) {
		out.log.Error(err.Error())
		if code = job.ExitError; errors.Is(err, collective.ErrInterrupted) {
			code = job.ExitInterrupted
		}
	}
	if code, err = g.Conclude(code); err != nil {
		return job.ExitError // the launcher names the lead
	}
	return code
}

// launchedBySelf is set for ranks whose launcher ran the same command, and has given its warnings.
const launchedBySelf = "LOCKSTEP_LAUNCHED"

// finalCodes never cause a restart.
var finalCodes = []int{job.ExitUsage, job.ExitSomeFailed, job.ExitInterrupted}

// isSelf says whether a program is this one.
func isSelf(program string) bool {
	path, _ := exec.LookPath(program) // if it is not found, neither is the file
	given, err := os.Stat(path)
	self, selfErr := os.Stat("/proc/self/exe")
	return err == nil && selfErr == nil && os.SameFile(given, self)
}

func (w *world) launchSelf(out *console, ranks int) error {
	self, err := os.Executable()
	if err != nil {
		return out.fail(err)
	}
	cfg := launcher.Config{
		Program: self, Args: os.Args[1:], Env: []string{launchedBySelf + "=1"}, NProc: ranks, StopSignal: syscall.SIGTERM,
		Hosts: w.Hosts, MaxRestarts: w.maxRestarts, Grace: w.grace + launcher.DefaultGrace, Native: true, LastAct: true, Signals: early.Take(),
		Verdicts: append([]int{job.ExitError}, finalCodes...), Final: finalCodes,
		Stdout: os.Stdout, Stderr: os.Stderr, Logger: out.log,
	}
	return w.monitor.around(out, &cfg, func() error { return out.conclude(launcher.Run(context.Background(), cfg)) })
}

// conclude turns the result of launching this program into its own exit, and tells what the ranks have not.
func (c *console) conclude(err error) error {
	interrupted, signalled := errors.AsType[*launcher.SignalError](err)
	ended, failed := errors.AsType[*launcher.RankError](err)
	switch {
	case err == nil, signalled && interrupted.Finished:
		return nil
	case errors.As(err, new(*launcher.UsageError)):
		return err
	case failed && ended.Verdict:
		// The rank has told the story, but on its own host.
		if ended.Remote && (ended.Code == job.ExitError || ended.Code == job.ExitUsage) {
			c.log.Error(ended.Error() + ended.LastWords.String())
		}
		return exit(ended.Code)
	case signalled:
		// A process that the signal met as it started died of it, and the others may have failed for that.
		c.log.Warn("interrupted; run the job again", "how", err)
		return exit(job.ExitInterrupted)
	}
	return c.fail(err)
}
