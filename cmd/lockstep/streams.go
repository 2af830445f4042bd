package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/permanent"
	"lockstep/job"
	"lockstep/launcher/cluster"
	"lockstep/source/batchfile"
)

// spoolVariable gives the ranks their launcher's batchfile.Spool, as JSON.
const spoolVariable = "LOCKSTEP_SPOOL"

// withStreams lets a job's input and output be pipes. In the launching process it holds
// them while run lasts, and in a rank it points files at what that process holds.
func withStreams(out *console, w *world, files *batchfile.Options, run func() error) error {
	if spool := os.Getenv(spoolVariable); spool != "" {
		// A handler, or a job that it starts, has no business with it.
		if err := errors.Join(json.Unmarshal([]byte(spool), &files.Spool), os.Unsetenv(spoolVariable)); err != nil {
			return fmt.Errorf("%s: %w", spoolVariable, err)
		}
		return run()
	}
	if !batchfile.HasStreams(*files) {
		return run()
	}
	if err := w.checkAlone(); err != nil {
		return err
	}
	announceTerminal(out, files.Input)
	streams, err := batchfile.OpenStreams(early.Stopping, *files, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGTERM) })
	if err != nil {
		return out.failOnFiles(err)
	}
	spool, _ := json.Marshal(streams.Spool) // it is three strings
	if err = os.Setenv(spoolVariable, string(spool)); err == nil {
		err = run()
	}
	if closeErr := streams.Close(early.Stopping); closeErr != nil {
		return out.failOnFiles(closeErr)
	}
	return err
}

// checkAlone refuses pipes to a job that has several launching processes, or an outer launcher
// that may restart this one: no process would hold them from the job's start to its end.
func (w *world) checkAlone() error {
	task, err := cluster.Detect(os.Getenv)
	if err == nil && (w.NNodes > 1 || task != nil && (task.Count > 1 || task.Launcher == cluster.Torchrun)) {
		return errors.New("the input or output is a pipe or a device, which needs one `lockstep run` that starts all the ranks; " +
			"across hosts or under another launcher, name files with -i and -o")
	}
	return err
}

// announceTerminal explains a wait that would look like a hang.
func announceTerminal(out *console, input string) {
	if input == "-" && term.IsTerminal(unix.Stdin) {
		out.log.Info("reading requests from the terminal, one on each line; end them with Ctrl-D")
	}
}

// failOnFiles logs an error in reading a job's files or its model's, and returns the exit for it.
func (c *console) failOnFiles(err error) error {
	switch {
	case errors.Is(err, context.Canceled):
		c.log.Warn("interrupted; run the job again", "how", err)
		return exit(job.ExitInterrupted)
	case errors.Is(err, permanent.ErrUsage):
		c.log.Error(err.Error())
		return exit(job.ExitUsage)
	}
	return c.fail(err)
}
