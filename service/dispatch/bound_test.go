package dispatch

import (
	"strings"
	"testing"

	"lockstep/runner"
	"lockstep/source/worker"
)

func TestAResultThatCannotBeStoredFailsAlone(t *testing.T) {
	s := newSite(t, newPlace(t), Options{})
	w := s.join(model("w"))
	ids := s.submit(plain, 4)
	all := results(s.fetch(w, 4), "fine", nil)
	all[0].Output = make([]byte, worker.MaxOutputBytes+1) // never touched, so it takes no memory
	all[1].Output = all[0].Output
	all[2].Failure = &runner.Failure{Code: "wordy", Message: strings.Repeat("é", 1<<20), Invalid: true}

	var older *session // whose worker would not have bounded the result
	s.locked(func() { older = s.sessions["w"] })
	must(t, older.Report(all[:1]))
	must(t, w.Report(all[1:]))
	expect(t, s.outcomes(ids...), `map["fine":1 result_too_large:2 wordy:1]`)
	wordy, err := s.store.Task(s.ctx, ids[2])
	must(t, err)
	expect(t, len(wordy.Failure.Message), 64<<10)
}
