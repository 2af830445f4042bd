package trace

import (
	"bytes"
	"encoding/json"
	"testing"
	"time"

	"lockstep/rank"
)

func TestATimelineKeepsTheLatestSpans(t *testing.T) {
	ring := new(Ring)
	for i := range time.Duration(3 * Spans) {
		ring.Add(rank.Compute, i*time.Millisecond, i*time.Millisecond+5*time.Microsecond)
	}
	ring.spans[7].packed.Store(0) // its writer was killed
	var out bytes.Buffer
	if err := Write(&out, time.Hour, []Track{{0, `a "name" with %d`, ring}, {1, "empty", new(Ring)}}); err != nil {
		t.Fatal(err)
	}
	var timeline struct {
		TraceEvents []struct {
			TS, Dur int64
			Args    struct{ Name string }
		}
	}
	if err := json.Unmarshal(out.Bytes(), &timeline); err != nil {
		t.Fatal(err)
	}
	events := timeline.TraceEvents
	const names = 3 // of two processes and a thread
	if len(events) != Spans-1+names || events[0].Args.Name != `a "name" with %d` || out.Len() > 7<<20 {
		t.Fatalf("got %d events in %d bytes, starting with %+v", len(events), out.Len(), events[0])
	}
	if first, want := events[2], (time.Hour + 2*Spans*time.Millisecond).Microseconds(); first.TS != want || first.Dur != 5 {
		t.Errorf("the first span is %+v, want one of 5 at %d", first, want)
	}
}
