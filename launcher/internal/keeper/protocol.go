// Package keeper holds the parent of an agent's ranks, and the launcher's Link to it.
//
// The keeper is a second copy of this executable, and a subreaper. It starts, signals
// and reaps the ranks and passes on their output, but decides nothing. When its
// socket closes it kills everything below it. If it is killed, the Link does that.
//
// It runs from an init function, and never reaches main. Every package that is
// initialised before this one costs it time and memory, so import little: not net, regexp or os/exec.
package keeper

import (
	"encoding/gob"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// On the socket the launcher sends orders, and the keeper sends events.
// Both use gob, and count ranks within the agent.

// order is one thing for the keeper to do.
type order struct {
	Catch   []syscall.Signal // that must not end the keeper, beside the usual stop signals
	Scratch string           // a folder to prune at the end
	Start   []Spec

	Signal syscall.Signal
	Ranks  []int // that get Signal; all if empty

	Poll bool // asks for an event that lists the ranks that are dying

	Finish bool
}

// Spec is how to start a rank.
type Spec struct {
	Rank           int
	Path           string
	Argv, Env      []string
	Stdout, Stderr Route
	ErrorFile      string
}

// Route is where one of a rank's streams goes. The zero Route is the console.
type Route struct {
	File   string // which the rank writes itself
	Hidden bool   // without a File, the stream is dropped

	Tee      bool // File's lines go to the console too, after Prefix
	Prefix   string
	Filtered string // a file that also gets the teed lines that hold any of Filters
	Filters  []string
}

// Event is the end of a rank, or the failure to start it. Each start gives exactly one, and so does a poll.
type Event struct {
	Rank, PID int
	Status    syscall.WaitStatus
	Sent      []syscall.Signal // to stop it, before it began to exit
	// Tail and Record are set on a failure, to the end of its stderr and the start of its error file.
	Tail, Record string
	StartErr     string

	Polled bool
	Dying  []int // the ranks that had begun to exit
}

// pollable makes a file whose reads wait in Go's poller. A read that waits in the kernel
// cannot be interrupted by Close, and keeps other goroutines off its processor for up to 10 ms.
func pollable(fd int, name string) *os.File {
	_ = unix.SetNonblock(fd, true) // it fails only for a bad descriptor
	return os.NewFile(uintptr(fd), name)
}

// decodeAll delivers values until the stream ends.
func decodeAll[T any](d *gob.Decoder) <-chan T {
	values := make(chan T)
	go func() {
		defer close(values)
		for {
			var v T
			if d.Decode(&v) != nil {
				return
			}
			values <- v
		}
	}()
	return values
}
