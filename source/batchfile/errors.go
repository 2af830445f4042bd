package batchfile

import (
	"errors"
	"fmt"
	"syscall"
)

var (
	// ErrRefused matches the errors that are bad usage: the command or its files
	// must change before the job can run.
	ErrRefused = errors.New("refused")
	// ErrInputChanged means that the input was edited after Open had read it.
	ErrInputChanged = errors.New("the input changed while the job was running")
	// ErrTooLarge is ReadAtMost's error for a stream beyond its limit.
	ErrTooLarge = errors.New("the input is too large")
	// ErrIncomplete is Finish's error while a request still lacks a final result.
	ErrIncomplete = errors.New("the job is not complete")
)

// refusal matches ErrRefused without adding a word to its message.
type refusal struct{ error }

func (r refusal) Is(target error) bool { return target == ErrRefused }
func (r refusal) Unwrap() error        { return r.error }

func refuse(format string, args ...any) error {
	return refusal{fmt.Errorf(format, args...)}
}

// explainSpace adds the way on to an error that means "no room".
func explainSpace(err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) || errors.Is(err, syscall.EFBIG) {
		return fmt.Errorf("%w; the disk is full, or a quota or size limit is reached, so make room", err)
	}
	return err
}

// andMore words the rest of a list of n things whose first has been named.
func andMore(n int) string {
	if n <= 1 {
		return ""
	}
	return fmt.Sprintf(" (and %d more)", n-1)
}
