package generate

import (
	"cmp"
	"slices"

	"lockstep/device"
	"lockstep/model/modeldir"
	"lockstep/runner/schedule"
)

// allocCaches gives any recurrent state its slots, and each of the model's cache groups as many pages as every rank can offer.
func (r *Runner) allocCaches(l Limits) error {
	// Ranks on one host may share its memory, so none looks before all have their weights.
	if _, err := r.leastOffer(0); err != nil {
		return err
	}
	budget, err := r.kvBudget(l)
	if err != nil {
		return err
	}
	slot, page := r.decoder.StateBytes(), pageOfEach(r.demands())
	if slot > 0 {
		if budget < slot+page {
			return modeldir.TooLarge("%s for the KV cache is less than one sequence's recurrent state of %s and one page of %s; allow more memory",
				modeldir.IBytes(budget), modeldir.IBytes(slot), modeldir.IBytes(page))
		}
		if budget, err = r.allocStates(budget); err != nil {
			return err
		}
	}
	if budget < page {
		return modeldir.TooLarge("%s for the KV cache is less than one page of %s; allow more memory", modeldir.IBytes(budget), modeldir.IBytes(page))
	}
	specs := r.decoder.CacheSpecs()
	for i, offer := range dividePages(budget, r.demands()) {
		pages, err := r.leastOffer(offer)
		if err != nil {
			return err
		}
		r.limits.Groups = append(r.limits.Groups, schedule.CacheGroup{Window: specs[i].Window, Pages: pages})
	}
	r.caches = make([]device.Cache, len(specs))
	for i, spec := range specs {
		if r.caches[i], err = r.Device.NewCache(spec, r.limits.Groups[i].Pages); err != nil {
			return err
		}
	}
	return nil
}

// leastOffer is the least of what all ranks pass.
func (r *Runner) leastOffer(offer int) (int, error) {
	offers := make([]uint64, r.Group.Size())
	err := r.Group.Exchange(uint64(offer), offers)
	return int(slices.Min(offers)), err
}

// kvBudget is the bytes that this rank may give to all its caches.
func (r *Runner) kvBudget(l Limits) (int, error) {
	free, err := r.Device.Available()
	if err != nil {
		return 0, err
	}
	if l.KVBytes > free {
		return 0, modeldir.TooLarge("--kv-cache-memory-bytes asks for %s, and the weights leave %s for each rank", modeldir.IBytes(l.KVBytes), modeldir.IBytes(free))
	}
	return cmp.Or(l.KVBytes, max(int(l.KVShare*float64(free))-l.Headroom, 0)), nil
}

// demand is what a cache group could do with memory.
type demand struct {
	windowed  bool
	pageBytes int
	longest   int // pages with which the longest request runs at full speed
	most      int // pages that all running sequences and the prefix cache could use
}

// demands has an entry for each cache group.
func (r *Runner) demands() (demands []demand) {
	for _, spec := range r.decoder.CacheSpecs() {
		demands = append(demands, r.demandOf(spec))
	}
	return demands
}

func (r *Runner) demandOf(spec device.CacheSpec) demand {
	l := &r.limits
	perSequence := r.model.MaxModelLen()/l.PageSize + 2
	chunk := 0 // what a window holds beyond its own pages, in a pass over a prompt
	if spec.Window > 0 {
		window := spec.Window/l.PageSize + 2
		chunk = min(l.Rows/l.PageSize+1, max(perSequence-window, 0))
		perSequence = min(perSequence, window)
	}
	running := (l.Sequences+1)*perSequence + chunk
	return demand{
		windowed: spec.Window > 0, pageBytes: r.Device.PageBytes(spec),
		longest: perSequence + chunk, most: running + min(l.Reserve, running),
	}
}

// pageOfEach is the bytes of one page in every group.
func pageOfEach(demands []demand) (bytes int) {
	for _, d := range demands {
		bytes += d.pageBytes
	}
	return bytes
}

// dividePages returns how many pages each group gets of a budget of bytes.
//
// Sequences shorter than the windows need as many pages in one group as in another, and longer ones
// need more in the full group. Their lengths are not known yet. So the groups get equal numbers,
// except that window groups give up what they cannot use, and what the longest request needs.
// If that request would not fit even so, they keep half for the sake of short ones.
func dividePages(budget int, demands []demand) []int {
	equal := budget / pageOfEach(demands)
	longestBytes := 0
	for _, d := range demands {
		longestBytes += d.longest * d.pageBytes
	}
	keep := 0
	if longestBytes > budget {
		keep = equal / 2
	}

	pages := make([]int, len(demands))
	// raise takes the groups of one kind towards a number of pages, as far as the budget lasts.
	raise := func(windowed bool, target func(demand) int) {
		for i, d := range demands {
			if d.windowed == windowed {
				wanted := max(min(target(d), d.most)-pages[i], 0)
				more := min(wanted, budget/d.pageBytes)
				pages[i] += more
				budget -= more * d.pageBytes
			}
		}
	}
	const full, window = false, true
	raise(window, func(d demand) int { return max(keep, min(d.longest, equal)) })
	raise(full, func(d demand) int { return max(equal, d.longest) })
	raise(window, func(demand) int { return equal })
	raise(full, func(d demand) int { return d.most })
	raise(window, func(d demand) int { return d.most })
	return pages
}

// KVTokens is the number of positions that the KV cache holds: those of the smallest group that bounds
// a sequence's length. A group that holds a whole window does not, and counts only if all are such.
func (r *Runner) KVTokens() int {
	var all, bounding []int
	for _, g := range r.limits.Groups {
		tokens := g.Pages * r.limits.PageSize
		all = append(all, tokens)
		if g.Need(tokens+1, r.limits.PageSize) > g.Pages {
			bounding = append(bounding, tokens)
		}
	}
	if len(bounding) == 0 {
		return slices.Min(all)
	}
	return slices.Min(bounding)
}
