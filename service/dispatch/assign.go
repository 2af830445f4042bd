package dispatch

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"lockstep/service/store"
	"lockstep/source/feed"
)

// In multiples of Dwell:
const (
	idleDivisor = 10 // a worker is idle once it has held nothing for a tenth
	turnLength  = 10 // a busy worker gives way, to a model that has no worker, after ten
)

// node is a worker with all its replicas, as the assigner sees it.
type node struct {
	name   string
	model  string // that it has or is loading
	memory int64
	unfit  []string
	// A node is free if this server may give it a model now.
	free      bool
	age, idle time.Duration // with this model; without work
}

// assigner decides which models workers load. It has no clock, lock or I/O.
type assigner struct {
	models []Model
	dwell  time.Duration
	// promises are remembered because a worker has no session while it restarts its ranks.
	promises map[string]promise
	wanted   map[string]time.Time // since when each model has had work and no worker
}

type promise struct {
	model string
	at    time.Time
}

func newAssigner(o Options) *assigner {
	return &assigner{models: o.Models, dwell: o.Dwell, promises: map[string]promise{}, wanted: map[string]time.Time{}}
}

// decide returns a model for some of the nodes, by name. queued counts the subtasks that wait for each model.
func (a *assigner) decide(now time.Time, nodes []node, queued map[string]int) map[string]string {
	served := map[string]int{}
	for _, n := range nodes {
		served[n.model]++
		delete(a.promises, n.name)
	}
	maps.DeleteFunc(a.promises, func(_ string, p promise) bool { return now.Sub(p.at) > a.dwell })
	for _, p := range a.promises {
		served[p.model]++
	}
	for _, m := range a.models {
		if queued[m.Name] == 0 || served[m.Name] > 0 {
			delete(a.wanted, m.Name)
		} else if a.wanted[m.Name].IsZero() {
			a.wanted[m.Name] = now
		}
	}

	// Those with the least to lose go first: the empty, then the idle.
	nodes = slices.Clone(nodes)
	slices.SortStableFunc(nodes, func(x, y node) int {
		return cmp.Or(cmp.Compare(min(len(x.model), 1), min(len(y.model), 1)), cmp.Compare(y.idle, x.idle))
	})
	orders := map[string]string{}
	for _, n := range nodes {
		if model := a.choose(now, n, queued, served); model != "" {
			served[n.model]--
			served[model]++
			orders[n.name] = model
		}
	}
	for _, n := range nodes {
		if model := cmp.Or(orders[n.name], n.model); orders[n.name] != "" || n.model != "" && n.age == loading {
			a.promises[n.name] = promise{model, now}
		}
	}
	return orders
}

// loading is the age of a node that has been told its model, and has not come back with it.
const loading = -1

// choose picks, of the models that n may change to, one without a worker, else the one with the most work for each.
func (a *assigner) choose(now time.Time, n node, queued, served map[string]int) string {
	if !n.free || n.model != "" && n.age < a.dwell {
		return ""
	}
	spare := n.model == "" || queued[n.model] == 0 && n.idle >= a.dwell/idleDivisor
	candidates := slices.DeleteFunc(slices.Clone(a.models), func(m Model) bool {
		switch {
		case m.Name == n.model, m.Bytes > n.memory, slices.Contains(n.unfit, m.Name):
			return true
		case queued[m.Name] <= served[m.Name]: // there is no subtask for one more worker
			return true
		case spare:
			return false
		}
		turn := n.age >= turnLength*a.dwell && now.Sub(a.wanted[m.Name]) >= a.dwell
		return served[m.Name] > 0 || served[n.model] == 1 && !turn
	})
	if len(candidates) == 0 {
		return ""
	}
	return slices.MinFunc(candidates, func(x, y Model) int {
		if served[x.Name]+served[y.Name] == 0 { // the one that has waited longer, so that none starves
			return cmp.Or(a.wanted[x.Name].Compare(a.wanted[y.Name]), cmp.Compare(queued[y.Name], queued[x.Name]))
		}
		return cmp.Compare(queued[y.Name]*served[x.Name], queued[x.Name]*served[y.Name])
	}).Name
}

// assign tells this server's workers what the assigner decides.
func (d *Dispatcher) assign(a *assigner, fleet []Worker, queues []store.Queue) {
	queued := map[string]int{}
	for _, q := range queues {
		if model, ok := q.Runner.Model(); ok {
			queued[model] += q.Queued
		}
	}
	d.locked(func() {
		now := time.Now()
		orders := a.decide(now, d.nodes(now, fleet), queued)
		for _, s := range d.joined() {
			if model := orders[s.Name()]; model != "" {
				d.options.Log.Info("a worker is to load a model", "worker", s.ID, "model", model, "queued", queued[model])
				s.order(feed.Orders{Model: model})
				s.due = true
			}
		}
	})
}

// nodes groups the replicas of the workers that stay. The server of a worker's first replica decides for it. It needs the lock.
func (d *Dispatcher) nodes(now time.Time, fleet []Worker) (nodes []node) {
	index := map[string]int{}
	for _, w := range slices.SortedFunc(slices.Values(fleet), func(a, b Worker) int { return cmp.Compare(a.ID, b.ID) }) {
		s := d.sessions[w.ID]
		if s != nil { // which knows better than the store
			w.Profile, w.Orders, w.Leases = s.Profile, s.notifier.Orders(), len(s.held)
		}
		if w.Orders.Exit() || w.Handler != "" {
			continue
		}
		i, known := index[w.Name()]
		if !known {
			n := node{name: w.Name(), model: w.Model, unfit: w.Unfit}
			if s != nil && s.joined {
				n.free, n.age, n.idle = w.Assignable, now.Sub(s.since), now.Sub(s.busy)
			}
			i, index[w.Name()], nodes = len(nodes), len(nodes), append(nodes, n)
		}
		n := &nodes[i]
		n.memory += w.Memory
		if w.Leases > 0 {
			n.idle = 0
		}
		if w.Orders.Model != "" {
			n.model, n.free, n.age = w.Orders.Model, false, loading
		}
	}
	return nodes
}
