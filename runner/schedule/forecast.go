package schedule

import (
	"cmp"
	"slices"
)

const (
	// rememberedAnswers is how many of the latest answers predict the lengths of those to come.
	rememberedAnswers = 256
	// unknownAnswer is the length that is expected until answers have ended, and at least for those that MaxTokens cuts.
	unknownAnswer = 1024
	// leastQuantile leaves out the shortest, as a share of 2^32. With them the cache would run out as often as not.
	leastQuantile = 1 << 29
)

// forecast predicts how the sequences will fill the cache. Short ones give their pages to long ones as they end,
// so more can run at once than could all reach their MaxTokens. A wrong prediction costs speed, and nothing else.
type forecast struct {
	latest, sorted [rememberedAnswers]int // lengths of answers
	oldest         int                    // in latest
	quantile       uint32                 // the last that was given out
	outlooks       []outlook
}

func newForecast(l Limits) (f forecast) {
	for i := range f.latest {
		f.latest[i], f.sorted[i] = unknownAnswer, unknownAnswer
	}
	f.outlooks = make([]outlook, 0, l.Sequences+1)
	return f
}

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
	length := max(2*q.drawn, unknownAnswer)
	if shorter, _ := slices.BinarySearch(f.sorted[:], q.drawn+1); shorter < rememberedAnswers {
		length = f.sorted[shorter+int(uint64(q.quantile)*uint64(rememberedAnswers-shorter)>>32)]
	}
	return min(length, q.prompt.MaxTokens) - q.drawn
}

// outlook is what is expected of a sequence in one cache group.
type outlook struct {
	passes int // until its pages are free
	grows  int // positions in each pass
	lacks  int // positions for which it has no page yet, rounded up to whole pages at any length
	own    int // pages that its end frees
}

// peakFits reports whether each group is expected to hold q, which waits, and the running sequences until all have ended.
func (s *Scheduler) peakFits(q *sequence) bool {
	a := &s.cache
	hit, _ := a.longestHit(q, q.reusable()/a.pageSize)
	for i := range a.groups {
		g := &a.groups[i]
		s.outlooks = append(s.outlooks[:0], s.outlookOf(q, g, a.sharedStart(q, g, hit), 0))
		for _, other := range s.running {
			s.outlooks = append(s.outlooks, s.outlookOf(other, g, len(other.table.pages[i]), a.ownPages(other, i)))
		}
		if !peakWithin(s.outlooks, g.available(), a.pageSize) {
			return false
		}
	}
	return true
}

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
	var lacks, growing, freed, never int
	for _, o := range outlooks {
		lacks, growing, never = lacks+o.lacks, growing+o.grows, never+o.lacks+o.grows*o.passes
	}
	if never/pageSize <= available {
		return true // even if none gave a page back
	}
	slices.SortFunc(outlooks, func(x, y outlook) int { return cmp.Compare(x.passes, y.passes) })
	for _, o := range outlooks {
		if (lacks+growing*o.passes)/pageSize > available+freed {
			return false
		}
		lacks, growing, freed = lacks-o.lacks, growing-o.grows, freed+o.own
	}
	return true
}
