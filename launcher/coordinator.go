package launcher

import (
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
	"lockstep/launcher/stopsignal"
)

// coordinator takes every decision about a job, on one goroutine in one of its
// agents. This file has how it gathers the agents and talks to them, and
// restarts.go what it makes of the ranks' ends.
type coordinator struct {
	cfg Config
	hub *meeting.Hub
	roster
	due *meeting.Mailbox[func()]

	own           string // the agent in this process, which is the first to come
	runID, secret string
	port          int // the ranks' MASTER_PORT
	fixedPort     bool
	releasePort   func()

	ranks []rankState // nil until all agents have come
	run   *worldRun

	signal  int32         // the first that any agent got
	trouble *wire.Outcome // why the job ends, if not for a signal or a rank
	over    bool
}

// coordinate returns once it has given every agent the job's outcome.
func coordinate(cfg Config, hub *meeting.Hub, p plan) {
	c := &coordinator{
		cfg: cfg, hub: hub, due: meeting.NewMailbox[func()](), runID: cfg.RunID, port: p.masterPort, fixedPort: p.masterPort != 0, releasePort: func() {},
		roster: roster{members: make([]*member, p.agents), byAgent: map[*meeting.Agent]*member{}, task: p.task, maxRestarts: int32(cfg.MaxRestarts)},
	}
	if c.runID == "" || cfg.Native { // Native ranks name their shared memory after it
		c.runID += rand.Text()
	}
	if p.Private() {
		c.secret = rand.Text()
	}
	c.after(meeting.Quiet, func() {
		if c.ranks == nil {
			who, present := c.absent()
			cfg.Logger.Warn(fmt.Sprintf("still waiting for %s (%s)", who, present))
		}
	})
	for !c.over {
		select {
		case <-hub.Events.Ready():
			for _, e := range hub.Events.Take() {
				c.onEvent(e)
			}
		case <-c.due.Ready():
			for _, f := range c.due.Take() {
				f()
			}
		}
	}
	c.releasePort()
}

// after runs f on the coordinator's goroutine, unless the job is over by then.
func (c *coordinator) after(d time.Duration, f func()) {
	time.AfterFunc(d, func() {
		c.due.Put(func() {
			if !c.over {
				f()
			}
		})
	})
}

func (c *coordinator) onEvent(e meeting.Event) {
	m := c.byAgent[e.Agent]
	switch {
	case e.Notice != nil:
		e.Reply <- c.onNotice(e.Notice)
	case m == nil && e.Report.GetHello() != nil:
		c.onHello(e.Agent, e.Report.GetHello())
	case m == nil || c.over:
	case e.Lost != nil:
		c.onLost(m, e.Lost)
	default:
		c.onReport(m, e.Report)
	}
	if c.ranks != nil && !c.over {
		c.decide()
	}
}

func (c *coordinator) onHello(a *meeting.Agent, h *wire.Hello) {
	// A newcomer may belong to the next job of this name, which starts once this one is over.
	var m *member
	err, late := errors.New("the job there has all its "+c.noun()+"s"), c.ranks != nil || c.over
	if !late {
		m, err = c.admit(a, h)
	}
	if err != nil {
		a.Orders.Put(&wire.Order{Kind: &wire.Order_Outcome{Outcome: &wire.Outcome{Error: err.Error(), Again: late}}})
		return
	}
	if c.own == "" {
		c.own = c.describe(m)
	}
	a.Orders.Put(&wire.Order{Kind: &wire.Order_Welcome{Welcome: c.own}})
	if !c.full() {
		patience := time.Duration(h.Patience)
		c.after(patience, func() {
			if c.ranks == nil && c.byAgent[a] == m {
				who, present := c.absent()
				c.fail(&wire.Outcome{Error: fmt.Sprintf("%s never came within %v (%s); check that each was started, with the same flags and token",
					who, patience.Round(100*time.Millisecond), present)})
			}
		})
		return
	}
	c.hub.Unpublish()
	for _, owner := range c.number() {
		c.ranks = append(c.ranks, rankState{owner: owner})
	}
	c.startWorld(nil)
}

func (c *coordinator) onReport(m *member, r *wire.Report) {
	switch kind := r.Kind.(type) {
	case *wire.Report_Signal:
		if c.signal == 0 && c.trouble == nil {
			c.signal = kind.Signal
			c.abandon(forwarded(c.cfg, syscall.Signal(kind.Signal)))
		}
	case *wire.Report_Fault:
		c.fail(&wire.Outcome{Error: fmt.Sprintf("%s: %s", c.describe(m), kind.Fault)})
	case *wire.Report_End:
		if c.runs(m, kind.End.Rank) {
			c.onEnd(kind.End)
		}
	case *wire.Report_Dying:
		m.polls--
		for _, rank := range kind.Dying.Ranks {
			if c.runs(m, rank) {
				c.ranks[rank].dying = true
			}
		}
	}
}

