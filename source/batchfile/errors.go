package batchfile

import (
	"errors"
	"fmt"
	"syscall"

	"lockstep/internal/permanent"
)

// Codes of the error lines that this package originates.
const (
	codeDuplicateID    = "duplicate_custom_id"
	codeInvalidOutput  = "invalid_output"
	codeRequestCrashed = "request_crashed"
)

var (
	// ErrInputChanged means that the input was edited after Open had read it.
	ErrInputChanged = permanent.Mark(errors.New("the input changed while the job was running"))
	// ErrTooLarge is ReadAtMost's error for a stream beyond its limit.
	ErrTooLarge = errors.New("the input is too large")
	// ErrIncomplete is Finish's error while a request still lacks a final result.
	ErrIncomplete = errors.New("the job is not complete")
)

// refuse says that the command or its files must change before the job can run.
func refuse(format string, args ...any) error {
	return permanent.Usage(fmt.Errorf(format, args...))
}

// ExplainSpace adds the way on to an error that means "no room".
func ExplainSpace(err error) error {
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
