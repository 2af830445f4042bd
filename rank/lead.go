package rank

import (
	"context"
	"sync"
	"time"

	"lockstep/collective"
	"lockstep/runner"
)

// backlog is the number of ticks by which collecting may fall behind before it slows the ranks.
const backlog = 64

// lead does what only rank N-1 does. Its goroutines work beside the tick, and each
// passes subtasks to the next: they fetch, open, collect and report.
type lead struct {
	g        collective.Group
	r        runner.Runner
	blocking runner.Blocking // r, or nil
	source   Source
	listener Listener // source, or nil
	queues   bool     // r says when it starts on a subtask
	observer Observer

	mu      sync.Mutex
	lastKey uint64
	held    map[uint64]*entry    // fetched and not yet ended, by key
	byID    map[string]*entry    // fetched and not yet reported
	early   map[string]time.Time // cancels of ids that may be on their way from Fetch
	swept   time.Time            // when old ones were last dropped from early
	work    records              // for the next plan
	aborts  []uint64             // likewise
	ended   []*entry             // for the next report
	owed    int                  // fetched and not yet reported
	unsaved int                  // bytes of output among those
	settled bool                 // the source is drained and nothing is owed

	lanes        []*lane
	opening      sync.Mutex // for a runner that opens one subtask at a time
	feeding      sync.Mutex // before mu; keeps the results of a blocking tick together, so that they make room for a whole batch
	news, toSave signal     // for the tick; for the reporter

	output                   records // of this tick
	outputs, spare           chan records
	fetched, collected, done chan struct{} // closed as the fetchers, the collector and the reporter end
	err                      error         // of the first report to fail; read after done
}

// entry is a subtask that the lead holds.
type entry struct {
	runner.Subtask
	key       uint64
	lane      *lane
	times     Milestones       // under the lock
	collector runner.Collector // set, under the lock, once it is opened
	result    runner.Result    // once it has ended

	stopOpening func() // set, under the lock, once Open is about to be called
}

// signal wakes one waiter, now or when it next waits.
type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

func startLead(g collective.Group, r runner.Runner, source Source, o Observer) *lead {
	l := &lead{
		g: g, r: r, source: source, observer: o, held: map[uint64]*entry{}, byID: map[string]*entry{}, early: map[string]time.Time{},
		news: make(signal, 1), toSave: make(signal, 1), outputs: make(chan records, backlog), spare: make(chan records, backlog+1),
		fetched: make(chan struct{}), collected: make(chan struct{}), done: make(chan struct{}),
	}
	l.listener, _ = source.(Listener)
	l.blocking, _ = r.(runner.Blocking)
	if l.blocking != nil {
		l.blocking.Attach(l.tell)
	}
	if q, ok := r.(runner.Queuer); ok {
		l.queues = true
		q.OnStart(l.started)
	}
	ctx, stopFetching := context.WithCancel(context.Background())
	l.startLanes(ctx, stopFetching)
	go l.collect(stopFetching)
	go l.report()
	return l
}

// next fills the plan of a tick. Unless the runner is busy, it waits for something to tell.
func (l *lead) next(p *plan, busy bool) {
	for p.aborts = p.aborts[:0]; ; {
		l.mu.Lock()
		p.work, l.work = l.work, p.work[:0]
		p.aborts, l.aborts = append(p.aborts, l.aborts...), l.aborts[:0]
		p.stop = l.settled
		l.mu.Unlock()
		if busy || p.stop || len(p.work) > 0 {
			return
		}
		select {
		case <-l.news:
		case <-l.g.Done():
			return
		}
	}
}

func (l *lead) emit(key uint64, data []byte) { l.output.add(key, data) }

// publish hands over the output of a tick that every rank finished.
func (l *lead) publish() {
	if len(l.output) == 0 {
		return
	}
	select {
	case l.outputs <- l.output:
	case <-l.collected:
	}
	select {
	case l.output = <-l.spare:
	default:
		l.output = nil
	}
}

// wait returns once every fetched subtask has been reported, or could not be.
func (l *lead) wait() error {
	<-l.done
	return l.err
}

// started notes that the runner has begun on a subtask.
func (l *lead) started(key uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if e := l.held[key]; e != nil {
		l.start(e)
	}
}

// start needs the lock.
func (l *lead) start(e *entry) {
	if e.times.Started == 0 {
		e.times.Started = l.observer.Now()
		l.observer.Started()
	}
}
