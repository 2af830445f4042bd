// Package inittest lets a test act in a keeper before that has begun its work.
// It imports less than package keeper, and so is initialised first.
package inittest

import (
	"os"
	"syscall"
	"time"

	"lockstep/launcher/headstart"
)

// These act on the keepers that have them in their environment.
const (
	// DoomedVar has one die of TERM before it can catch that.
	DoomedVar = "LAUNCHER_TEST_DOOMED"
	// BeginVar has one call headstart.Begin, as a program's own init function would.
	BeginVar = "LAUNCHER_TEST_BEGIN"
)

func init() {
	if !headstart.InKeeper() {
		return
	}
	if os.Getenv(DoomedVar) != "" {
		_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
		time.Sleep(time.Minute)
	}
	if os.Getenv(BeginVar) != "" {
		_ = os.Unsetenv(BeginVar) // so that a chain of keepers would end
		headstart.Begin()
	}
}
