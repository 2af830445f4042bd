package collective

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// decideWithin is how long a rank waits for the lead's decision before it trusts its own.
	decideWithin = 2 * time.Second
	// finishWithin is how long a failure waits for a call that another rank finished before it.
	finishWithin = time.Second
	// hangUpWithin is how long Close waits for the other ends to have read all.
	hangUpWithin = time.Second
)

// span is a Group on several hosts. This file holds its life and death. A rank
// proposes a failure to the lead, which decides on the first; each island then
// publishes that in its shared memory, where it ends every wait.
type span struct {
	layout
	rank, home int  // home is the index of this rank's island
	local      *shm // that island
	watch      *Watch
	links      []*link // by rank; nil where there is none
	wires      *wires  // nil except on a gateway

	begun, finished atomic.Uint64 // calls
	words           []byte        // of an Exchange
	shares          []copies      // each island's columns in an AllGather

	deciding, leaving, closing sync.Once
	decided, concluded, closed chan struct{}
	code                       int // the verdict, once concluded is closed
	readers                    sync.WaitGroup
}

// joinSpan takes over local.
func (j joiner) joinSpan(ctx context.Context, l layout, local *shm) (*span, error) {
	g := &span{
		layout: l, rank: j.Rank, home: l.islandOf[j.Rank], local: local, watch: local.watch,
		links: make([]*link, j.Size), words: make([]byte, 8*j.Size), shares: make([]copies, len(l.islands)),
		decided: make(chan struct{}), concluded: make(chan struct{}), closed: make(chan struct{}),
	}
	g.watch.calls, g.watch.ask = g.begun.Load, g.ask
	local.busy.gosched = l.inProcess > 1
	local.idle.gosched = l.inProcess > 1

	connecting, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		select {
		case <-local.Done():
			cancel()
		case <-connecting.Done():
		}
	}()
	conns, err := j.connect(connecting, l)
	if err = errors.Join(err, g.adopt(conns, j.Plaintext)); err != nil {
		e, ok := errors.AsType[*Error](err)
		if !ok {
			e = &Error{Rank: g.rank, Cause: err}
		}
		local.publish(e)
	}
	propose := g.propose
	local.propose.Store(&propose)
	for _, l := range g.links {
		if l != nil {
			g.readers.Go(func() { g.read(l) })
		}
	}
	// A rank that lacks a connection knows which, so it has the first word.
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			select {
			case <-g.Done():
			case <-time.After(decideWithin):
			}
		}
		if g.finished.Load() == 0 {
			g.local.blame(j.gaveUp(ctx, []int{g.lead()}))
		}
	})
	err = g.barrier()
	stop()
	if err != nil {
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

// adopt takes over all of conns, even if it fails.
func (g *span) adopt(conns []connection, plaintext bool) (err error) {
	if g.rank == g.islands[g.home].gateway() {
		g.wires, err = newWires(len(g.islands), g.local.busy)
		g.readers.Go(func() {
			select {
			case <-g.Done():
			case <-g.closed:
			}
			g.wires.interrupt()
		})
	}
	for _, c := range conns {
		var problem error
		if c.Data {
			island := g.islandOf[c.Rank]
			g.wires.fds[island], g.wires.channels[island], problem = c.detach(plaintext)
		} else {
			g.links[c.Rank] = &link{connection: c, left: make(chan struct{}), ended: make(chan struct{})}
			g.watch.direct[c.Rank], problem = true, c.probe()
		}
		err = errors.Join(err, problem)
	}
	return err
}

func (g *span) Rank() int { return g.rank }

func (g *span) Size() int { return len(g.hosts) }

func (g *span) Hosts() []int { return g.hosts }

func (g *span) Watch() *Watch { return g.watch }

func (g *span) lead() int { return g.Size() - 1 }

func (g *span) Abort(cause error) { g.local.Abort(cause) }

func (g *span) Done() <-chan struct{} { return g.local.Done() }

func (g *span) Err() error { return g.local.Err() }

// tell sends a notice on every link.
func (g *span) tell(kind uint32, appendBody func([]byte) []byte) {
	for _, l := range g.links {
		if l != nil {
			l.send(kind, appendBody)
		}
	}
}

func (g *span) ask() {
	for _, l := range g.links[g.rank:] {
		if l != nil && l.pinged.CompareAndSwap(false, true) {
			l.send(ping, g.watch.appendSigns)
		}
	}
}

// propose returns once the group has failed, of e or of an earlier failure, or is closed.
func (g *span) propose(e *Error) {
	m := motion{e, g.finished.Load()}
	frozen := errors.Is(e, ErrFrozen)
	if frozen {
		m.after = 0 // the ranks that are behind have had their time
	}
	if l := g.links[g.lead()]; l != nil && (!frozen || e.Rank != g.lead()) {
		l.send(proposal, m.append)
		select {
		case <-g.decided:
		case <-g.Done():
		case <-l.ended:
		case <-g.closed:
		case <-time.After(decideWithin):
		}
	}
	g.decide(m)
}

// decide makes m the group's failure, unless it has one, and passes that on.
// Every rank does so, in order that no rank sees it leave without knowing why.
func (g *span) decide(m motion) {
	g.deciding.Do(func() {
		close(g.decided)
		if e, ok := errors.AsType[*Error](g.Err()); ok {
			m = motion{e, g.finished.Load()}
		}
		g.tell(decision, m.append)
		for start := now(); g.finished.Load() < min(m.after, g.begun.Load()) && now()-start < finishWithin; {
			time.Sleep(100 * time.Microsecond)
		}
		g.local.publish(m.Error)
	})
}

// read acts on a link's notices until it ends, and then on why it did.
func (g *span) read(l *link) {
	var kind uint32
	var body []byte
	var err error
	for err == nil {
		if kind, body, err = readNotice(l.secure, body); err == nil {
			err = g.act(l, kind, body)
		}
	}
	_ = l.tcp.Close() // which the other end's Close waits for
	if isClosed(l.left) || isClosed(g.closed) {
		g.watch.mark(int(l.Rank), hasClosed)
		close(l.ended)
		return
	}
	e := &Error{Rank: int(l.Rank), Cause: g.loss(err)}
	if e.Rank == g.lead() {
		g.decide(motion{Error: e})
		close(l.ended)
		return
	}
	g.local.blame(e)
	close(l.ended)
}

// loss is the cause when a connection to a rank ends with err.
func (g *span) loss(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE) {
		return ErrLost
	}
	return &remoteCause{
		text:  fmt.Sprintf("rank %d lost the connection to its host (%v); check that host and the network", g.rank, err),
		wraps: []error{ErrLost},
	}
}

