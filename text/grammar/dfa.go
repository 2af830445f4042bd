package grammar

import (
	"encoding/binary"
	"slices"
	"sort"
	"unicode"
)

// A dfa is an automaton over characters that starts in state 0. Every state can
// reach one that accepts, so one that accepts nothing has no states.
type dfa struct{ states []dfaState }

type dfaState struct {
	edges   []edge[int32] // sorted, disjoint and free of surrogates
	accepts bool
}

// An edge leads to a state on the characters from lo to hi.
type edge[S any] struct {
	lo, hi rune
	to     S
}

const (
	firstSurrogate, firstLowSurrogate, lastSurrogate = 0xd800, 0xdc00, 0xdfff
	characterCount                                   = unicode.MaxRune + 1 - (lastSurrogate + 1 - firstSurrogate)
)

// appendRange appends the edges for the characters from lo to hi, if there are any.
func appendRange[S any](edges []edge[S], lo, hi rune, to S) []edge[S] {
	for _, e := range []edge[S]{{lo, min(hi, firstSurrogate-1), to}, {max(lo, lastSurrogate+1), hi, to}} {
		if e.lo <= e.hi {
			edges = append(edges, e)
		}
	}
	return edges
}

// explore builds the automaton whose states are the values reachable from start.
// It stops early, with a useless result, if the work runs out.
func explore[S comparable](work *budget, start S, visit func(S) (edges []edge[S], accepts bool)) *dfa {
	var states []dfaState
	found, index := []S{start}, map[S]int32{start: 0}
	for i := 0; i < len(found); i++ {
		edges, accepts := visit(found[i])
		if !work.spend(4 + len(edges)) {
			return &dfa{}
		}
		state := dfaState{accepts: accepts}
		for _, e := range edges {
			to, ok := index[e.to]
			if !ok {
				work.spend(8)
				to = int32(len(found))
				found, index[e.to] = append(found, e.to), to
			}
			if last := len(state.edges) - 1; last >= 0 && state.edges[last].to == to && state.edges[last].hi+1 == e.lo {
				state.edges[last].hi = e.hi
			} else {
				state.edges = append(state.edges, edge[int32]{e.lo, e.hi, to})
			}
		}
		states = append(states, state)
	}
	return &dfa{trim(states)}
}

// trim cuts the edges into states from which nothing is accepted.
func trim(states []dfaState) []dfaState {
	distance := distances(states)
	if distance[0] == unlimited {
		return nil
	}
	for i := range states {
		states[i].edges = slices.DeleteFunc(states[i].edges, func(e edge[int32]) bool { return distance[e.to] == unlimited })
	}
	return states
}

// from returns the edges of a state that end at or after r.
func (d *dfa) from(state int32, r rune) []edge[int32] {
	edges := d.states[state].edges
	return edges[sort.Search(len(edges), func(i int) bool { return edges[i].hi >= r }):]
}

func (d *dfa) step(state int32, r rune) (to int32, ok bool) {
	if edges := d.from(state, r); len(edges) > 0 && edges[0].lo <= r {
		return edges[0].to, true
	}
	return 0, false
}

func (d *dfa) empty() bool { return len(d.states) == 0 }

func (d *dfa) matches(text string) bool {
	state, ok := int32(0), !d.empty()
	for _, r := range text {
		if ok {
			state, ok = d.step(state, r)
		}
	}
	return ok && d.states[state].accepts
}

// total reports whether any text can be continued into one that is accepted.
func (d *dfa) total() bool {
	for _, s := range d.states {
		var covered rune
		for _, e := range s.edges {
			covered += e.hi - e.lo + 1
		}
		if covered != characterCount {
			return false
		}
	}
	return true
}

func intersect(work *budget, a, b *dfa) *dfa {
	if a.empty() || b.empty() {
		return &dfa{}
	}
	return explore(work, [2]int32{}, func(s [2]int32) (edges []edge[[2]int32], accepts bool) {
		for _, x := range a.states[s[0]].edges {
			for _, y := range b.from(s[1], x.lo) {
				if y.lo > x.hi {
					break
				}
				edges = append(edges, edge[[2]int32]{max(x.lo, y.lo), min(x.hi, y.hi), [2]int32{x.to, y.to}})
			}
		}
		work.spend(len(a.states[s[0]].edges))
		return edges, a.states[s[0]].accepts && b.states[s[1]].accepts
	})
}

