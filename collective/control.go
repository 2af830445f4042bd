package collective

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"lockstep/internal/spin"
)

const (
	// layoutVersion changes with the layout below, the handshakes and the framing.
	layoutVersion = 5
	// line keeps words that different ranks write apart. It is two cache lines,
	// since processors fetch them in pairs.
	line = 128
	// mailBytes is how much of a message passes with one barrier.
	mailBytes = 256 << 10
	// reportBytes is how much of a cause's text reaches the other ranks.
	reportBytes = 16 << 10
)

// control is the start of a group's shared memory, which the tensors follow.
// All zeros is its initial state. A rank may be killed between any two
// instructions, so it holds no locks.
type control struct {
	*header
	// Each rank has a gate and a status, which only it writes.
	gates    []gate
	statuses []rankStatus
	mem      []byte
}

type header struct {
	reporter atomic.Uint32 // 1 + the rank whose report is the first failure
	events   atomic.Uint32 // futex: rung when the group fails or a rank leaves
	verdict  atomic.Uint64 // hasVerdict + the lead's exit code
	_        [line - 16]byte

	sleepers atomic.Int32  // ranks asleep on bell, or about to be
	bell     atomic.Uint32 // futex: rung when a barrier completes, and with events
	_        [line - 8]byte

	// Barrier n uses mail[n%2]. Nobody gets to write it for barrier n+2 before
	// every rank has reached n+1, and so has finished reading.
	mail [2]struct {
		total uint64 // length of the whole message
		data  [mailBytes]byte
		_     [line - 8]byte
	}
}

const hasVerdict = 1 << 32

// gate is what a rank shows at a barrier. Two share a cache line, so that a
// rank's arrival brings it its neighbour's: a barrier of two takes half the time.
type gate struct {
	arrived atomic.Uint64 // how many barriers this rank has reached
	word    [2]uint64     // for Exchange; alternates as mail does
	left    atomic.Uint32 // 1 once it will reach no more
	_       [4]byte
}

// rankStatus is what a rank shows the others between barriers.
type rankStatus struct {
	signs [signCount]atomic.Uint64
	since atomic.Int64 // when it last began to wait at a barrier
	_     [line - 8*signCount - 8]byte

	pid    atomic.Int64 // 0 until it joins
	cores  unix.CPUSet  // where it may run
	report report
	_      [line - (8+unsafe.Sizeof(unix.CPUSet{})+unsafe.Sizeof(report{}))%line]byte
}

// The header is followed by the statuses, and then the gates.
func gatesOffset(size int) int {
	return int(unsafe.Sizeof(header{})) + size*int(unsafe.Sizeof(rankStatus{}))
}

func controlBytes(size int) int {
	return wholePages(gatesOffset(size) + size*int(unsafe.Sizeof(gate{})))
}

func viewControl(mem []byte, size int) control {
	return control{
		header:   (*header)(unsafe.Pointer(&mem[0])),
		statuses: unsafe.Slice((*rankStatus)(unsafe.Pointer(&mem[unsafe.Sizeof(header{})])), size),
		gates:    unsafe.Slice((*gate)(unsafe.Pointer(&mem[gatesOffset(size)])), size),
		mem:      mem,
	}
}

// missing is the lowest rank that has not reached barrier n, or -1.
func (c *control) missing(n uint64) int {
	for r := range c.gates {
		if c.gates[r].arrived.Load() < n {
			return r
		}
	}
	return -1
}

// deserter is a rank that left without reaching barrier n, or -1.
func (c *control) deserter(n uint64) int {
	for r := range c.gates {
		if s := &c.gates[r]; s.left.Load() != 0 && s.arrived.Load() < n {
			return r
		}
	}
	return -1
}

// alert makes every sleeper on every rank look at the group's state again.
func (c *control) alert() {
	ring(&c.events)
	ring(&c.bell)
}

func ring(futex *atomic.Uint32) {
	futex.Add(1)
	spin.Wake(futex)
}
