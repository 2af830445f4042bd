package launcher

import (
	"fmt"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/launcher/internal/wire"
)

const (
	// verdictWait is how long ranks get to follow one that gave a verdict, unprompted.
	verdictWait = time.Second
	// The pause before a restart doubles from firstPause, for as long as a replica fails without progress.
	firstPause, maxDoublings = 200 * time.Millisecond, 6
)

type rankState struct {
	owner  *member
	alive  bool
	dying  bool   // it had begun to exit when it was asked to
	reason string // for which a peer had it killed
}

// worldRun lasts from one start of all the ranks to the next.
type worldRun struct {
	replicas []*replica // just one, until the ranks say otherwise
	halting  bool       // all ranks are to end
	decisive *replica   // whose failure halts them, if not the last's
	gaveUp   bool       // a rank has said that no restart will help
	renewed  bool       // a rank has asked for a fresh start
	pausing  bool       // all have ended, and are to start again
}

// replica is ranks that restart together. The last one takes the world with it.
type replica struct {
	span
	blame
	budget
	attempt int

	terminated, awaited, named, accused, pausing bool // what has been done about this attempt's failure
}

// budget is a replica's record of restarts.
type budget struct {
	spent  int // since any replica made progress
	streak int // since this one did
}

func (w *worldRun) last() *replica { return w.replicas[len(w.replicas)-1] }

func (w *worldRun) replicaOf(rank int32) *replica { return w.replicas[int(rank)/w.replicas[0].end] }

// settled says that the last replica has given the job's outcome, so that no other matters.
func (w *worldRun) settled(c *coordinator) bool {
	last := w.last()
	return c.ended(last.span) && (last.cause == nil || c.final(last.cause))
}

// culprit is the replica whose end is the world's.
func (w *worldRun) culprit() *replica {
	if w.decisive == nil || w.decisive.cause.Signal == 0 && crashed(w.last().cause) {
		return w.last() // the others exit when they lose it
	}
	return w.decisive
}

func (c *coordinator) newReplica(ranks span, attempt int, b budget) *replica {
	return &replica{span: ranks, attempt: attempt, budget: b, blame: blame{verdicts: c.cfg.Verdicts}}
}

// startWorld starts all ranks, with a new store and port. previous is nil the first time.
func (c *coordinator) startWorld(previous *worldRun) {
	world := c.newReplica(span{0, len(c.ranks)}, 0, budget{})
	if previous != nil {
		for _, p := range previous.replicas {
			world.attempt = max(world.attempt, p.attempt+1)
		}
		world.budget = previous.last().budget
	}
	c.run = &worldRun{replicas: []*replica{world}}
	c.hub.ClearStore()
	if !c.fixedPort {
		port, release, err := ReservePort()
		if err != nil {
			c.trouble = &wire.Outcome{Error: err.Error()}
			c.finish(nil)
			return
		}
		c.releasePort()
		c.port, c.releasePort = port, release
	}
	c.start(world.span, world.attempt, previous != nil && previous.renewed)
}

func (c *coordinator) onNotice(n *wire.Notice) error {
	if c.over || n.Rank < 0 || int(n.Rank) >= len(c.ranks) {
		return nil
	}
	w := c.run
	own := w.replicaOf(n.Rank)
	if own.attempt != int(n.Attempt) {
		return nil
	}
	switch kind := n.Kind.(type) {
	case *wire.Notice_ReplicaSize:
		return c.split(int(kind.ReplicaSize))
	case *wire.Notice_Progress:
		for _, p := range w.replicas {
			p.spent = 0
		}
		own.streak = 0
	case *wire.Notice_GiveUp:
		w.gaveUp = true
	case *wire.Notice_Renew:
		w.renewed = true
	case *wire.Notice_Blame:
		return c.accuse(n.Rank, kind.Blame)
	}
	return nil
}

func (c *coordinator) split(size int) error {
	w := c.run
	whole := w.replicas[0]
	switch {
	case size == whole.end:
		return nil
	case size < 1 || len(c.ranks)%size != 0 || len(w.replicas) > 1:
		return fmt.Errorf("cannot split %d ranks, in replicas of %d, into replicas of %d", len(c.ranks), whole.end, size)
	case w.halting || whole.accused:
		return nil // too late for this failure
	}
	w.replicas = nil
	for first := 0; first < len(c.ranks); first += size {
		w.replicas = append(w.replicas, c.newReplica(span{first, first + size}, whole.attempt, budget{}))
	}
	w.last().budget = whole.budget
	return nil
}

// accuse kills a rank on a peer's word, unless its replica's failure already has a cause.
func (c *coordinator) accuse(by int32, b *wire.Blame) error {
	if b.Rank < 0 || int(b.Rank) >= len(c.ranks) {
		return fmt.Errorf("there is no rank %d to blame in a world of %d", b.Rank, len(c.ranks))
	}
	p := c.run.replicaOf(b.Rank)
	if c.ranks[b.Rank].alive && !p.accused && p.culprit() == nil && c.signal == 0 && !c.run.settled(c) {
		p.accused, c.ranks[b.Rank].reason = true, fmt.Sprintf("rank %d reported: %s", by, b.Reason)
		c.stop(span{int(b.Rank), int(b.Rank) + 1}, syscall.SIGKILL, 0)
	}
	return nil
}

