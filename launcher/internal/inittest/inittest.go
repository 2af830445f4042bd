// Package inittest lets a test act in a keeper before that has begun its work.
// It imports less than package keeper, and so is initialised first.
package inittest

import (
	"os"
	"syscall"
	"time"
)

// DoomedVar has a keeper that finds it in its environment die of TERM before it can catch that.
const DoomedVar = "LAUNCHER_TEST_DOOMED"

func init() {
	if os.Args[0] == "rank-keeper" && os.Getenv(DoomedVar) != "" {
		_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
		time.Sleep(time.Minute)
	}
}
