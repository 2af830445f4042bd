package batchfile

import (
	"cmp"
	"hash/maphash"
	"runtime"
	"sort"
	"strconv"
)

// state is where one request stands.
type state uint8

const (
	pending     state = iota
	outdated          // pending, and a stored success answers an earlier wording of it
	rejected          // a bad line, which no runner sees
	condemned         // crashed the group when alone, in an earlier attempt
	suspect           // pending, and handed out by a trial
	kept              // succeeded in an earlier attempt
	running           // fetched and not yet reported
	succeeded         // in this attempt
	failed            // for good: in this attempt, or in an earlier one that streamed it
	interrupted       // in this attempt, through no fault of its own
)

// entry is all that is remembered of a non-blank input line: 32 bytes, with no
// pointer for the collector to follow.
type entry struct {
	request uint64 // the request_hash
	offset  int64  // where its result lies, without the line ending
	length  uint32
	file    uint32 // position in File.results
	line    uint32
	state   state
	// otherModel marks a request for a model that is not the job's; see modelNames.
	otherModel bool
	limited    bool // its max_tokens is that of the job's Params
}

const chunkEntries = 1 << 12

// index holds the entries in input order, and finds them by custom_id.
//
// Ids are compared by a 64-bit hash with a fresh seed for each attempt. In about
// one attempt in 37 million at a million lines, two collide; the later line is then
// reported as a duplicate, and the next attempt runs it. A collision cannot attach
// a result to the wrong request, since the request_hash must match too.
type index struct {
	chunks [][]entry // chunked, so that growing never holds two copies
	len    int

	numbered bool // each id is its line's number, so the rest is not needed
	seed     maphash.Seed
	hashes   [][]uint64 // of each entry's custom_id, unless it is rejected
	slots    []uint32   // open addressing; position + 1, or 0 if free. A third the size of a Go map.
	ids      int
}

func (x *index) at(i int) *entry { return &x.chunks[i/chunkEntries][i%chunkEntries] }

func (x *index) idHash(i int) *uint64 { return &x.hashes[i/chunkEntries][i%chunkEntries] }

// add appends an entry that cannot be found by id.
func (x *index) add(e entry) {
	if x.len%chunkEntries == 0 {
		x.chunks = append(x.chunks, make([]entry, chunkEntries))
		if !x.numbered {
			x.hashes = append(x.hashes, make([]uint64, chunkEntries))
		}
	}
	*x.at(x.len) = e
	x.len++
}

// addUnique appends an entry under id, unless id is taken.
func (x *index) addUnique(id []byte, e entry) (added bool) {
	if x.numbered {
		x.add(e)
		return true
	}
	if 4*x.ids >= 3*len(x.slots) {
		x.grow()
	}
	hash := maphash.Bytes(x.seed, id)
	slot := x.slot(hash)
	if *slot != 0 {
		return false
	}
	x.add(e)
	*x.idHash(x.len - 1) = hash
	x.ids++
	*slot = uint32(x.len)
	return true
}

// find returns the entry added under id, or nil.
func (x *index) find(id []byte) *entry {
	if x.numbered {
		number, _ := strconv.ParseInt(string(id), 10, 64)
		if e := x.onLine(number); e != nil && e.state != rejected {
			return e
		}
	}
	if x.ids == 0 {
		return nil
	}
	if slot := *x.slot(maphash.Bytes(x.seed, id)); slot != 0 {
		return x.at(int(slot - 1))
	}
	return nil
}

// onLine returns the entry of an input line, or nil.
func (x *index) onLine(number int64) *entry {
	if i, found := sort.Find(x.len, func(i int) int { return cmp.Compare(number, int64(x.at(i).line)) }); found {
		return x.at(i)
	}
	return nil
}

func (x *index) slot(id uint64) *uint32 {
	for probe := id; ; probe++ {
		slot := &x.slots[probe&uint64(len(x.slots)-1)]
		if *slot == 0 || *x.idHash(int(*slot - 1)) == id {
			return slot
		}
	}
}

func (x *index) grow() {
	if x.slots == nil {
		x.seed = maphash.MakeSeed()
	}
	x.slots = make([]uint32, max(64, 2*len(x.slots)))
	for i := range x.len {
		if x.at(i).state != rejected {
			*x.slot(*x.idHash(i)) = uint32(i + 1)
		}
	}
}

// forgetIDs frees what find needs, a third of the index. The heap may grow to twice
// what the last collection found alive, so a large index is worth a collection now.
func (x *index) forgetIDs() {
	x.hashes, x.slots, x.ids = nil, nil, 0
	if x.len > 100_000 {
		runtime.GC()
	}
}

// count tallies the entries before anything has been fetched.
func (x *index) count() Counts {
	c := Counts{Total: x.len}
	for i := range x.len {
		switch x.at(i).state {
		case kept:
			c.Kept++
		case rejected, condemned, failed:
			c.Failed++
		default:
			c.Pending++
		}
	}
	return c
}
