// Package progress tells a person how a run is going: on a terminal in one line
// that is redrawn below the log, elsewhere in a log line now and then. It only
// ever reads what it is given, and ignores errors of the stream that it draws on.
package progress

import (
	"io"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/term"
)

const (
	drawEvery = 200 * time.Millisecond
	logEvery  = 10 * time.Second

	eraseLine = "\r\x1b[K"
)

// Display owns a stream that progress and log lines share. It is safe for
// concurrent use.
type Display struct {
	out      io.Writer
	columns  func() int // nil unless out is a terminal
	interval time.Duration

	mu     sync.Mutex
	status string // the line on the screen, if any
}

// New returns a Display that draws on out if that is a terminal.
func New(out io.Writer) *Display {
	d := Plain(out)
	if f, ok := out.(*os.File); ok && term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" {
		d.interval = drawEvery
		d.columns = func() int {
			if width, _, err := term.GetSize(int(f.Fd())); err == nil && width > 0 {
				return width
			}
			return 80
		}
	}
	return d
}

// Plain returns a Display that never draws, as JSON logs need.
func Plain(out io.Writer) *Display { return &Display{out: out, interval: logEvery} }

// Write prints whole log lines above the progress line. Give the Display to hclog
// as its output.
func (d *Display) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.status == "" {
		return d.out.Write(p)
	}
	if _, err := io.WriteString(d.out, eraseLine+string(p)+d.status); err != nil {
		return 0, err
	}
	return len(p), nil
}

// show draws status, or logs it if there is no terminal.
func (d *Display) show(log hclog.Logger, status string) {
	if d.columns == nil {
		log.Info(status)
		return
	}
	// A line that wraps, or reaches the last column, could not be erased.
	runes := []rune(strings.Map(printable, status))
	d.draw(string(runes[:min(len(runes), d.columns()-1)]))
}

func (d *Display) draw(status string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if status != d.status {
		d.status = status
		_, _ = io.WriteString(d.out, eraseLine+status)
	}
}

func printable(r rune) rune {
	if !unicode.IsPrint(r) {
		return '?'
	}
	return r
}
