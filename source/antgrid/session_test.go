package antgrid

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/retry"
)

func TestRequestsThatWaitAreBoundedInBytesAndInNumber(t *testing.T) {
	l := &link{Feed: &Feed{Retry: retry.Policy{Log: hclog.NewNullLogger()}}}
	c := &connection{name: "m"}
	ask := func(tid int, payload json.RawMessage) error {
		return l.accept(c, &message{Tid: json.RawMessage(fmt.Sprint(tid)), Payload: payload})
	}
	// As if earlier requests of a MiB each filled the room.
	large := json.RawMessage(`{"input":"` + strings.Repeat("x", 1<<20) + `"}`)
	for range mostHeldBytes / (3 << 20) {
		l.waiting = append(l.waiting, &request{conn: c, params: large})
	}
	before := len(l.waiting)
	if err := ask(0, large); err != nil || len(l.waiting) != before || len(l.unsent) != 1 || l.unsent[0].size() != 0 {
		t.Fatalf("one more gave %v; %d wait, and %d are answered", err, len(l.waiting), len(l.unsent))
	}

	l.unsent = make([]*request, mostUnsent)
	for i := range l.unsent {
		l.unsent[i] = &request{conn: c}
	}
	if err := ask(1, json.RawMessage("{}")); err == nil || len(l.unsent) != mostUnsent {
		t.Errorf("a scheduler that reads nothing gave %v, and %d answers wait", err, len(l.unsent))
	}
}
