package grammar

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"slices"
	"strings"
	"unsafe"

	"github.com/zeebo/xxh3"
)

// A state is every reading of the output so far. States are made as they are
// first reached, and equal ones are shared.
type state struct {
	id       xxh3.Uint128 // a hash of the schema and the frames, so it outlasts the cache
	frames   []frame      // never changed; none if the output cannot be completed
	complete bool         // the output is a whole value
	reads    letters      // every byte that may come next, and perhaps others

	run      *run // worked out on demand
	runTicks int

	// These are worked out on demand, and dropped when the cache is full.
	moves *moves
	mask  *mask

	// These hold what the walk in progress has been charged for.
	tried letters // its moves
	asked bool    // its run
}

// moves holds, for each byte that has been tried, where it leads and what it cost to find that.
type moves struct {
	to    [256]*state
	ticks [256]int32
}

// maxCacheBytes bounds the schemas, states and masks that a Vocabulary keeps.
const maxCacheBytes = 64 << 20

// A cache remembers what has been worked out. When it is full it forgets all of
// it, which costs time and changes no answer: a state that a matcher holds stays valid.
type cache struct {
	limit, bytes int
	schemas      map[string]compiled
	states       map[xxh3.Uint128]*state
	words        map[uint64][]uint64 // of masks, by their hash
	plain        map[inPattern]*mask // of plain tokens
	filled       []*state            // those with moves or a mask

	dead    *state // follows a byte that cannot be read
	tooWide *state // follows a byte that takes more than maxMoveTicks to read

	ticks  int     // of the move in hand
	frames []frame // scratch
	key    []byte  // scratch
}

// compiled is what became of a schema: the start of its outputs, or its refusal.
type compiled struct {
	start       *state
	scarceNames bool
	err         error
}

// inPattern is a position in a pattern, with no shape.
type inPattern struct {
	pattern xxh3.Uint128
	position
}

func newCache() cache {
	return cache{
		limit: maxCacheBytes, dead: &state{}, tooWide: &state{},
		schemas: map[string]compiled{}, states: map[xxh3.Uint128]*state{}, words: map[uint64][]uint64{}, plain: map[inPattern]*mask{},
	}
}

func (c *cache) makeRoom() {
	if c.bytes <= c.limit {
		return
	}
	for _, s := range c.filled {
		s.moves, s.mask = nil, nil
	}
	clear(c.schemas)
	clear(c.states)
	clear(c.words)
	clear(c.plain)
	c.filled, c.frames, c.bytes = nil, nil, 0
}

// fingerprint identifies what a user wrote, so that nobody can write something else to match it.
func fingerprint(data []byte) xxh3.Uint128 {
	sum := sha256.Sum256(data)
	return xxh3.Uint128{Hi: binary.LittleEndian.Uint64(sum[:]), Lo: binary.LittleEndian.Uint64(sum[8:])}
}

// start returns the state before any output. Its parent stands for the schema,
// and so keeps apart the states of schemas whose shapes have the same ids.
func (c *cache) start(root *rule, schema xxh3.Uint128) *state {
	whole := &shape{kind: wholeOutput, size: anyCount(), rest: entry{value: root}}
	return c.stateOf([]frame{{position{shape: whole, phase: beforeValue}, &state{id: schema}}})
}

// follow returns the state after b, which may be c.dead or c.tooWide, and the cost of finding it.
func (c *cache) follow(s *state, b byte) (next *state, ticks int) {
	if s == c.tooWide {
		return s, 0
	}
	if !s.reads.has(b) {
		return c.dead, 0
	}
	if s.moves == nil {
		s.moves = new(moves)
		c.filled = append(c.filled, s)
		c.bytes += int(unsafe.Sizeof(*s.moves))
	}
	if s.moves.to[b] == nil {
		s.moves.to[b] = c.move(s, b)
		s.moves.ticks[b] = int32(min(c.ticks, maxMoveTicks))
	}
	return s.moves.to[b], int(s.moves.ticks[b])
}

