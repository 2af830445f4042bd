// Package trace keeps the latest spans of each rank, and writes them in the JSON format that Perfetto opens.
package trace

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"time"

	"lockstep/rank"
)

// Spans is how many a Ring keeps.
const Spans = 1 << 16

// Ring is one rank's latest spans. It holds no pointers and all zeros is empty, so it
// can lie in shared memory. A writer that is killed spoils no span but the one in hand.
type Ring struct {
	added atomic.Uint64
	spans [Spans]struct {
		start  atomic.Int64
		packed atomic.Int64 // the length, above 8 bits of phase; 0 while it is being written
	}
}

// Add drops a span of under a microsecond. Any goroutine may call it.
func (r *Ring) Add(p rank.Phase, start, end time.Duration) {
	if end-start < time.Microsecond {
		return
	}
	s := &r.spans[(r.added.Add(1)-1)%Spans]
	s.packed.Store(0)
	s.start.Store(int64(start))
	s.packed.Store(int64(end-start)<<8 | int64(p))
}

type span struct {
	phase      rank.Phase
	start, end time.Duration
}

func (r *Ring) read() (spans []span, dropped uint64) {
	added := r.added.Load()
	for i := range min(added, Spans) {
		start, packed := time.Duration(r.spans[i].start.Load()), r.spans[i].packed.Load()
		if p := rank.Phase(packed); packed > 0 && p < rank.Phases {
			spans = append(spans, span{p, start, start + time.Duration(packed>>8)})
		}
	}
	slices.SortFunc(spans, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	return spans, added - min(added, Spans)
}

// Track is a rank in a timeline.
type Track struct {
	Rank int
	Name string
	Ring *Ring
}

// Write writes a timeline. boot is the Unix time at which the spans' clock was 0.
// A rank is a process in it, with a thread for its loop and one for each phase beside that.
func Write(w io.Writer, boot time.Duration, tracks []Track) error {
	b := bufio.NewWriter(w) // which keeps the first error
	separator := ""
	event := func(format string, args ...any) {
		fmt.Fprintf(b, separator+"\n{"+format+"}", args...)
		separator = ","
	}
	fmt.Fprint(b, `{"displayTimeUnit":"ms","traceEvents":[`)
	for _, t := range tracks {
		spans, dropped := t.Ring.read()
		pid := t.Rank + 1 // Perfetto takes 0 for the kernel
		name, _ := json.Marshal(t.Name)
		event(`"ph":"M","name":"process_name","pid":%d,"args":{"name":%s,"earlier_spans_dropped":%d}`, pid, name, dropped)
		var named [rank.Phases]bool
		for _, s := range spans {
			thread, label := s.phase, s.phase.String()
			if s.phase <= rank.Wait {
				thread, label = 0, "loop"
			}
			tid := pid*10 + int(thread)
			if !named[thread] {
				named[thread] = true
				event(`"ph":"M","name":"thread_name","pid":%d,"tid":%d,"args":{"name":"%s"}`, pid, tid, label)
			}
			start, end := (boot + s.start).Microseconds(), (boot + s.end).Microseconds()
			event(`"ph":"X","name":"%s","pid":%d,"tid":%d,"ts":%d,"dur":%d`, s.phase, pid, tid, start, end-start)
		}
	}
	fmt.Fprintln(b, "\n]}")
	return b.Flush()
}