// oneOfWords accepts exactly the words.
func oneOfWords(work *budget, words ...string) *dfa {
	if len(words) == 0 {
		return &dfa{}
	}
	states := []dfaState{{}}
	for _, word := range slices.Sorted(slices.Values(words)) {
		if !work.spend(1 + len(word)) {
			return &dfa{}
		}
		var at int32
		for _, r := range word {
			if edges := states[at].edges; len(edges) == 0 || edges[len(edges)-1].lo != r {
				states[at].edges = append(edges, edge[int32]{r, r, int32(len(states))})
				states = append(states, dfaState{})
			}
			at = states[at].edges[len(states[at].edges)-1].to
		}
		states[at].accepts = true
	}
	return &dfa{states}
}

// noneOfWords accepts every text but the words.
func noneOfWords(work *budget, words ...string) *dfa {
	return complement(work, oneOfWords(work, words...))
}

// complement accepts the texts that d does not.
func complement(work *budget, d *dfa) *dfa {
	other := int32(len(d.states))
	var states []dfaState
	for _, s := range slices.Concat(d.states, []dfaState{{}}) {
		if !work.spend(2 + len(s.edges)) {
			return &dfa{}
		}
		var edges []edge[int32]
		var next rune
		for _, e := range s.edges {
			edges, next = append(appendRange(edges, next, e.lo-1, other), e), e.hi+1
		}
		states = append(states, dfaState{appendRange(edges, next, unicode.MaxRune, other), !s.accepts})
	}
	return &dfa{trim(states)}
}

// anyOfRanges accepts any text of the characters in some ranges, each given as its first and its last.
func anyOfRanges(ends ...rune) *dfa {
	state := dfaState{accepts: true}
	for pair := range slices.Chunk(ends, 2) {
		state.edges = appendRange(state.edges, pair[0], pair[1], 0)
	}
	return &dfa{[]dfaState{state}}
}

// endless reports whether every text that is accepted is the start of another.
func (d *dfa) endless() bool {
	return !slices.ContainsFunc(d.states, func(s dfaState) bool { return s.accepts && len(s.edges) == 0 })
}

// words returns the texts that d accepts, if there are no more than limit.
func (d *dfa) words(work *budget, limit int) (words []string, all bool) {
	var text []rune
	var visit func(state int32) bool
	visit = func(state int32) bool {
		if d.states[state].accepts {
			words = append(words, string(text))
			work.spend(len(text) / 16)
		}
		if len(words) > limit || len(text) > len(d.states) || !work.spend(1) { // a longer text has gone round a loop
			return false
		}
		for _, e := range d.states[state].edges {
			for r := e.lo; r <= e.hi; r++ {
				text = append(text, r)
				if !visit(e.to) {
					return false
				}
				text = text[:len(text)-1]
			}
		}
		return true
	}
	all = visit(0)
	return words, all
}

// edgeCount is the size of d, counting each state as an edge too.
func (d *dfa) edgeCount() (n int) {
	for _, state := range d.states {
		n += 1 + len(state.edges)
	}
	return n
}

// alike returns, for each state, the first one that can read the same texts of up to depth characters.
func (d *dfa) alike(work *budget, depth int) []int32 {
	first := make([]int32, len(d.states)) // for a depth of 0
	var key []byte
	for classes := 1; depth > 0 && work.spend(len(d.states)+d.edgeCount()/16); depth-- {
		byEdges, next := map[string]int32{}, make([]int32, len(d.states))
		for i, state := range d.states {
			key = key[:0]
			for _, e := range state.edges {
				for _, n := range [...]int32{e.lo, e.hi, first[e.to]} {
					key = binary.LittleEndian.AppendUint32(key, uint32(n))
				}
			}
			if _, seen := byEdges[string(key)]; !seen {
				byEdges[string(key)] = int32(i)
			}
			next[i] = byEdges[string(key)]
		}
		if first = next; len(byEdges) == classes {
			break
		}
		classes = len(byEdges)
	}
	return first
}

// distances returns, for each state, the fewest characters that lead to one that accepts.
func distances(states []dfaState) []int32 {
	sources, distance := make([][]int32, len(states)), make([]int32, len(states))
	var queue []int32
	for i, s := range states {
		if s.accepts {
			queue = append(queue, int32(i))
		} else {
			distance[i] = unlimited
		}
		for _, e := range s.edges {
			sources[e.to] = append(sources[e.to], int32(i))
		}
	}
	for i := 0; i < len(queue); i++ {
		for _, source := range sources[queue[i]] {
			if distance[source] == unlimited {
				distance[source] = distance[queue[i]] + 1
				queue = append(queue, source)
			}
		}
	}
	return distance
}