func (c *cache) move(s *state, b byte) *state {
	c.frames, c.ticks = c.frames[:0], 0
	for _, f := range s.frames {
		c.frames = c.step(c.frames, f, b)
		if c.ticks += ticksToStepFrame; c.ticks+ticksToKeepFrame*len(c.frames) > maxMoveTicks {
			return c.tooWide
		}
	}
	next := c.intern(c.frames)
	if c.ticks > maxMoveTicks {
		return c.tooWide
	}
	return next
}

// stateOf is intern outside a move. It may return c.tooWide.
func (c *cache) stateOf(frames []frame) *state {
	c.ticks = 0
	return c.intern(frames)
}

// comparePositions tells shapes by their ids, since a schema may have been compiled twice.
func comparePositions(a, b frame) int {
	if order := cmp.Or(cmp.Compare(a.phase, b.phase), cmp.Compare(a.shape.id, b.shape.id)); order != 0 {
		return order
	}
	return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.count, b.count), cmp.Compare(a.code, b.code),
		cmp.Compare(a.left, b.left), cmp.Compare(a.gap, b.gap), strings.Compare(a.used, b.used))
}

// intern returns the state that has the frames, which it reorders. Frames that
// differ only in their parents become one, or else recursive alternatives that
// begin alike would double the frames at each level.
func (c *cache) intern(frames []frame) *state {
	if len(frames) == 0 {
		return c.dead
	}
	c.ticks += ticksToFindState + ticksToKeepFrame*len(frames)
	slices.SortFunc(frames, comparePositions)
	distinct := frames[:0]
	for len(frames) > 0 {
		alike := 1
		for alike < len(frames) && comparePositions(frames[0], frames[alike]) == 0 {
			alike++
		}
		parent := c.commonParent(frames[:alike])
		if parent == c.tooWide {
			return parent
		}
		distinct = append(distinct, frame{frames[0].position, parent})
		frames = frames[alike:]
	}
	id := c.idOf(distinct)
	s := c.states[id]
	if s == nil {
		s = &state{id: id, frames: slices.Clone(distinct), complete: distinct[0].phase == finished}
		for i := range distinct {
			s.reads = s.reads.or(distinct[i].mayRead())
		}
		c.states[id] = s
		c.bytes += 2*int(unsafe.Sizeof(*s)) + len(c.key) + len(distinct)*int(unsafe.Sizeof(frame{}))
	}
	return s
}

// commonParent returns the state that has the frames of all their parents.
func (c *cache) commonParent(frames []frame) *state {
	first := frames[0].parent
	if !slices.ContainsFunc(frames[1:], func(f frame) bool { return f.parent.id != first.id }) {
		return first
	}
	var all []frame
	seen := map[xxh3.Uint128]bool{}
	for _, f := range frames {
		if !seen[f.parent.id] {
			seen[f.parent.id] = true
			all = append(all, f.parent.frames...)
		}
		if c.ticks += ticksToKeepFrame; c.ticks+ticksToKeepFrame*len(all) > maxMoveTicks {
			c.ticks = maxMoveTicks + 1
			return c.tooWide
		}
	}
	return c.intern(all)
}

func (c *cache) idOf(frames []frame) xxh3.Uint128 {
	c.key = c.key[:0]
	for _, f := range frames {
		c.key = append(c.key, byte(f.phase), f.gap, f.left)
		for _, n := range [...]uint64{uint64(f.shape.id), uint64(f.at), uint64(f.count), uint64(f.code), uint64(len(f.used))} {
			c.key = binary.AppendUvarint(c.key, n)
		}
		c.key = append(c.key, f.used...)
		c.key = binary.LittleEndian.AppendUint64(c.key, f.parent.id.Hi)
		c.key = binary.LittleEndian.AppendUint64(c.key, f.parent.id.Lo)
	}
	return xxh3.Hash128(c.key)
}

// current returns the state that now stands for s, which may date from before the cache was emptied.
func (c *cache) current(s *state) *state {
	if c.states[s.id] == nil {
		c.states[s.id] = s
	}
	return c.states[s.id]
}

// share returns a copy of a mask's words, which is also that of the many equal ones.
func (c *cache) share(words []uint64) []uint64 {
	hash := xxh3.Hash(unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(words))), 8*len(words)))
	if !slices.Equal(c.words[hash], words) {
		c.words[hash] = slices.Clone(words)
		c.bytes += 8 * len(words)
	}
	return c.words[hash]
}
