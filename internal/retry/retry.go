// Package retry waits out a server that is away or failing.
package retry

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/hashicorp/go-hclog"
)

const (
	firstPause = 200 * time.Millisecond
	// longestPause lets a worker be heard again well within a usual ping timeout.
	longestPause = 5 * time.Second
)

// Pauses doubles from first up to longest, give or take a quarter.
func Pauses(first, longest time.Duration) *backoff.ExponentialBackOff {
	return &backoff.ExponentialBackOff{InitialInterval: first, MaxInterval: longest, Multiplier: 2, RandomizationFactor: 0.25}
}

// Policy says for how long calls may fail.
type Policy struct {
	Outage time.Duration // from the first failure; 0 is for ever
	Log    hclog.Logger
}

// Final marks an error that another try would meet again. It may be nil.
func Final(err error) error { return backoff.Permanent(err) }

// Do calls try, with growing pauses, until it succeeds or fails for good, or ctx ends.
// The log gets the first failure, and says what was being done.
func (p Policy) Do(ctx context.Context, what string, try func() error) error {
	pauses := Pauses(firstPause, longestPause)
	var since time.Time
	for {
		err := try()
		if final, ok := errors.AsType[*backoff.PermanentError](err); ok {
			return final.Err
		}
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return ctx.Err()
		case since.IsZero():
			since = time.Now()
			p.Log.Warn("cannot "+what+"; trying again", "cause", err)
		case p.Outage > 0 && time.Since(since) >= p.Outage:
			return fmt.Errorf("could not %s for %v: %w", what, p.Outage, err)
		default:
			p.Log.Debug("still cannot "+what, "cause", err)
		}
		select {
		case <-time.After(pauses.NextBackOff()):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
