package dispatch

import (
	"cmp"
	"slices"

	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/worker"
)

// offers lists what a worker can run.
func offers(w worker.Profile) (list []store.Offer) {
	switch {
	case w.Slots == 0:
	case w.Handler != "":
		for _, name := range slices.Compact(slices.Sorted(slices.Values(append([]string{w.Handler}, w.Capabilities...)))) {
			list = append(list, store.Offer{Runner: pipeline.Handler(name)})
		}
	case w.Model != "":
		list = append(list, store.Offer{Runner: pipeline.Model(w.Model), Fingerprint: pinOf(w), Coarse: w.Fingerprint})
	}
	return list
}

func able(offers []store.Offer, q store.Queue) bool {
	return slices.ContainsFunc(offers, func(o store.Offer) bool {
		return o.Runner == q.Runner && o.Fits(q.Fingerprint)
	})
}

// taker is a fetch, as deal sees it.
type taker struct {
	offers      []store.Offer
	urgent      bool
	room        int
	load, slots int // of its worker
}

// deal says how many subtasks each taker should claim: queue by queue, a batch at a time
// to the able one with the least load for its slots. It has no clock, lock or I/O.
func deal(queues []store.Queue, takers []taker, fleet []Worker) []int {
	queues = slices.DeleteFunc(slices.Clone(queues), func(q store.Queue) bool { return q.Queued <= 0 })
	slices.SortStableFunc(queues, func(a, b store.Queue) int { return cmp.Compare(b.Priority, a.Priority) })
	// An ordinary claim would take interactive work too, and might take it from a lighter worker.
	if shares := dealLane(queues, takers, fleet, true); slices.ContainsFunc(shares, func(n int) bool { return n > 0 }) {
		return shares
	}
	return dealLane(queues, takers, fleet, false)
}

func dealLane(queues []store.Queue, takers []taker, fleet []Worker, urgent bool) []int {
	shares := make([]int, len(takers))
	for _, q := range queues {
		if urgent && q.Priority != Interactive {
			break
		}
		// A backlog hides the time that fetching takes, but near the end it would wait behind a slow worker.
		scarce := q.Priority != Interactive && isScarce(q, fleet)
		var open []int
		for i, t := range takers {
			if t.urgent == urgent && able(t.offers, q) {
				open = append(open, i)
			}
		}
		load := func(i int) int { return takers[i].load + shares[i] }
		full := func(i int) bool { return shares[i] >= takers[i].room || scarce && load(i) >= takers[i].slots }
		for left := q.Queued; left > 0; {
			if open = slices.DeleteFunc(open, full); len(open) == 0 {
				break
			}
			i := slices.MinFunc(open, func(a, b int) int { return load(a)*takers[b].slots - load(b)*takers[a].slots })
			n := min(max(q.BatchSize, 1), takers[i].room-shares[i])
			shares[i], left = shares[i]+n, left-n
		}
	}
	return shares
}

// isScarce reports whether several workers can run a queue, and have slots for all that is in it.
func isScarce(q store.Queue, fleet []Worker) bool {
	workers, slots := 0, 0
	for _, w := range fleet {
		if !w.Orders.Any() && able(w.offers, q) {
			workers, slots = workers+1, slots+w.Slots
		}
	}
	return workers > 1 && q.Queued <= slots
}
