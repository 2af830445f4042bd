// Package permanent marks the failures that no restart would mend.
//
// The code that knows the cause marks it, and the layers above only wrap the
// error with %w. An error without the mark is worth another attempt.
package permanent

import "errors"

// ErrUsage matches every Error whose Usage is set.
var ErrUsage = errors.New("bad usage")

// Error is a failure that the same attempt would meet again. It adds nothing to the text of Err.
type Error struct {
	Err error
	// Usage says that what was asked for can never run: the command or its files must change.
	Usage bool
	// Remote says that the cause lies with a server, so that other work from it would fare no better.
	Remote bool
}

func (e *Error) Error() string { return e.Err.Error() }

// Unwrap hides a remote cause. A lost server must not be taken for a lost rank, nor its full disk for this host's.
func (e *Error) Unwrap() error {
	if e.Remote {
		return nil
	}
	return e.Err
}

// Is makes errors.Is find ErrUsage.
func (e *Error) Is(target error) bool { return e.Usage && target == ErrUsage }

// Mark makes err permanent. err must not be nil.
func Mark(err error) error { return &Error{Err: err} }

// Usage makes err permanent, and the user's to mend. err must not be nil.
func Usage(err error) error { return &Error{Err: err, Usage: true} }

// Is reports whether err, or any error that it wraps, is marked.
func Is(err error) bool {
	_, marked := errors.AsType[*Error](err)
	return marked
}
