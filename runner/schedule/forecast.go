package schedule

import (
	"cmp"
	"slices"

	"lockstep/device"
)

const (
	// rememberedAnswers is how many of the latest answers predict the lengths of those to come.
	rememberedAnswers = 256
	// unknownAnswer is the length that is expected until answers have ended, and at least for those that MaxTokens cuts.
	unknownAnswer = 1024
	// pacedWaves is how many cachefuls of sequences must wait for pacing to gain more than its slow start costs.
	pacedWaves = 4
	// leastQuantile leaves out the shortest, as a share of 2^32. With them the cache would run out as often as not.
	leastQuantile = 1 << 29
)

// forecast predicts how the sequences will fill the cache. Short ones give their pages to long ones as they end,
// so more can run at once than could all reach their MaxTokens. A wrong prediction costs speed, and nothing else.
type forecast struct {
	latest, sorted [rememberedAnswers]int // lengths of answers
	oldest         int                    // in latest
	quantile       uint32                 // the last that was given out

	// Once a plan has looked ahead, these have each cache group's sequences and available pages as they were then.
	looked    bool
	outlooks  [device.MaxCacheGroups][]outlook // the first to end come first
	available [device.MaxCacheGroups]int

	credit int // for paced sequences: the pages that the cache has offered, pass by pass, less those that they will use
}

func newForecast(l Limits) (f forecast) {
	for i := range f.latest {
		f.latest[i], f.sorted[i] = unknownAnswer, unknownAnswer
	}
	for i := range l.Groups {
		f.outlooks[i] = make([]outlook, 0, l.Sequences+1)
	}
	return f
}

func (f *forecast) newPlan(pages int) { f.looked, f.credit = false, min(f.credit+pages, pages) }

// nextQuantile steps by the golden ratio, which spreads any run of sequences evenly.
func (f *forecast) nextQuantile() uint32 {
	f.quantile += 0x9e3779b9
	return leastQuantile + uint32(uint64(f.quantile)*(1<<32-leastQuantile)>>32)
}

// remember takes the length of an answer that has ended.
func (f *forecast) remember(q *sequence) {
	length := q.drawn
	if q.drawn == q.prompt.MaxTokens {
		length = max(length, unknownAnswer)
	}
	old, _ := slices.BinarySearch(f.sorted[:], f.latest[f.oldest])
	others := slices.Delete(f.sorted[:], old, old+1)
	at, _ := slices.BinarySearch(others, length)
	_ = slices.Insert(others, at, length) // in place
	f.latest[f.oldest], f.oldest = length, (f.oldest+1)%rememberedAnswers
}

// picksLeft is how many more q is expected to make: as one of the remembered answers that were longer than it is so far.
func (f *forecast) picksLeft(q *sequence) int {
	if q.fixedLength() {
		return q.prompt.MaxTokens - q.drawn
	}
	length := max(2*q.drawn, unknownAnswer)
	if shorter, _ := slices.BinarySearch(f.sorted[:], q.drawn+1); shorter < rememberedAnswers {
		length = f.sorted[shorter+int(uint64(q.quantile)*uint64(rememberedAnswers-shorter)>>32)]
	}
	return min(max(length, q.MinTokens), q.prompt.MaxTokens) - q.drawn
}

// fixedLength reports whether no token can end q before its MaxTokens.
func (q *sequence) fixedLength() bool { return len(q.Stops) == 0 && q.NewGuide == nil }

// outlook is what is expected of a sequence in one cache group.
type outlook struct {
	passes int // until its pages are free
	grows  int // positions in each pass
	lacks  int // positions for which it has no page yet, rounded up to whole pages at any length
	own    int // pages that its end frees
}

// mayStart reports whether each group is expected to hold q, which waits, and the running sequences until all have ended.
// If so, it counts on q to start.
func (s *Scheduler) mayStart(q *sequence) bool {
	a, cost := &s.cache, 0
	hit, _ := a.longestHit(q, q.reusable()/a.pageSize)
	if s.paces(q, hit) {
		if s.credit <= 0 {
			return false
		}
		cost = s.averagePages(q, hit) * (q.prompt.MaxTokens - q.drawn)
	}
	if !s.looked {
		s.lookAhead()
	}
	for i := range a.groups {
		g := &a.groups[i]
		own := s.outlookOf(q, g, a.sharedStart(q, g, hit), 0)
		at, _ := slices.BinarySearchFunc(s.outlooks[i], own, byEnd)
		s.outlooks[i] = slices.Insert(s.outlooks[i], at, own)
		if !peakWithin(s.outlooks[i], s.available[i], a.pageSize) {
			return false
		}
	}
	s.credit -= cost
	return true
}

// paces reports whether q must start no sooner than the cache can take such sequences on average. Those of one fixed length would
// otherwise start and end in waves, between which it is half empty. To spread them out takes as long as a wave, so several must wait.
func (s *Scheduler) paces(q *sequence, hit int) bool {
	g := &s.cache.groups[0]
	atOnce := g.Pages / s.averagePages(q, hit)
	return q.fixedLength() && g.Window == 0 && atOnce < s.limits.Sequences && len(s.waiting) >= pacedWaves*atOnce
}

// averagePages is those that q will hold beyond its first hit, over its life, if it reaches its MaxTokens.
func (s *Scheduler) averagePages(q *sequence, hit int) int {
	return max(pagesOf(q.length()+(q.prompt.MaxTokens-q.drawn)/2, s.cache.pageSize)-hit, 0) + 1
}

func (s *Scheduler) lookAhead() {
	s.looked = true
	for i := range s.cache.groups {
		g, outlooks := &s.cache.groups[i], s.outlooks[i][:0]
		for _, q := range s.running {
			outlooks = append(outlooks, s.outlookOf(q, g, len(q.table.pages[i]), s.cache.ownPages(q, i)))
		}
		slices.SortFunc(outlooks, byEnd)
		s.outlooks[i], s.available[i] = outlooks, g.available()
	}
}

func byEnd(x, y outlook) int { return cmp.Compare(x.passes, y.passes) }

// outlookOf is for a sequence that has so many pages, and holds some of them alone.
func (s *Scheduler) outlookOf(q *sequence, g *group, pages, own int) outlook {
	size, picks := s.cache.pageSize, s.picksLeft(q)
	// Its prompt may take some passes yet, and its last pick is committed one pass late.
	o := outlook{passes: picks + (q.length()-q.planned)/s.limits.Rows + 2, own: own}
	if g.Window == 0 {
		o.grows, o.lacks = 1, q.length()-pages*size+size-1
		return o
	}
	// A window may leave pages that others still hold, so it counts only on using its own again.
	tokens := q.length() + picks
	o.lacks = size * max(min(pagesOf(tokens, size)-pages, g.Need(tokens, size)-own), 0)
	return o
}

// peakWithin reports whether so many further pages are enough. The need is greatest just before some sequence ends.
func peakWithin(outlooks []outlook, available, pageSize int) bool {
	var lacks, growing, freed int
	for _, o := range outlooks {
		lacks, growing = lacks+o.lacks, growing+o.grows
	}
	for _, o := range outlooks {
		if (lacks+growing*o.passes)/pageSize > available+freed {
			return false
		}
		lacks, growing, freed = lacks-o.lacks, growing-o.grows, freed+o.own
	}
	return true
}
