package job

import (
	"bufio"
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/runner"
	"lockstep/source/batchfile"
)

// stalling is storage that waits to be released.
type stalling struct {
	files
	release chan struct{}
}

func (s stalling) wait() error {
	<-s.release
	return nil
}

func (s stalling) Report([]runner.Result) error { return s.wait() }
func (s stalling) Begin(context.Context) error  { return s.wait() }
func (s stalling) Finish(context.Context) error { return s.wait() }
func (s stalling) Close() error                 { return s.wait() }

func TestStalledStorageIsReportedUntilItAnswers(t *testing.T) {
	const storing = "storing results in out.jsonl.partial"
	for _, c := range []struct {
		call func(watched) error
		says string
	}{
		{func(w watched) error { return w.Begin(t.Context()) }, storing},
		{func(w watched) error { return w.Report(nil) }, storing},
		{func(w watched) error { return w.Finish(t.Context()) }, "assembling out.jsonl"},
		{watched.Close, storing},
	} {
		log, output := io.Pipe()
		disk, done := stalling{release: make(chan struct{})}, make(chan error)
		w := watched{disk, batchfile.Options{Output: "out.jsonl"}, time.Millisecond, hclog.New(&hclog.LoggerOptions{Output: output}), nil}
		go func() { done <- c.call(w) }()
		lines := bufio.NewScanner(log)
		for range 2 {
			if lines.Scan(); !strings.Contains(lines.Text(), "storage is slow or stalled: "+c.says) {
				t.Fatal(lines.Text())
			}
		}
		close(disk.release)
		if err := errors.Join(<-done, log.Close()); err != nil {
			t.Fatal(err)
		}
	}
}
