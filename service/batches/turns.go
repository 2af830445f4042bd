package batches

import (
	"lockstep/source/batchfile"
	"lockstep/source/prefix"
)

// planner finds the order in which `run` would start a batch's lines, which brings shared prefixes together.
//
// Lines are still queued in input order, each with its turn in that order. So a count says how far the
// queueing has come, and a server that goes on after another needs only to plan again.
type planner struct {
	ahead prefix.LookAhead[int] // of indexes into turns
	turns []int32               // of each line so far
	taken int32
}

// add takes the next line of the input.
func (p *planner) add(l batchfile.Line) {
	for !p.ahead.Wants() {
		p.take()
	}
	p.ahead.Add(len(p.turns), len(l.Payload), prefix.Prompt(l.Payload))
	p.turns = append(p.turns, 0)
}

func (p *planner) take() {
	p.turns[p.ahead.Take()] = p.taken
	p.taken++
}

// finish returns the turn of each line.
func (p *planner) finish() []int32 {
	for p.ahead.Len() > 0 {
		p.take()
	}
	return p.turns
}
