package dispatch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/feed"
)

func TestDeal(t *testing.T) {
	m := []store.Offer{{Runner: pipeline.Model("m"), Fingerprint: "new"}}
	old := []store.Offer{{Runner: pipeline.Model("m"), Fingerprint: "old"}}
	other := []store.Offer{{Runner: pipeline.Handler("m")}}
	pair := []Worker{{Profile: feed.Profile{Slots: 4}, offers: m}, {Profile: feed.Profile{Slots: 4}, offers: m}}
	for name, c := range map[string]struct {
		queue  store.Queue
		takers []taker
		fleet  []Worker
		want   string
	}{
		"evenly":               {store.Queue{Queued: 6}, []taker{{m, false, 8, 0, 4}, {m, false, 8, 0, 4}}, pair, "[3 3]"},
		"to the least loaded":  {store.Queue{Queued: 2}, []taker{{m, false, 5, 3, 4}, {m, false, 8, 0, 4}}, pair, "[0 2]"},
		"by slots":             {store.Queue{Queued: 10}, []taker{{m, false, 32, 0, 16}, {m, false, 8, 0, 4}}, nil, "[8 2]"},
		"to the able":          {store.Queue{Queued: 9, Fingerprint: "old"}, []taker{{m, false, 8, 0, 4}, {old, false, 8, 3, 4}, {other, false, 8, 0, 4}}, nil, "[0 8 0]"},
		"in whole batches":     {store.Queue{Queued: 4, BatchSize: 4}, []taker{{m, false, 8, 0, 4}, {m, false, 8, 0, 4}}, pair, "[4 0]"},
		"no backlog if scarce": {store.Queue{Queued: 3}, []taker{{m, false, 4, 4, 4}}, pair, "[0]"},
		"a backlog if plenty":  {store.Queue{Queued: 99}, []taker{{m, false, 4, 4, 4}}, pair, "[4]"},
		"a backlog if alone":   {store.Queue{Queued: 3}, []taker{{m, false, 4, 4, 4}}, pair[:1], "[3]"},
		"urgent work apart":    {store.Queue{Queued: 2, Priority: Interactive}, []taker{{m, false, 1, 7, 4}, {m, true, 8, 7, 4}}, pair, "[0 2]"},
		"only urgent work":     {store.Queue{Queued: 2}, []taker{{m, true, 8, 0, 4}}, nil, "[0]"},
	} {
		c.queue.Runner = pipeline.Model("m")
		if got := fmt.Sprint(deal([]store.Queue{c.queue}, c.takers, c.fleet)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

var allowed = Options{Models: []Model{{"small", 1}, {"other", 1}, {"large", 10}}, Dwell: time.Minute}

func TestAssign(t *testing.T) {
	type queued = map[string]int
	empty := func(name string, memory int64, unfit ...string) node {
		return node{name: name, memory: memory, unfit: unfit, free: true}
	}
	small := func(name string, age, idle time.Duration) node {
		return node{name: name, model: "small", memory: 1, free: true, age: age, idle: idle}
	}
	for name, c := range map[string]struct {
		nodes  []node
		queued queued
		want   string
	}{
		"nothing is queued":         {[]node{empty("a", 10)}, nil, "map[]"},
		"it is not allowed":         {[]node{empty("a", 10)}, queued{"unlisted": 9}, "map[]"},
		"what fits":                 {[]node{empty("a", 5)}, queued{"large": 9, "small": 1}, "map[a:small]"},
		"what has not failed":       {[]node{empty("a", 10, "large")}, queued{"large": 9, "small": 1}, "map[a:small]"},
		"each model, then the most": {[]node{empty("a", 1), empty("b", 1), empty("c", 1)}, queued{"small": 90, "other": 2}, "map[a:small b:other c:small]"},
		"one for one subtask":       {[]node{empty("a", 1), empty("b", 1)}, queued{"small": 1}, "map[a:small]"},
		"the empty first":           {[]node{small("a", time.Hour, time.Hour), empty("b", 1)}, queued{"other": 1}, "map[b:other]"},
		"an idle one":               {[]node{small("a", time.Hour, time.Minute)}, queued{"other": 1}, "map[a:other]"},
		"not one that just loaded":  {[]node{small("a", time.Second, time.Second)}, queued{"other": 9}, "map[]"},
		"not one between requests":  {[]node{small("a", time.Hour, time.Second)}, queued{"other": 9}, "map[]"},
		"one of two busy ones":      {[]node{small("a", time.Hour, 0), small("b", time.Hour, 0)}, queued{"small": 9, "other": 9}, "map[a:other]"},
		"not one with its own":      {[]node{{name: "a", model: "small", memory: 1, age: time.Hour, idle: time.Hour}}, queued{"other": 9}, "map[]"},
	} {
		if got := fmt.Sprint(newAssigner(allowed).decide(time.Now(), c.nodes, c.queued)); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestAWorkerThatIsReloadingStillCounts(t *testing.T) {
	a, now, queued := newAssigner(allowed), time.Now(), map[string]int{"small": 1}
	nodes := []node{{name: "a", memory: 1, free: true}, {name: "b", memory: 1, free: true}}
	for _, step := range []struct {
		after time.Duration
		nodes []node
		want  string
	}{{0, nodes, "map[a:small]"}, {time.Second, nodes[1:], "map[]"}, {time.Hour, nodes[1:], "map[b:small]"}} {
		if got := fmt.Sprint(a.decide(now.Add(step.after), step.nodes, queued)); got != step.want {
			t.Errorf("after %v: got %s, want %s", step.after, got, step.want)
		}
	}
}

// Under endless work for all models, no model starves, and workers change models only as far as that needs.
func TestAssignmentsSettle(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for workers := 1; workers <= 5; workers++ {
		a, now, nodes := newAssigner(allowed), time.Now(), make([]node, workers)
		for i := range nodes {
			nodes[i] = node{name: fmt.Sprint(i), memory: 10, free: true}
		}
		loads, seen := 0, map[string]bool{}
		for range 360 { // an hour
			now = now.Add(10 * time.Second)
			orders := a.decide(now, nodes, map[string]int{"small": 9 + random.IntN(999), "other": 9 + random.IntN(999), "large": 9 + random.IntN(9)})
			for i := range nodes {
				n := &nodes[i]
				if n.age += 10 * time.Second; orders[n.name] != "" {
					n.model, n.age, loads, seen[orders[n.name]] = orders[n.name], 0, loads+1, true
				}
			}
		}
		most := workers
		if workers < len(allowed.Models) {
			most *= 6 // they take turns of ten minutes
		}
		if len(seen) != len(allowed.Models) || loads > most {
			t.Errorf("%d workers loaded %v, in %d loads", workers, seen, loads)
		}
	}
}

func TestAStreamIsExactOrBroken(t *testing.T) {
	part := func(attempt int, sequence uint64, text string) store.Partial {
		return store.Partial{Held: store.Held{Attempt: attempt}, Data: append(binary.AppendUvarint(nil, sequence), text...)}
	}
	for name, c := range map[string]struct {
		partials []store.Partial
		want     string
	}{
		"repeated":            {[]store.Partial{part(2, 0, "a"), part(2, 0, "a"), part(1, 1, "x"), part(2, 1, "b"), part(2, 2, "")}, "ab whole"},
		"a gap":               {[]store.Partial{part(2, 0, "a"), part(2, 2, "c")}, "a broken"},
		"no end":              {[]store.Partial{part(2, 0, "a")}, "a short"},
		"started again":       {[]store.Partial{part(1, 0, "a"), part(2, 0, "a")}, "a broken"},
		"from a lost attempt": {[]store.Partial{part(1, 0, "a"), part(1, 1, "")}, "a short"},
	} {
		var s stream
		got := ""
		switch err := s.pass(c.partials, func(data []byte) error { got += string(data); return nil }); {
		case errors.Is(err, ErrStreamBroken):
			got += " broken"
		case s.whole(2):
			got += " whole"
		default:
			got += " short"
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