func (g *span) act(l *link, kind uint32, body []byte) error {
	switch {
	case kind == ping:
		defer l.send(pong, g.watch.appendSigns)
		return g.watch.learn(body)
	case kind == pong:
		l.pinged.Store(false)
		return g.watch.learn(body)
	case kind == farewell && !isClosed(l.left):
		close(l.left)
		return g.watch.learn(body)
	case kind == decision, kind == proposal && g.rank == g.lead():
		m, err := parseMotion(body, g.Size())
		if err == nil {
			g.decide(m)
		}
		return err
	case kind == verdict && int(l.Rank) == g.lead() && len(body) == 4 && !isClosed(g.concluded):
		g.code = int(int32(le.Uint32(body)))
		close(g.concluded)
		return nil
	}
	return errMalformed
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// leave says that this rank will make no more calls. That fails only the ranks that wait for it in one.
// The verdict, if there is one, goes first, since nobody watches a rank that has left.
func (g *span) leave(appendVerdict func([]byte) []byte) {
	g.leaving.Do(func() {
		if e, ok := errors.AsType[*Error](g.Err()); ok || isClosed(g.decided) {
			g.decide(motion{Error: e})
		}
		if appendVerdict != nil {
			g.tell(verdict, appendVerdict)
		}
		g.local.leave()
		g.tell(farewell, g.watch.appendSigns)
		if g.wires != nil {
			g.wires.shutdown()
		}
	})
}

func (g *span) Conclude(code int) (int, error) {
	if isClosed(g.closed) {
		return 0, &Error{Rank: g.rank, Cause: errClosed}
	}
	if g.rank == g.lead() {
		g.leave(func(b []byte) []byte { return le.AppendUint32(b, uint32(code)) })
		return code, nil
	}
	g.leave(nil)
	l := g.links[g.lead()]
	select {
	case <-g.concluded:
	case <-l.ended:
	case <-g.watch.leadFrozen:
	}
	switch {
	case isClosed(g.concluded):
		return g.code, nil
	case !isClosed(l.ended):
		return 0, g.watch.frozen(g.lead())
	case isClosed(l.left):
		return 0, &Error{Rank: g.lead(), Cause: errLeft}
	}
	if e, ok := errors.AsType[*Error](g.Err()); ok && e.Rank == g.lead() && errors.Is(e, ErrLost) {
		return 0, e // it says how
	}
	return 0, &Error{Rank: g.lead(), Cause: ErrLost}
}

func (g *span) Close() (err error) {
	g.closing.Do(func() {
		g.leave(nil)
		close(g.closed)
		// To close with a ping unread would reset the connection, and could lose the farewell.
		for _, l := range g.links {
			if l != nil {
				_ = l.tcp.CloseWrite()
				_ = l.tcp.SetDeadline(time.Now().Add(hangUpWithin))
			}
		}
		g.readers.Wait()
		if g.wires != nil {
			err = g.wires.close()
		}
		err = errors.Join(err, g.local.Close())
	})
	return err
}
