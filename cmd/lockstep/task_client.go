package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/auth"
	"lockstep/internal/excerpt"
	"lockstep/job"
	"lockstep/service/client"
)

// caller is what the commands that call a server share.
type caller struct {
	*client.Client
	out    *console
	json   bool
	stdout *bufio.Writer
}

// calling makes cmd run call, any error of which is a failure rather than bad usage. Check usage in cmd.Args.
func calling(cmd *cobra.Command, out *console, call func(c *caller, args []string) error) *cobra.Command {
	c := &caller{out: out}
	cmd.Flags().SortFlags = false
	cmd.Flags().BoolVar(&c.json, "json", false, "print JSON, an object on each line")
	server := serverFlag(cmd.Flags())
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		token, err := auth.Token()
		if err != nil {
			return out.fail(err)
		}
		if c.Client, err = client.New(*server, token); err != nil {
			return fmt.Errorf("--server: %w", err)
		}
		c.Log = out.log
		c.stdout = bufio.NewWriter(os.Stdout)
		err = call(c, args)
		if flushed := c.stdout.Flush(); err == nil {
			err = flushed
		}
		switch {
		case err == nil || errors.As(err, new(exit)):
			return err
		case early.Stopping.Err() != nil:
			return exit(job.ExitInterrupted)
		}
		return out.fail(errors.New(printable(withWayToServer(err).Error())))
	}
	return cmd
}

// withWayToServer adds what to do if nothing listens at the server's address.
func withWayToServer(err error) error {
	dial, ok := errors.AsType[*net.OpError](err)
	if ok && (errors.Is(dial, syscall.ECONNREFUSED) || errors.Is(dial, syscall.ENOENT)) {
		return fmt.Errorf("%w; start `lockstep serve`, or give --server", err)
	}
	return err
}

func (c *caller) printJSON(v any) error { return writeJSONLine(c.stdout, v) }

// writeJSONLine also escapes the controls that JSON allows in a string and a terminal would obey.
func writeJSONLine(w io.Writer, v any) error {
	var line strings.Builder
	encoder := json.NewEncoder(&line)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	_, err := io.WriteString(w, excerpt.Escape(line.String()))
	return err
}

// grid aligns rows. No cell can break its row or reach the terminal as a command.
type grid struct{ *tabwriter.Writer }

func newTable(w io.Writer, headings ...any) grid {
	t := grid{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)}
	t.row(headings...)
	return t
}

func (t grid) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		if texts[i] = printable(fmt.Sprint(cell)); texts[i] == "" {
			texts[i] = "-"
		}
	}
	fmt.Fprintln(t, strings.Join(texts, "\t"))
}

// printable is text, quoted if it has anything but printable characters.
func printable(text string) string {
	if !utf8.ValidString(text) || strings.ContainsFunc(text, func(c rune) bool { return !strconv.IsPrint(c) }) {
		return strconv.Quote(text)
	}
	return text
}

// brief rounds a duration for a table.
func brief(d time.Duration) time.Duration {
	switch d = max(d, 0); {
	case d < 10*time.Millisecond:
		return d.Round(100 * time.Microsecond)
	case d < time.Second:
		return d.Round(time.Millisecond)
	case d < time.Minute:
		return d.Round(100 * time.Millisecond)
	}
	return d.Round(time.Second)
}
