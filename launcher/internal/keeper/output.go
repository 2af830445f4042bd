package keeper

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// chunk is a pipe's capacity, so that a read never splits a write that the pipe took whole.
const chunk = 64 << 10

// stream is output that the keeper passes on in the background.
type stream interface {
	// catchUp returns once all that was written before the call has been passed on.
	catchUp()
	// retire catches up for the last time, in the background, as one of console.streams.
	retire()
}

// rankOutput is the stdout and stderr of one start of a rank.
type rankOutput struct {
	fds     [2]uintptr // to give to the rank
	opened  []*os.File // behind those
	streams []stream

	tail       tail
	stderrFile string // if there is one, the tail is there
}

// connect opens what a rank will write to. Stdout is inherited if it can be. But
// if it goes where stderr does, the two share a relay, which keeps their order.
func (c *console) connect(s Spec) (*rankOutput, error) {
	o := &rankOutput{stderrFile: s.Stderr.File}
	stderr, err := o.open(c, s.Stderr, 1)
	stdout := stderr
	shared := c.outlets[0] == c.outlets[1] && s.Stdout.File == "" && s.Stderr.File == "" && !s.Stdout.Hidden
	if err == nil && !shared {
		stdout, err = o.open(c, s.Stdout, 0)
	}
	if err == nil {
		err = errors.Join(o.tee(c, s.Stdout, 0), o.tee(c, s.Stderr, 1))
	}
	if err != nil {
		o.handedOver()
		o.retire()
		return nil, fmt.Errorf("direct its output: %w", err)
	}
	o.fds = [2]uintptr{stdout, stderr}
	return o, nil
}

// open returns the descriptor for stdout (0) or stderr (1).
func (o *rankOutput) open(c *console, r Route, which int) (uintptr, error) {
	var file *os.File
	var err error
	switch {
	case r.File != "":
		file, err = openLog(r.File)
	case which == 1:
		var relay *relay
		if relay, file, err = c.boards[r.Hidden].connect(&o.tail); err == nil {
			o.streams = append(o.streams, relay)
		}
	case r.Hidden:
		file, err = openLog(os.DevNull)
	default:
		return uintptr(unix.Stdout), nil
	}
	if err != nil {
		return 0, err
	}
	o.opened = append(o.opened, file)
	return file.Fd(), nil // which makes it blocking, as programs expect
}

func openLog(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
}

// handedOver closes the keeper's copies of the rank's descriptors.
func (o *rankOutput) handedOver() {
	for _, file := range o.opened {
		_ = file.Close()
	}
}

func (o *rankOutput) catchUp() {
	for _, s := range o.streams {
		s.catchUp()
	}
}

func (o *rankOutput) retire() {
	for _, s := range o.streams {
		s.retire()
	}
}

func (o *rankOutput) lastWords() string {
	if o.stderrFile != "" {
		o.tail.addFile(o.stderrFile)
	}
	return o.tail.String()
}
