package generate_test

import (
	"fmt"
	"testing"

	"lockstep/runner"
	"lockstep/runner/generate"
	"lockstep/test/fixture"
)

func TestAWideRequestThatIsWaitedForGivesWay(t *testing.T) {
	for _, interactive := range []bool{true, false} {
		s := newStepper(t, generate.Limits{MaxSeqs: 4})
		for key, n := range []int{32, 1} {
			body := map[string]any{"prompt": "the", "max_tokens": 99, "ignore_eos": true, "n": n}
			work, collector, _ := s.Open(runner.Subtask{ID: fmt.Sprint(key), Payload: fixture.Line("", body), Stream: interactive})
			s.collectors[uint64(key)] = collector
			fixture.Must(t, s.Admit(uint64(key), work))
			s.steps(3)
		}
		if overtook := s.events[1] > 0; overtook != interactive {
			t.Errorf("with someone waiting: %v, the later request has %d picks", interactive, s.events[1])
		}
	}
}