func (c *coordinator) onEnd(e *wire.End) {
	state := &c.ranks[e.Rank]
	state.alive = false
	if state.reason != "" && e.Stopped && e.Signal == int32(syscall.SIGKILL) {
		e.Reason, e.Asked, e.Stopped = state.reason, false, false
	}
	c.run.replicaOf(e.Rank).ended(e)
}

func (c *coordinator) ended(ranks span) bool {
	return !slices.ContainsFunc(c.ranks[ranks.first:ranks.end], func(r rankState) bool { return r.alive })
}

func (c *coordinator) final(cause *wire.End) bool {
	return cause.Verdict && slices.Contains(c.cfg.Final, int(cause.Code))
}

// restartable says whether a replica that has failed would restart, if nothing else ended the job.
func (c *coordinator) restartable(p *replica) bool {
	return p.cause != nil && !c.final(p.cause) && !c.run.gaveUp && p.spent < c.cfg.MaxRestarts
}

// decide does whatever the ranks' ends call for, and has not been done. It follows every event.
func (c *coordinator) decide() {
	w, all := c.run, span{0, len(c.ranks)}
	for _, p := range slices.Backward(w.replicas) {
		switch {
		case p == w.last() && (p.cause != nil || c.ended(p.span)):
			w.halting = true
			c.contain(p, all)
		case p.cause == nil || w.halting:
		case !c.ended(p.span):
			c.contain(p, p.span)
		case p.pausing:
		case c.restartable(p):
			c.name(p)
			c.restartReplica(p)
		default:
			w.decisive = p
			c.abandon(syscall.SIGTERM)
		}
	}
	if w.decisive != nil {
		c.name(w.decisive)
	}
	if !w.halting || !c.ended(all) {
		return
	}
	switch p := w.culprit(); {
	case c.signal != 0 || c.trouble != nil:
		if c.restartable(p) || w.pausing {
			p.cause.Verdict = false // it was not the ranks' last word
		}
		c.finish(p.cause)
	case w.pausing:
	case w.renewed:
		c.startWorld(w)
	case p == w.last() && c.restartable(p):
		w.pausing = true
		c.pause(p, "all ranks", func() { c.startWorld(w) })
	default:
		if p.cause != nil && !c.final(p.cause) && !w.gaveUp && p.spent > 0 {
			c.log(hclog.Error, fmt.Sprintf("giving up, since --max-restarts is %d", p.spent))
		}
		c.finish(p.cause)
	}
}

// contain ends the ranks that cannot go on without a replica. After a verdict or a success they may end by themselves.
func (c *coordinator) contain(p *replica, ranks span) {
	agreed := func() bool { return p.cause == nil || p.cause.Verdict }
	switch {
	case !agreed() && !p.terminated:
		p.terminated = true
		c.stop(ranks, syscall.SIGTERM, 0)
	case agreed() && !p.awaited:
		p.awaited = true
		c.after(verdictWait, func() {
			if agreed() && slices.Contains(c.run.replicas, p) {
				c.stop(ranks, syscall.SIGKILL, verdictWait)
			}
		})
	}
	c.name(p)
}

// name logs a replica's culprit, once no rank that is yet to end can take its place.
func (c *coordinator) name(p *replica) {
	culprit := p.culprit()
	if culprit == nil || p.named || c.trouble != nil {
		return
	}
	undecided := func(r rankState) bool { return r.alive && (r.dying || r.owner.polls > 0 || r.reason != "") }
	if culprit.Signal == 0 && slices.ContainsFunc(c.ranks[p.first:p.end], undecided) {
		return
	}
	p.named = true
	e := rankError(culprit)
	c.log(hclog.Error, fmt.Sprintf("rank %d %s", e.Rank, e.fate()), "pid", strconv.Itoa(e.PID), "host", e.Host)
}

func (c *coordinator) restartReplica(p *replica) {
	w := c.run
	p.pausing = true
	at := slices.Index(w.replicas, p)
	c.pause(p, fmt.Sprintf("replica %d (ranks %d to %d)", at, p.first, p.end-1), func() {
		if !w.halting {
			w.replicas[at] = c.newReplica(p.span, p.attempt+1, p.budget)
			c.start(p.span, p.attempt+1, false)
		}
	})
}

// pause spends one of a replica's restarts, and calls restart after a while.
func (c *coordinator) pause(p *replica, whom string, restart func()) {
	wait := firstPause << min(p.streak, maxDoublings)
	p.spent++
	p.streak++
	c.log(hclog.Warn, fmt.Sprintf("restarting %s in %v", whom, wait), "restart", fmt.Sprintf("%d/%d", p.spent, c.cfg.MaxRestarts))
	c.after(wait, restart)
}
