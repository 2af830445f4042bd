// Command lockstep runs a model across many ranks. This package holds flags
// and wiring only, and is the one place that picks a back end or exits.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/excerpt"
	"lockstep/job"
)

// exit ends a command with a code, once the reason has been told.
type exit int

func (e exit) Error() string { return fmt.Sprint("exit code ", int(e)) }

func main() {
	// Losing the reader of its log, as tee's on Ctrl-C, must not kill a job. Ignoring would pass to children.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	// A start that hangs, as on a broken GPU driver, must stay interruptible. It has nothing to clean up yet.
	context.AfterFunc(early.Stopping, func() {
		if time.Sleep(2 * time.Second); !early.Taken() {
			os.Exit(job.ExitInterrupted)
		}
	})

	// Commands turn their own failures into an exit, so any other error is bad usage.
	cmd, err := rootCommand().ExecuteC()
	var code exit
	if err != nil && !errors.As(err, &code) {
		fmt.Fprintf(os.Stderr, "%s: %v\nSee '%[1]s --help'.\n", cmd.CommandPath(), excerpt.Escape(err.Error()))
		code = job.ExitUsage
	}
	os.Exit(int(code))
}
