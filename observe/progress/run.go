package progress

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/hashicorp/go-hclog"
)

// Snapshot is the state of a run. Kept, Done and Failed do not overlap.
type Snapshot struct {
	Total  int
	Kept   int // succeeded in earlier attempts
	Done   int // succeeded in this attempt
	Failed int // for good; an interrupted request is simply not counted
	// Of Kept and Done, those that a model ended itself, those that a limit cut short, and a handler's null outputs.
	Stopped, Cut, Null int
	// Tokens of this attempt.
	PromptTokens, OutputTokens int64
}

// Unfinished is the requests that have no final result.
func (s Snapshot) Unfinished() int { return s.Total - s.Kept - s.Done - s.Failed }

func (s Snapshot) tokens() int64 { return s.PromptTokens + s.OutputTokens }

// Track shows a run's progress until stop is called, which erases the line.
// Rates count from this call, so make it when the model is loaded. snapshot is
// called from another goroutine, and not after stop has returned.
func (d *Display) Track(log hclog.Logger, snapshot func() Snapshot) (stop func()) {
	first, began := snapshot(), time.Now()
	stopping := make(chan struct{})
	var tracking sync.WaitGroup
	tracking.Go(func() {
		tick := time.NewTicker(d.interval)
		defer tick.Stop()
		for {
			select {
			case <-tick.C:
				d.show(log, runStatus(first, snapshot(), time.Since(began)))
			case <-stopping:
				d.draw("")
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(stopping)
		tracking.Wait()
	})
}

// runStatus takes the pace from successes since first: kept results and rejected
// requests took no time, and would make the estimate too short.
func runStatus(first, now Snapshot, elapsed time.Duration) string {
	status := fmt.Sprintf("%s/%s done, %s failed", count(now.Kept+now.Done), count(now.Total), count(now.Failed))
	if now.Cut > 0 {
		status += fmt.Sprintf(", %s cut short", count(now.Cut))
	}
	if now.tokens() > 0 { // a handler counts none
		status += fmt.Sprintf(", %s tok/s", count(perSecond(now.tokens()-first.tokens(), elapsed)))
	}
	if done := now.Done - first.Done; done > 0 && now.Unfinished() > 0 {
		seconds := min(elapsed.Seconds()*float64(now.Unfinished())/float64(done), 1e9)
		status += ", ETA " + (time.Duration(max(seconds, 1)) * time.Second).String()
	}
	return status
}

// Summary is the line that ends a run which worked for elapsed.
func Summary(s Snapshot, elapsed time.Duration) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s of %s requests succeeded", count(s.Kept+s.Done), count(s.Total))
	if s.Kept > 0 {
		fmt.Fprintf(&b, " (%s kept from earlier)", count(s.Kept))
	}
	fmt.Fprintf(&b, ", %s failed", count(s.Failed))
	if s.Unfinished() > 0 {
		fmt.Fprintf(&b, ", %s unfinished", count(s.Unfinished()))
	}
	if s.Stopped+s.Cut > 0 {
		fmt.Fprintf(&b, "; finish reasons: %s stop, %s length", count(s.Stopped), count(s.Cut))
	}
	if s.tokens() > 0 {
		precision := 100 * time.Millisecond
		if elapsed < time.Second {
			precision = time.Millisecond
		}
		fmt.Fprintf(&b, "; %s prompt and %s output tokens in %s, %s tok/s", count(s.PromptTokens),
			count(s.OutputTokens), elapsed.Round(precision), count(perSecond(s.tokens(), elapsed)))
	}
	return b.String()
}

// Caveat says how many of the successes may not be what was wanted, or nothing.
func Caveat(s Snapshot) string {
	switch {
	case s.Cut > 0:
		return fmt.Sprintf(`%s of %s answers were cut short by max_tokens or the context, and have the finish_reason "length"`, count(s.Cut), count(s.Kept+s.Done))
	case s.Null > 0:
		return fmt.Sprintf("%s of %s outputs are null", count(s.Null), count(s.Kept+s.Done))
	}
	return ""
}

func count[N int | int64](n N) string { return humanize.Comma(int64(n)) }

func perSecond(n int64, elapsed time.Duration) int64 {
	if elapsed <= 0 {
		return 0
	}
	return int64(float64(n)/elapsed.Seconds() + 0.5)
}
