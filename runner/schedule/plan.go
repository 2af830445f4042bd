package schedule

import "lockstep/device"

// Plan is one forward pass. Its Spans are valid until the next call on the
// Scheduler, and the rest until the second Next after it.
type Plan struct {
	device.Batch
	owners      []*sequence              // of each Draw
	adjustments []device.LogitAdjustment // of all Draws
	maskWords   int
}

func (p *Plan) reset() {
	*p = Plan{Batch: device.Batch{Tokens: p.Tokens[:0], Spans: p.Spans[:0], Draws: p.Draws[:0]}, owners: p.owners[:0], adjustments: p.adjustments[:0]}
}

func (s *Scheduler) full(p *Plan) bool {
	return len(p.Tokens) == s.limits.Rows || len(p.Draws) == s.limits.Draws
}

// extend adds as many of q's uncomputed tokens as fit, with their draws, and reports whether
// a lack of pages held some back. The plan is not full, and there are pages for q's next row.
func (s *Scheduler) extend(p *Plan, q *sequence) (starved bool) {
	wanted := min(q.length(), q.planned+s.limits.Rows-len(p.Tokens))
	if q.scoring() {
		wanted = min(wanted, q.nextScore+s.limits.Draws-len(p.Draws))
	}
	states, snapshotAt := s.cache.states, never
	if states != nil {
		if !states.ready(q) {
			wanted = q.planned // it only takes its pages
		}
		snapshotAt = states.nextSnapshot(q, wanted)
		wanted = min(wanted, snapshotAt)
	}
	// A long prompt leaves a page for each other sequence, so that its chunk preempts none.
	end := s.cache.grow(q, wanted, len(s.running)-1)
	starved = end < wanted

	shift := len(p.Tokens) - q.planned // from a position to its row
	for ; q.scoring() && q.nextScore < end; q.nextScore++ {
		p.add(q, device.Draw{
			Row: q.nextScore + shift, Position: q.nextScore + 1, Given: true, Target: q.tokens[q.nextScore+1],
			Sampling: device.Sampling{TopP: 1, Logprobs: int32(q.Alternatives)},
		})
	}
	last := ^q.draw // stands for q's uncommitted pick, if it has one
	if end == q.length() && !q.exhausted() && !s.addPick(p, q, end-1+shift) {
		end-- // its row waits for a pass that has room for the draw
	}
	if end == q.planned {
		return starved
	}

	span := device.Span{Row: len(p.Tokens), Count: end - q.planned, Position: q.planned, Pages: q.table.pages}
	if states != nil {
		span.State = states.step(q)
	}
	p.Spans = append(p.Spans, span)
	known := min(end, len(q.tokens))
	p.Tokens = append(p.Tokens, q.tokens[q.planned:known]...)
	if end > known {
		p.Tokens = append(p.Tokens, last)
	}
	q.planned = end
	if end == snapshotAt {
		states.snapshot(q)
	}

	// A pass stores all its keys and values before it attends, so a later span of this plan may share these pages.
	s.cache.publish(q, q.lasting(known))
	s.count(q, end)
	q.rewind()
	return starved
}

// count tells Stats that q's prompt is dealt with up to a position.
func (s *Scheduler) count(q *sequence, position int) {
	if reached := min(position, len(q.prompt.Tokens)); reached > q.counted {
		s.PromptTokens += reached - q.counted
		q.counted = reached
	}
}

// noTokens is the mask that allows nothing.
var noTokens = []uint64{0}

// addPick adds the draw of q's next token, unless the plan has no room for its adjustments or its mask.
func (s *Scheduler) addPick(p *Plan, q *sequence, row int) bool {
	d := device.Draw{Row: row, Position: q.length(), Sampling: q.Sampling}
	d.Seed = q.prompt.Seed + uint64(q.choice%q.Samples)
	if q.adjusted(q.drawn) {
		d.Adjustments = q.adjustments.list
	}
	if q.guide != nil {
		d.Mask = q.guide.Mask()
		if d.Mask == nil {
			d.Mask = noTokens
			q.gaveUp = true // it ends when this pick is committed
		}
	}
	if len(p.adjustments)+len(d.Adjustments) > device.MaxAdjustments || p.maskWords+len(d.Mask) > device.MaxMaskWords {
		return false
	}
	p.maskWords += len(d.Mask)
	// The sequence's own list changes when the pass before is committed.
	p.adjustments = append(p.adjustments, d.Adjustments...)
	d.Adjustments = p.adjustments[len(p.adjustments)-len(d.Adjustments):]
	if q.drawn < q.MinTokens {
		for _, token := range q.Early {
			d.Adjustments[q.adjustments.index[token]].Bias = device.Banned
		}
	}
	q.draw = int32(len(p.Draws))
	q.drawn++
	p.add(q, d)
	return true
}

func (p *Plan) add(q *sequence, d device.Draw) {
	p.Draws = append(p.Draws, d)
	p.owners = append(p.owners, q)
}
