package grammar

import (
	"cmp"
	"encoding/binary"
	"slices"
	"unsafe"

	"github.com/zeebo/xxh3"
)

// A state is every reading of the output so far. States are made as they are
// first reached, and equal ones are shared.
type state struct {
	serial   uint64
	frames   []frame // never changed; none if the output cannot be completed
	complete bool    // the output is a whole value
	run      *run    // worked out on demand

	// These are worked out on demand, and dropped when the cache is full.
	next *[256]*state
	mask []uint64
}

// maxCacheBytes bounds the schemas, states and masks that a Vocabulary keeps.
const maxCacheBytes = 64 << 20

// A cache remembers what has been worked out. When it is full it forgets all of
// it, which costs time and changes no answer: a state that a matcher holds stays valid.
type cache struct {
	limit, bytes int
	serial       uint64
	starts       map[string]*state // by schema
	states       map[string]*state // by frames
	masks        map[uint64][]uint64
	plain        map[inPattern][]uint64 // the masks of plain tokens
	filled       []*state               // those with next or mask
	dead         *state
	frames       []frame // scratch
	key          []byte  // scratch
}

// inPattern is a position in a pattern, with no shape.
type inPattern struct {
	pattern xxh3.Uint128
	position
}

func newCache() cache {
	return cache{
		limit: maxCacheBytes, dead: &state{},
		starts: map[string]*state{}, states: map[string]*state{}, masks: map[uint64][]uint64{}, plain: map[inPattern][]uint64{},
	}
}

func (c *cache) makeRoom() {
	if c.bytes <= c.limit {
		return
	}
	for _, s := range c.filled {
		s.next, s.mask = nil, nil
	}
	clear(c.starts)
	clear(c.states)
	clear(c.masks)
	clear(c.plain)
	c.filled, c.bytes = nil, 0
}

func (c *cache) newState(frames []frame) *state {
	c.serial++
	return &state{serial: c.serial, frames: frames, complete: len(frames) > 0 && frames[0].phase == finished}
}

// start returns the state before any output. Its parent stands for the schema,
// and so keeps apart the states of schemas whose shapes have the same ids.
func (c *cache) start(root *rule) *state {
	whole := &shape{kind: wholeOutput, size: anyCount(), rest: entry{value: root}}
	return c.intern([]frame{{position{shape: whole, phase: beforeValue}, c.newState(nil)}})
}

// follow returns the state after b, which may be c.dead.
func (c *cache) follow(s *state, b byte) *state {
	if s.next == nil {
		s.next, c.filled = new([256]*state), append(c.filled, s)
		c.bytes += int(unsafe.Sizeof(*s.next))
	}
	if s.next[b] == nil {
		c.frames = c.frames[:0]
		for _, f := range s.frames {
			c.frames = c.step(c.frames, f, b)
		}
		s.next[b] = c.intern(c.frames)
	}
	return s.next[b]
}

// intern returns the state that has the frames, which it reorders. Frames that
// differ only in their parents become one, or else recursive alternatives that
// begin alike would double the frames at each level.
func (c *cache) intern(frames []frame) *state {
	if len(frames) == 0 {
		return c.dead
	}
	slices.SortFunc(frames, func(a, b frame) int {
		return cmp.Or(cmp.Compare(a.phase, b.phase), cmp.Compare(a.shape.id, b.shape.id), cmp.Compare(a.at, b.at),
			cmp.Compare(a.count, b.count), cmp.Compare(a.code, b.code), cmp.Compare(a.left, b.left), cmp.Compare(a.gap, b.gap))
	})
	distinct := frames[:1]
	for _, f := range frames[1:] {
		switch last := &distinct[len(distinct)-1]; {
		case last.position != f.position:
			distinct = append(distinct, f)
		case last.parent != f.parent:
			last.parent = c.intern(slices.Concat(last.parent.frames, f.parent.frames))
		}
	}
	c.key = c.key[:0]
	for _, f := range distinct {
		c.key = append(c.key, byte(f.phase), f.gap, f.left)
		for _, n := range [...]uint64{uint64(f.shape.id), uint64(f.at), uint64(f.count), uint64(f.code), f.parent.serial} {
			c.key = binary.AppendUvarint(c.key, n)
		}
	}
	s := c.states[string(c.key)]
	if s == nil {
		s = c.newState(slices.Clone(distinct))
		c.states[string(c.key)] = s
		c.bytes += 2*int(unsafe.Sizeof(*s)) + len(c.key) + len(distinct)*int(unsafe.Sizeof(frame{}))
	}
	return s
}

func (c *cache) keepMask(s *state, mask []uint64) {
	s.mask, c.filled = c.share(mask), append(c.filled, s)
}

// share returns a copy of mask, which is also that of the many equal ones.
func (c *cache) share(mask []uint64) []uint64 {
	hash := xxh3.Hash(unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(mask))), 8*len(mask)))
	if !slices.Equal(c.masks[hash], mask) {
		c.masks[hash] = slices.Clone(mask)
		c.bytes += 8 * len(mask)
	}
	return c.masks[hash]
}
