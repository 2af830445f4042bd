package model

import "slices"

// partition divides a dimension among the ranks.
type partition struct {
	counts []int // for each rank
	lo, hi int   // this rank's part
	total  int
}

// divide deals out total in whole units, as evenly as it can. The last unit may be short.
func (b *builder) divide(total, unit int) partition {
	p := partition{counts: make([]int, b.ranks)}
	p.deal(total, unit, b.rank)
	return p
}

// deal is divide into an existing partition.
func (p *partition) deal(total, unit, rank int) {
	units, ranks := (total+unit-1)/unit, len(p.counts)
	edge := func(r int) int { return min((units*r+ranks-1)/ranks*unit, total) }
	for r := range p.counts {
		p.counts[r] = edge(r+1) - edge(r)
	}
	p.lo, p.hi, p.total = edge(rank), edge(rank+1), total
}

// cuts reports whether some rank's part starts inside a group of that size. A size of 0 is no groups.
func (p partition) cuts(group int) bool {
	lo := 0
	for _, count := range p.counts {
		if count > 0 && group > 0 && lo%group != 0 {
			return true
		}
		lo += count
	}
	return false
}

// divideOutputs divides a matrix's outputs at the boundaries that kernels and
// cache lines like, unless it is so small that this would be lopsided.
func (b *builder) divideOutputs(total int) partition {
	unit := 32
	for unit > 1 && total < 2*unit*b.ranks {
		unit /= 2
	}
	return b.divide(total, unit)
}

// divideInputs divides the inputs of a projection whose weight has groups of that size, or none. Where the
// split cuts the weight, it cuts whole groups or else large parts of them, so that few scales are repeated.
// That may give the busiest rank an eighth more than divideOutputs would.
func (b *builder) divideInputs(total, group int) partition {
	even := b.divideOutputs(total)
	for unit := group; b.Split == ByInput && unit > 1 && unit%2 == 0; unit /= 2 {
		if !slices.ContainsFunc(even.counts[:b.ranks-1], func(count int) bool { return count%unit != 0 }) {
			break
		}
		if p := b.divide(total, unit); 8*slices.Max(p.counts) <= 9*slices.Max(even.counts) {
			return p
		}
	}
	return even
}