// runs says whether a rank is that agent's, and has not ended.
func (c *coordinator) runs(m *member, rank int32) bool {
	return rank >= 0 && int(rank) < len(c.ranks) && c.ranks[rank].owner == m && c.ranks[rank].alive
}

func (c *coordinator) describe(m *member) string {
	if m.place == nil {
		return fmt.Sprintf("%s %d (%s)", c.noun(), slices.Index(c.members, m), m.Host)
	}
	ranks := fmt.Sprint("rank ", m.place.FirstRank)
	if m.Ranks > 1 {
		ranks = fmt.Sprintf("ranks %d to %d", m.place.FirstRank, m.place.FirstRank+m.Ranks-1)
	}
	return fmt.Sprintf("node %d (%s at %s, %s)", m.place.Node, m.Host, m.place.Address, ranks)
}

// onLost ends the job, since an agent cannot come back. Before the job has formed, another can take its index.
func (c *coordinator) onLost(m *member, why error) {
	if c.ranks == nil {
		c.vacate(m)
		return
	}
	delete(c.byAgent, m.Agent)
	m.polls = 0
	if !c.run.settled(c) {
		text := fmt.Sprintf("lost %s: %v", c.describe(m), why)
		c.log(hclog.Error, text)
		c.fail(&wire.Outcome{Error: text, Lost: true})
		c.stop(span{0, len(c.ranks)}, stopsignal.HostLost, 0)
	}
	for r := range int32(len(c.ranks)) {
		if c.runs(m, r) {
			c.onEnd(&wire.End{Rank: r, Host: m.Host, Signal: int32(syscall.SIGKILL), Asked: true, Stopped: true, Reason: "its host was lost"})
		}
	}
}

// fail ends the job for a reason that is no rank's, unless a signal is ending it.
func (c *coordinator) fail(o *wire.Outcome) {
	if c.trouble == nil && c.signal == 0 {
		c.trouble = o
		c.abandon(syscall.SIGTERM)
	}
}

// abandon stops all ranks for good.
func (c *coordinator) abandon(sig syscall.Signal) {
	if c.ranks == nil {
		c.finish(nil)
		return
	}
	c.run.halting = true
	c.stop(span{0, len(c.ranks)}, sig, 0)
}

// finish tells every agent how the job ended. cause is nil if no rank failed.
func (c *coordinator) finish(cause *wire.End) {
	outcome := c.trouble
	if outcome == nil {
		outcome = &wire.Outcome{Signal: c.signal, Cause: cause, Finished: c.ranks != nil && cause == nil}
	}
	c.over = true
	for a := range c.byAgent {
		a.Orders.Put(&wire.Order{Kind: &wire.Order_Outcome{Outcome: outcome}})
	}
}

// log writes a line on each node once.
func (c *coordinator) log(level hclog.Level, text string, fields ...string) {
	told := map[int32]bool{}
	for a, m := range c.byAgent {
		if !told[m.place.Node] {
			told[m.place.Node] = true
			a.Orders.Put(&wire.Order{Kind: &wire.Order_Note{Note: &wire.Note{Level: int32(level), Text: text, Fields: fields}}})
		}
	}
}

// span is consecutive ranks.
type span struct{ first, end int }

// share gives each agent its ranks of a span that are alive.
func (c *coordinator) share(ranks span, tell func(*member, []int32)) {
	shares := map[*member][]int32{}
	for r := ranks.first; r < ranks.end; r++ {
		if state := c.ranks[r]; state.alive && c.byAgent[state.owner.Agent] != nil {
			shares[state.owner] = append(shares[state.owner], int32(r))
		}
	}
	for m, own := range shares {
		tell(m, own)
	}
}

func (c *coordinator) start(ranks span, attempt int, renewed bool) {
	for r := ranks.first; r < ranks.end; r++ {
		c.ranks[r] = rankState{owner: c.ranks[r].owner, alive: true}
	}
	c.share(ranks, func(m *member, own []int32) {
		m.Orders.Put(&wire.Order{Kind: &wire.Order_Start{Start: &wire.Start{
			Ranks: own, Attempt: int32(attempt), Place: m.place, MasterPort: int32(c.port), RunId: c.runID, Secret: c.secret, Renewed: renewed,
		}}})
	})
}

func (c *coordinator) stop(ranks span, sig syscall.Signal, waited time.Duration) {
	c.share(ranks, func(m *member, own []int32) {
		m.polls++
		m.Orders.Put(&wire.Order{Kind: &wire.Order_Stop{Stop: &wire.Stop{Ranks: own, Signal: int32(sig), Waited: int64(waited)}}})
	})
}
