package grammar

import (
	"fmt"
	"slices"
	"unsafe"

	"github.com/zeebo/xxh3"
)

// A mask is the tokens that a state can read, and what it costs to find them.
type mask struct {
	words []uint64 // nil if that is more than maxMaskTicks
	ticks int      // in all
	bill  []charge // the same, divided by the results that other masks may share
}

// include adds the cost of a part, and reports whether m is still within its limit.
func (m *mask) include(part *mask) bool {
	m.ticks += part.ticks
	m.bill = append(m.bill, part.bill...)
	return part.words != nil && m.ticks <= maxMaskTicks
}

func (m *mask) charge(result uint64, ticks int) {
	m.ticks += ticks
	m.bill = append(m.bill, charge{result, ticks})
}

// mask returns the tokens that s can read. The caller holds v.mu.
func (v *Vocabulary) mask(s *state) *mask {
	if s.mask != nil {
		return s.mask
	}
	if s == v.cache.tooWide {
		return &mask{}
	}
	v.cache.makeRoom()
	var m *mask
	if frames := farFromLimits(s, len(v.path)); frames != nil {
		m = v.union(s, [][]frame{frames})
	} else if parts := apart(s); parts != nil {
		m = v.union(s, parts)
	} else {
		m = v.walkAll(v.cache.current(s))
	}
	s.mask = m
	v.cache.filled = append(v.cache.filled, s)
	v.cache.bytes += int(unsafe.Sizeof(*m)) + len(m.bill)*int(unsafe.Sizeof(charge{}))
	return m
}

// union returns the mask of s, whose tokens are those that any of the parts can read.
func (v *Vocabulary) union(s *state, parts [][]frame) *mask {
	m := new(mask)
	var masks [][]uint64
	ticks := 0
	for _, frames := range parts {
		next := v.cache.stateOf(frames)
		ticks += v.cache.ticks
		part := v.mask(next)
		if !m.include(part) {
			return &mask{}
		}
		masks = append(masks, part.words)
	}
	if len(masks) == 1 {
		m.words = masks[0]
	} else {
		clear(v.scratch)
		for _, words := range masks {
			for i, word := range words {
				v.scratch[i] |= word
			}
		}
		m.words = v.cache.share(v.scratch)
		ticks += ticksToKeepMask + len(masks)*len(v.scratch)/8
	}
	m.charge(s.id.Lo, ticks)
	return m
}

// walkAll returns the mask of s, by trying the tokens.
func (v *Vocabulary) walkAll(s *state) *mask {
	m := new(mask)
	if !v.startMask(m, s) {
		return &mask{}
	}
	m.charge(s.id.Lo, ticksToKeepMask+v.walk(&v.other, s, maxMaskTicks-m.ticks))
	if m.ticks > maxMaskTicks {
		return &mask{}
	}
	if s.complete {
		for _, id := range v.ends {
			allow(v.scratch, id)
		}
	}
	m.words = v.cache.share(v.scratch)
	return m
}

// startMask sets v.scratch to the plain tokens that s can read, charges m for that, and reports whether m is within its limit.
// No plain token leaves a string, so within a pattern they are the same wherever that stands, in whichever schema.
func (v *Vocabulary) startMask(m *mask, s *state) bool {
	if room, known := plainRoom(s); known {
		copy(v.scratch, v.plainUpTo[room])
		return true
	}
	clear(v.scratch)
	f := s.frames[0]
	if len(s.frames) > 1 || f.shape.pattern == nil {
		m.charge(s.id.Hi, v.walk(&v.plain, s, maxMaskTicks))
		return m.ticks <= maxMaskTicks
	}
	// Every step of a long repeat, such as [a-z]{1,500}, is a state of its own, and most allow the same tokens.
	if f.phase == inString && f.freeOfSize() {
		f.at, f.count = f.shape.alike[f.at], f.shape.size.min
	}
	place := inPattern{*f.shape.pattern, f.position}
	place.shape = nil
	plain := v.cache.plain[place]
	if plain == nil {
		plain = new(mask)
		plain.charge(place.hash(), v.walk(&v.plain, v.cache.stateOf([]frame{f}), maxMaskTicks))
		plain.words = v.cache.share(v.scratch)
		v.cache.plain[place] = plain
	}
	copy(v.scratch, plain.words)
	return m.include(plain)
}

