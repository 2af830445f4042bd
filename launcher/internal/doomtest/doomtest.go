// Package doomtest lets a test have a keeper die of TERM before it can catch that.
// It imports less than package keeper, and so is initialised first.
package doomtest

import (
	"os"
	"syscall"
	"time"

	"lockstep/launcher/headstart"
)

// Var dooms the keepers that have it in their environment.
const Var = "LAUNCHER_TEST_DOOMED"

func init() {
	if os.Args[0] == headstart.Name && os.Getenv(Var) != "" {
		_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
		time.Sleep(time.Minute)
	}
}
