// Package balance gives work to the least loaded worker, for the pool of a run and for a server alike.
// It has no clock, lock or I/O.
package balance

import "slices"

// Load is how busy a worker is, in subtasks.
type Load struct {
	Held     int
	Slots    int // that it runs at once; at least 1
	Capacity int // that it may hold, which leaves a backlog behind its slots
}

// full reports whether the worker should get no more. A backlog hides the time that fetching
// takes, but when work is scarce it would wait behind a slow worker while others are idle.
func (l *Load) full(scarce bool) bool {
	return l.Held >= l.Capacity || scarce && l.Held >= l.Slots
}

// Deal calls give, again and again, with the index of the worker that holds least for its slots. Of equals
// the first goes first. give returns how many subtasks that worker gets, which Deal adds to its Held.
// A worker is passed over once it is full or has got none, and Deal returns when all are.
func Deal(workers []*Load, scarce bool, give func(worker int) int) {
	open := make([]int, len(workers))
	for i := range open {
		open[i] = i
	}
	lighter := func(a, b int) int {
		return workers[a].Held*workers[b].Slots - workers[b].Held*workers[a].Slots
	}
	for len(open) > 0 {
		next := slices.MinFunc(open, lighter)
		given := 0
		if !workers[next].full(scarce) {
			given = give(next)
		}
		workers[next].Held += given
		if given == 0 {
			open = slices.DeleteFunc(open, func(i int) bool { return i == next })
		}
	}
}