// freeOfSize reports whether a string's size rules out no plain token, here or at its least length.
func (p *position) freeOfSize() bool {
	s := p.shape
	return (p.count >= s.size.min || !s.tight) && s.size.max-max(p.count, s.size.min) > maxPlain+s.farthest
}

func (p inPattern) hash() uint64 {
	fields := fmt.Appendf(nil, "%d %d %d %d %d", p.phase, p.left, p.at, p.count, p.code)
	return xxh3.HashSeed(fields, p.pattern.Lo)
}

// farFromLimits returns frames with the mask of s, or nil if it finds none simpler.
// While no token of reach bytes can bring a string near its greatest length, one
// length is as good as another, and a long string need not pay for a mask at each.
func farFromLimits(s *state, reach int) (frames []frame) {
	for i, f := range s.frames {
		if f.shape.kind != stringShape || f.count <= f.shape.size.min {
			continue
		}
		if int(f.shape.size.max-f.count) > reach+int(f.shape.farthest) {
			if frames == nil {
				frames = slices.Clone(s.frames)
			}
			frames[i].count = f.shape.size.min
		}
	}
	return frames
}

// apart divides the frames of s, if several are within patterns, so that each of those is alone. Read together,
// they would make a state for every combination of their own that some token reaches, which may be one for each token.
func apart(s *state) (parts [][]frame) {
	var rest []frame
	for _, f := range s.frames {
		if f.shape.pattern != nil {
			parts = append(parts, []frame{f})
		} else {
			rest = append(rest, f)
		}
	}
	if len(parts) < 2 {
		return nil
	}
	if rest != nil {
		parts = append(parts, rest)
	}
	return parts
}

// plainRoom returns n if s reads exactly the plain tokens of up to n characters.
func plainRoom(s *state) (n int32, known bool) {
	known = true
	for _, f := range s.frames {
		if f.phase == inString && f.shape.open {
			n = max(n, min(maxPlain, f.shape.size.max-f.count))
		} else {
			known = false
		}
	}
	return n, known || n == maxPlain
}

// walk allows, in v.scratch, the tokens of t that s can read. It returns what that would
// cost with an empty cache, and gives up once that is over the limit.
func (v *Vocabulary) walk(t *trie, s *state, limit int) (ticks int) {
	defer v.endWalk()
	path, dead := v.path, v.cache.dead
	path[0] = s
	for i := 0; i < len(t.nodes); ticks++ {
		node := &t.nodes[i]
		from := path[node.depth]
		if !from.reads.has(node.label) {
			i = int(node.end)
			continue
		}
		if !from.tried.has(node.label) {
			if ticks += v.try(from, node.label); ticks > limit {
				return ticks
			}
		}
		next := from.moves.to[node.label]
		if next == dead {
			i = int(node.end)
			continue
		}
		if node.branch >= 0 {
			if !next.asked {
				ticks += v.askRun(next)
			}
			if b := &t.branches[node.branch]; next.run.holds(&b.run) {
				for _, id := range t.ids[b.first:b.end] {
					allow(v.scratch, id)
				}
				ticks += (b.end - b.first) / 8
				i = int(node.end)
				continue
			}
		}
		if node.id >= 0 {
			allow(v.scratch, node.id)
		}
		path[node.depth+1] = next
		i++
	}
	return ticks
}

// try makes a move for the first time in a walk, and returns its cost.
func (v *Vocabulary) try(s *state, b byte) int {
	next, ticks := v.cache.follow(s, b)
	if next == v.cache.tooWide {
		return maxMaskTicks + 1
	}
	if s.tried == (letters{}) {
		v.touched = append(v.touched, s)
		ticks += ticksToOpenState
	}
	s.tried.add(b)
	return ticks
}

// askRun gives s its run for the first time in a walk, and returns its cost.
func (v *Vocabulary) askRun(s *state) int {
	if s.run == nil {
		s.run = new(run)
		*s.run, s.runTicks = runOf(s)
	}
	s.asked = true
	v.touched = append(v.touched, s)
	return s.runTicks
}

func (v *Vocabulary) endWalk() {
	for _, s := range v.touched {
		s.tried, s.asked = letters{}, false
	}
	clear(v.touched)
	v.touched = v.touched[:0]
}
