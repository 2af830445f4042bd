package main

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/observe/metrics"
	"lockstep/source/table"
)

// showJob shows a job as its ranks tell of it or, if it is not running on this host, as its files do.
func showJob(c *caller, targets []string, every time.Duration) error {
	err := jobScreen(targets, c.json).show(c, every)
	if !errors.Is(err, metrics.ErrNoJob) || len(targets) > 1 {
		return err
	}
	if filesErr := filesScreen(targets[0], c.json).show(c, every); !errors.Is(filesErr, fs.ErrNotExist) {
		return filesErr
	}
	return err
}

func filesScreen(output string, asJSON bool) screen[table.Status] {
	complete := false
	return screen[table.Status]{
		read: func() (table.Status, error) {
			if complete {
				return table.Status{}, metrics.ErrNoJob
			}
			s, err := table.Inspect(early.Stopping, output)
			complete = s.Complete
			return s, err
		},
		print: func(w io.Writer, s table.Status, _ *table.Status) {
			if asJSON {
				_ = writeJSONLine(w, s) // to a buffer
			} else {
				printStored(w, s)
			}
		},
	}
}

func printStored(w io.Writer, s table.Status) {
	done := humanize.Comma(int64(s.Succeeded))
	if s.Total > 0 {
		done += "/" + humanize.Comma(int64(s.Total))
	}
	fmt.Fprintf(w, "progress: %s done, %s failed\n", done, humanize.Comma(int64(s.Failed)))
	if s.Cut > 0 {
		fmt.Fprintf(w, "cut short: %s\n", humanize.Comma(int64(s.Cut)))
	}
	if s.Complete {
		fmt.Fprintln(w, "complete")
	} else if s.Latest.IsZero() {
		fmt.Fprintln(w, "not complete, and not running on this host")
	} else {
		fmt.Fprintf(w, "not complete, and not running on this host; its files last changed %v ago\n", inSeconds(max(time.Since(s.Latest).Seconds(), 0)))
	}
}
