package grammar

import (
	"math/bits"
	"slices"
	"unicode"
	"unicode/utf8"
)

// A run is the plain texts that have up to some number of characters, all from some letters.
type run struct {
	letters letters
	length  int
}

// letters is a set of characters, by their first byte in UTF-8.
type letters [4]uint64

func (l *letters) add(b byte) { l[b/64] |= 1 << (b % 64) }

func (l *letters) has(b byte) bool { return l[b/64]>>(b%64)&1 != 0 }

func lettersIn(text string) (l letters) {
	for _, b := range []byte(text) {
		l.add(b)
	}
	return l
}

// asciiRange returns those of the characters from lo to hi that are ASCII.
func asciiRange(lo, hi rune) (l letters) {
	for word := range rune(2) {
		if first, last := max(lo-64*word, 0), min(hi-64*word, 63); first <= last {
			l[word] = ^uint64(0) >> (63 - last + first) << first
		}
	}
	return l
}

func (l letters) and(m letters) letters {
	return letters{l[0] & m[0], l[1] & m[1], l[2] & m[2], l[3] & m[3]}
}

func (l letters) or(m letters) letters {
	return letters{l[0] | m[0], l[1] | m[1], l[2] | m[2], l[3] | m[3]}
}

// lowerCase counts the letters from a to z.
func (l letters) lowerCase() int { return bits.OnesCount64(l[1] >> ('a' - 64) & (1<<26 - 1)) }

func (r *run) holds(other *run) bool {
	return other.length <= r.length && r.letters.and(other.letters) == other.letters
}

func (r *run) widen(other *run) {
	r.letters, r.length = r.letters.or(other.letters), max(r.length, other.length)
}

// mostRunTicks is the work after which runOf settles for what it has.
const mostRunTicks = 100_000

// runOf returns texts that s is sure to read, which need not be all that it does, and the cost of finding them.
func runOf(s *state) (longest run, ticks int) {
	for _, f := range s.frames {
		if ticks++; f.phase == inString && ticks < mostRunTicks {
			if r := f.run(&ticks); r.length > longest.length {
				longest = r
			}
		}
	}
	return longest, ticks
}

// mostReached bounds the states that run follows at once.
const mostReached = 16

// run starts with the characters that a string reads as it does some lower-case letter, and drops those that
// could fail later. It stops short of losing half of lower case: a pattern without that fits few tokens, and is quick to walk.
func (p position) run(ticks *int) (r run) {
	states := p.shape.chars.states
	var targets []int32
	for _, e := range states[p.at].edges {
		if e.lo <= 'z' && e.hi >= 'a' {
			targets = append(targets, e.to)
		}
	}
	for _, e := range states[p.at].edges {
		if *ticks++; slices.Contains(targets, e.to) {
			r.letters = r.letters.or(lettersOf(e, ticks))
		}
	}
	for reached := []int32{p.at}; r.length < maxPlain && *ticks < mostRunTicks; r.length++ {
		kept, next := r.letters, []int32(nil)
		for _, at := range reached {
			var readable letters
			for _, e := range states[at].edges {
				if l := lettersOf(e, ticks).and(kept); l != (letters{}) && p.leadsOn(e.to) {
					readable, next = readable.or(l), append(next, e.to)
				}
			}
			kept = readable
		}
		slices.Sort(next)
		if next = slices.Compact(next); kept.lowerCase() < 13 || len(next) > mostReached {
			break
		}
		count := p.shape.size.after(p.count)
		if count == p.count && slices.Equal(next, reached) {
			return run{kept, maxPlain}
		}
		r.letters, reached, p.count = kept, next, count
	}
	return r
}

// lettersOf returns the letters of which an edge has every character.
func lettersOf(e edge[int32], ticks *int) letters {
	const fewestWithOneLetter = 64 // of the characters of several bytes
	l := asciiRange(e.lo, e.hi)
	*ticks += 2
	if e.hi < utf8.RuneSelf || e.hi-e.lo+1 < fewestWithOneLetter {
		return l
	}
	*ticks += 15
	for b := byte(0xc2); b <= 0xf4; b++ {
		if lo, hi := startingWith(b); e.lo <= lo && hi <= e.hi {
			l.add(b)
		}
	}
	return l
}

// startingWith returns the range of the characters of several bytes whose first is b.
func startingWith(b byte) (lo, hi rune) {
	switch r := rune(b); {
	case b < 0xe0:
		return r & 0x1f << 6, r&0x1f<<6 | 0x3f
	case b == 0xed:
		return 0xd000, firstSurrogate - 1
	case b < 0xf0:
		return max(r&0xf<<12, 0x800), r&0xf<<12 | 0xfff
	default:
		return max(r&7<<18, 0x10000), min(r&7<<18|0x3ffff, unicode.MaxRune)
	}
}
