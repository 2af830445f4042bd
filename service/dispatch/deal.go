package dispatch

import (
	"cmp"
	"slices"

	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/source/balance"
	"lockstep/source/feed"
)

// offers lists what a worker can run.
func offers(w feed.Profile) (list []store.Offer) {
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

// dealLane deals to the urgent takers, or to the others.
func dealLane(queues []store.Queue, takers []taker, fleet []Worker, urgent bool) []int {
	shares := make([]int, len(takers))
	for _, q := range queues {
		if urgent && q.Priority != Interactive {
			break
		}
		var candidates []int // indexes into takers
		var loads []*balance.Load
		for i, t := range takers {
			if t.urgent == urgent && able(t.offers, q) {
				candidates = append(candidates, i)
				loads = append(loads, &balance.Load{Held: t.load + shares[i], Slots: t.slots, Capacity: t.load + t.room})
			}
		}
		left := q.Queued
		scarce := q.Priority != Interactive && isScarce(q, fleet)
		balance.Deal(loads, scarce, func(candidate int) int {
			if left <= 0 {
				return 0
			}
			i := candidates[candidate]
			n := min(max(q.BatchSize, 1), takers[i].room-shares[i])
			shares[i] += n
			left -= n
			return n
		})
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
