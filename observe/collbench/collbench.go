// Package collbench times the collectives of a group, in host memory or on a
// device. It fails if the group does, or if a collective gives a wrong result,
// and then aborts the group so that no rank is left waiting.
package collbench

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"lockstep/collective"
)

// Ops are the names of the collectives that Run can time.
var Ops = []string{"barrier", "broadcast", "allgather", "allreduce"}

var sizes = []int{4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20}

const (
	// rounds is how many timings each figure is the median of, unless Iters is set.
	rounds = 5
	// roundTime is the least that each of those lasts.
	roundTime = 20 * time.Millisecond
)

// Config selects what to time. The zero Config is everything.
type Config struct {
	Op    string // one of Ops
	Bytes int    // one size of the whole tensor; a barrier has none
	Iters int    // time exactly this many calls, after one to warm up
}

// Validate reports bad usage, so that it can be caught before ranks start.
func (c Config) Validate() error {
	switch {
	case c.Op != "" && !slices.Contains(Ops, c.Op):
		return fmt.Errorf("no collective is called %q; choose from %s", c.Op, strings.Join(Ops, ", "))
	case c.Bytes < 0 || c.Bytes%4 != 0:
		return fmt.Errorf("%d bytes do not make a float32 tensor; give a positive multiple of 4", c.Bytes)
	case c.Iters < 0:
		return fmt.Errorf("cannot time %d iterations; give a positive number", c.Iters)
	}
	return nil
}

// Run is called by every rank with the same Config. Rank Size-1 writes a line
// to out for each figure: NAME BYTES MICROSECONDS, the slowest rank's time for
// one call. That includes each rank rewriting its part of the tensor first, and
// for allgather reading all of it afterwards.
func Run(g collective.Group, cfg Config, out io.Writer) error {
	return abortOn(g, run(g, newWorkload, cfg, out))
}

func abortOn(g collective.Group, err error) error {
	if err != nil {
		g.Abort(err)
	}
	return err
}

func run(g collective.Group, kind workloads, cfg Config, out io.Writer) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	for _, op := range Ops {
		if cfg.Op != "" && cfg.Op != op {
			continue
		}
		for _, bytes := range cfg.sizesFor(op) {
			seconds, err := measure(g, kind, op, bytes, cfg.Iters)
			if err != nil {
				return fmt.Errorf("%s of %d bytes: %w", op, bytes, err)
			}
			if g.Rank() != g.Size()-1 {
				continue
			}
			if _, err := fmt.Fprintf(out, "%s %d %.3f\n", op, bytes, seconds*1e6); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c Config) sizesFor(op string) []int {
	switch {
	case op == "barrier":
		return []int{0}
	case c.Bytes > 0:
		return []int{c.Bytes}
	}
	return sizes
}

// measure returns the seconds that one call takes. Ranks decide from the same
// timings, so they make the same number of calls.
func measure(g collective.Group, kind workloads, op string, bytes, iters int) (float64, error) {
	w, err := kind(g, op, bytes/4)
	if err != nil {
		return 0, err
	}
	if _, err := timeCalls(g, w, 1); err != nil { // faults the pages in
		return 0, err
	}
	if iters > 0 {
		d, err := timeCalls(g, w, iters)
		return d.Seconds() / float64(iters), err
	}
	var times []float64
	for iters = 1; len(times) < rounds; {
		d, err := timeCalls(g, w, iters)
		switch {
		case err != nil:
			return 0, err
		case d < roundTime:
			iters *= 2
			times = times[:0]
		default:
			times = append(times, d.Seconds()/float64(iters))
		}
	}
	slices.Sort(times)
	return times[rounds/2], nil
}

// timeCalls returns the slowest rank's time for n calls, and checks the last result.
func timeCalls(g collective.Group, w workload, n int) (time.Duration, error) {
	g.Barrier()
	w.settle()
	start := time.Now()
	for i := range n {
		w.call()
		if i%1024 == 1023 && g.Err() != nil {
			break
		}
	}
	w.settle()
	all := make([]uint64, g.Size())
	if err := g.Exchange(uint64(time.Since(start)), all); err != nil {
		return 0, err
	}
	return time.Duration(slices.Max(all)), w.check()
}
