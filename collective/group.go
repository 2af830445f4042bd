// Package collective joins the ranks of a job. A Group moves tensors between
// them, and its Host channel carries plans, outcomes and aborts.
//
// Every rank makes the same calls in the same order, from one goroutine. Every
// wait ends when any rank aborts or dies. The first failure is kept: after it
// all calls return at once, and the group is never reused.
//
// Ranks on one host share memory. Between hosts they use TLS, in which each
// connection first proves the job's key. Config.Plaintext takes tensors and
// messages out of it, but never signs of life, failures or exit codes.
//
// A rank that dies, or whose host cannot be reached, fails the group within 10
// seconds. For a rank that is frozen, see Watch.
package collective

import (
	"errors"
	"fmt"

	"lockstep/device"
)

// Group is one rank's handle on a set of ranks.
//
// Broadcast, AllGather, AllToAll, AllReduce and Barrier are ordered with the ops of the
// rank's device, and may return before they are done. Like those ops they
// return no error: a failure surfaces at Err. They take views of tensors from Alloc.
type Group interface {
	Host

	// Alloc returns a zeroed tensor, aligned to 64 bytes, that lives until Close.
	// Every rank calls it with the same arguments.
	Alloc(s device.Shape, use Use) (device.Tensor, error)

	// Broadcast copies root's t, which is Private, over that of every other rank.
	Broadcast(t device.Tensor, root int)
	// AllGather completes t, which is Gathered. In every row, rank r has written
	// the counts[r] columns that follow those of the ranks below it. Afterwards t
	// is read-only until another collective call has passed.
	AllGather(t device.Tensor, counts []int)
	// AllToAll is AllGather, after which rank r may read only the rows[r] rows
	// that follow those of the ranks below it. A group may therefore move less.
	AllToAll(t device.Tensor, counts, rows []int)
	// AllReduce replaces t, which is Private and F32 or of the device's SumType,
	// with the sum over all ranks, added in rank order.
	AllReduce(t device.Tensor)
	// Barrier ends once every rank has reached it.
	Barrier()

	// BroadcastBytes copies root's buf over that of every other rank, and waits
	// for it. All ranks pass the same length.
	BroadcastBytes(buf []byte, root int) error

	// Close frees the group. A rank that still needs this one fails, naming it.
	Close() error
}

// Use says which collectives a tensor is for.
type Use uint8

const (
	// Private is a tensor of which each rank has its own copy.
	Private Use = iota
	// Gathered is a tensor for AllGather or AllToAll. Ranks may share one copy, so each
	// writes only its own columns.
	Gathered
)

// Host is the channel between the ranks' processes. Its calls wait on the host,
// spinning briefly and then sleeping, however long the other ranks take.
type Host interface {
	// Rank is this rank's number, from 0 to Size-1.
	Rank() int
	// Size is the number of ranks.
	Size() int
	// Hosts is the host of each rank, numbered from 0 in order of appearance. It is read-only.
	Hosts() []int
	// Watch is what looks out for frozen ranks. It is nil in a group of one.
	Watch() *Watch

	// Announce gives root's msg, of up to 1 GiB, to every rank. The other ranks
	// pass a buffer to reuse, and root gets msg back. Root may take for ever.
	Announce(msg []byte, root int) ([]byte, error)
	// Exchange is a barrier that carries a word from each rank: all[r] becomes rank r's mine.
	Exchange(mine uint64, all []uint64) error

	// Abort fails the group on every rank, unless it has failed already. Any
	// goroutine may call it, and likewise Done and Err.
	Abort(cause error)
	// Done is closed once the group has failed.
	Done() <-chan struct{}
	// Err is nil, or the group's first failure as an *Error.
	Err() error

	// Conclude is the last call before Close, and works on a failed group too.
	// Rank Size-1 gives its exit code and does not wait. The other ranks wait for
	// that code, and get an error if that rank died or froze first. It may be called
	// while another goroutine is still inside a call on a failed group.
	Conclude(code int) (int, error)
}

// Error is the first failure of a group.
type Error struct {
	Rank int // the rank that failed, not one that noticed
	// Cause is what that rank gave to Abort, or why it is gone. Across processes
	// its text survives, and which of the sentinels below it is.
	Cause error
}

func (e *Error) Error() string { return fmt.Sprintf("rank %d: %v", e.Rank, e.Cause) }

func (e *Error) Unwrap() error { return e.Cause }

var (
	// ErrInterrupted is the cause to give Abort when a rank was asked to stop.
	ErrInterrupted = errors.New("interrupted")
	// ErrLost is the cause when a rank's process went away without a word, or its host cannot be reached.
	ErrLost = errors.New("its process is gone")
	// ErrFrozen is the cause when a rank's process exists but does not run, or is stuck.
	ErrFrozen = errors.New("its process is frozen")
	// ErrStalled is the cause when a device's collective does not finish, though all ranks take part.
	ErrStalled = errors.New("its collectives are stalled")
)
