package grammar

import "slices"

// mask returns the tokens that s can read. The caller holds v.mu.
func (v *Vocabulary) mask(s *state) []uint64 {
	if s.mask != nil {
		return s.mask
	}
	v.cache.makeRoom()
	if frames := farFromLimits(s, len(v.path)); frames != nil {
		v.cache.keepMask(s, v.mask(v.cache.intern(frames)))
		return s.mask
	}
	if parts := apart(s); parts != nil {
		union := make([]uint64, len(v.scratch))
		for _, frames := range parts {
			for i, word := range v.mask(v.cache.intern(frames)) {
				union[i] |= word
			}
		}
		v.cache.keepMask(s, union)
		return s.mask
	}
	v.startMask(s)
	v.walk(&v.other, s)
	if s.complete {
		for _, id := range v.ends {
			allow(v.scratch, id)
		}
	}
	v.cache.keepMask(s, v.scratch)
	return s.mask
}

// startMask sets v.scratch to the plain tokens that s can read. None leaves a string, so within
// a pattern they are the same wherever that stands, in whichever schema.
func (v *Vocabulary) startMask(s *state) {
	if room, known := plainRoom(s); known {
		copy(v.scratch, v.plainUpTo[room])
		return
	}
	var place inPattern
	if len(s.frames) == 1 && s.frames[0].shape.pattern != nil {
		place = inPattern{*s.frames[0].shape.pattern, s.frames[0].position}
		place.shape = nil
	}
	if known := v.cache.plain[place]; known != nil {
		copy(v.scratch, known)
		return
	}
	clear(v.scratch)
	if v.walk(&v.plain, s); place != (inPattern{}) {
		v.cache.plain[place] = v.cache.share(v.scratch)
	}
}

// farFromLimits returns frames with the mask of s, or nil if it finds none simpler.
// While no token of reach bytes can bring a string near its greatest length, one
// length is as good as another, and a long string need not pay for a mask at each.
func farFromLimits(s *state, reach int) (frames []frame) {
	for i, f := range s.frames {
		if f.shape.kind != stringShape || f.count <= f.shape.size.min {
			continue
		}
		if toEnd := len(f.shape.chars.states); int(f.shape.size.max-f.count) > reach+toEnd {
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

// walk allows, in v.scratch, the tokens of t that s can read.
func (v *Vocabulary) walk(t *trie, s *state) {
	path, dead := v.path, v.cache.dead
	path[0] = s
	for i := 0; i < len(t.nodes); {
		node := &t.nodes[i]
		var next *state
		if known := path[node.depth].next; known != nil {
			next = known[node.label]
		}
		if next == nil {
			next = v.cache.follow(path[node.depth], node.label)
		}
		if next == dead {
			i = int(node.end)
			continue
		}
		if node.branch >= 0 {
			if next.run == nil {
				next.run = new(runOf(next))
			}
			if b := &t.branches[node.branch]; next.run.holds(&b.run) {
				for _, id := range t.ids[b.first:b.end] {
					allow(v.scratch, id)
				}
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
}
