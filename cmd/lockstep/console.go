package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/excerpt"
	"lockstep/job"
	"lockstep/launcher"
	"lockstep/observe/progress"
)

// console is standard error, which logs and progress share. It is ready once the flags are parsed.
type console struct {
	log           hclog.Logger
	display       *progress.Display
	level, format *string
}

func newConsole(root *cobra.Command) *console {
	c := &console{}
	level := choice(root.PersistentFlags(), "log-level", "least severe log lines to show", "info", "debug", "warn", "error")
	format := choice(root.PersistentFlags(), "log-format", "form of log lines", "text", "json")
	c.level, c.format = level, format
	root.PersistentPreRun = func(*cobra.Command, []string) {
		if c.display = progress.New(os.Stderr); *format == "json" {
			c.display = progress.Plain(os.Stderr)
		}
		c.log = hclog.New(&hclog.LoggerOptions{Output: escaping{&impatient{out: c.display}}, Level: hclog.LevelFromString(*level), JSONFormat: *format == "json"})
	}
	return c
}

// flags gives a child the same kind of log.
func (c *console) flags() []string {
	return []string{"--log-level=" + *c.level, "--log-format=" + *c.format}
}

// escaping keeps whatever a log line quotes, from a request, a file or a peer, from driving a terminal.
type escaping struct{ out io.Writer }

func (w escaping) Write(p []byte) (int, error) {
	if _, err := io.WriteString(w.out, excerpt.Escape(string(p))); err != nil {
		return 0, err
	}
	return len(p), nil
}

// impatient writes to stderr through out, one line at a time. Once a stop signal has
// come, it drops what stderr has no room for, so that a stalled reader cannot keep the process.
type impatient struct {
	out     io.Writer
	pending chan error // of a write that was given up on
}

func (w *impatient) Write(p []byte) (int, error) {
	if w.pending != nil && len(w.pending) == 0 {
		return 0, os.ErrDeadlineExceeded
	}
	done, line := make(chan error, 1), bytes.Clone(p)
	go func() {
		_, err := w.out.Write(line)
		done <- err
	}()
	w.pending = nil
	var check <-chan time.Time
	for stopping := early.Stopping.Done(); ; {
		select {
		case err := <-done:
			return len(p), err
		case <-stopping:
			stopping, check = nil, time.Tick(250*time.Millisecond)
		case <-check:
			// A busy machine is no reason to lose a line.
			if n, err := unix.Poll([]unix.PollFd{{Fd: int32(unix.Stderr), Events: unix.POLLOUT}}, 0); n == 0 && err == nil {
				w.pending = done
				return 0, os.ErrDeadlineExceeded
			}
		}
	}
}

// fail logs an error that is not bad usage, and returns the exit for it.
func (c *console) fail(err error) error {
	// A failed rank's words go first, since the last line is the one that gets read.
	if ended, ok := errors.AsType[*launcher.RankError](err); ok && !errors.As(err, new(*launcher.SignalError)) {
		if words := ended.LastWords.String(); words != "" {
			c.log.Error(fmt.Sprintf("from rank %d:%s", ended.Rank, words))
		}
	}
	c.log.Error(fmt.Sprint(err))
	return exit(job.ExitError)
}
