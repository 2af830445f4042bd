package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
	"golang.org/x/term"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/observe/metrics"
)

// window is how far back a watch looks for its rates and verdicts.
const window = 20 * time.Second

// screen is a way to show the state of a job or a server.
type screen[S any] struct {
	read func() (S, error)
	// print gets the state from about a window ago too, unless this is the first.
	print func(w io.Writer, now S, earlier *S)
}

// show prints the state once or, if every is not 0, until a signal comes or the job ends.
func (s screen[S]) show(c *caller, every time.Duration) error {
	redraws := every > 0 && !c.json && term.IsTerminal(unix.Stdout)
	var history []S
	for {
		now, err := s.read()
		switch {
		case len(history) > 0 && early.Stopping.Err() != nil:
			return nil
		case len(history) > 0 && errors.Is(err, metrics.ErrNoJob):
			c.out.log.Info("the job has ended")
			return nil
		case err != nil && len(history) == 0:
			return err
		case err != nil:
			c.out.log.Warn("no answer; trying again", "error", printable(err.Error()))
		default:
			var frame bytes.Buffer
			var earlier *S
			if len(history) > 0 {
				earlier = &history[0]
			}
			if redraws {
				frame.WriteString("\x1b[H\x1b[J")
			} else if earlier != nil && !c.json {
				frame.WriteString("\n")
			}
			s.print(&frame, now, earlier)
			if _, err := frame.WriteTo(c.stdout); err != nil || every == 0 {
				return err
			} else if err := c.stdout.Flush(); err != nil {
				return err
			}
			history = append(history[max(len(history)+1-max(int(window/every), 1), 0):], now)
		}
		select {
		case <-time.After(every):
		case <-early.Stopping.Done():
			return nil
		}
	}
}

// paceCells are the columns under paceHeadings.
func paceCells(p metrics.Pace, v metrics.Verdict) []any {
	if p.Active <= 0 {
		return []any{"", "", "", ""}
	}
	percent := func(share float64) string { return fmt.Sprintf("%.0f%%", 100*min(max(share, 0), 1)) }
	note := ""
	if v.Straggler {
		note = "straggler"
	}
	return []any{percent(p.Busy / p.Active), percent(1 - p.Busy/p.Active), percent(v.Holdup), note}
}

var paceHeadings = []any{"BUSY", "WAITS", "HOLDUP", "NOTE"}

// printThroughput leaves out the tokens if there are none, as with a handler.
func printThroughput(w io.Writer, requests, tokens int64, seconds float64) {
	if seconds <= 0 {
		return
	}
	fmt.Fprintf(w, "throughput: %s requests/s", humanize.CommafWithDigits(float64(requests)/seconds, 2))
	if tokens > 0 {
		fmt.Fprintf(w, ", %s tok/s", humanize.Comma(int64(float64(tokens)/seconds)))
	}
	fmt.Fprintf(w, ", over the last %v\n", inSeconds(seconds))
}

// timeLeft continues a line, if there is anything to go by.
func timeLeft(remaining, done int64, seconds float64) string {
	if remaining <= 0 || done <= 0 {
		return ""
	}
	return fmt.Sprintf(", about %v left", inSeconds(seconds*float64(remaining)/float64(done)))
}

func inSeconds(seconds float64) time.Duration {
	return time.Duration(min(max(seconds+0.5, 1), 1e9)) * time.Second
}
