package dispatch

import (
	"context"
	"testing"

	"lockstep/collective"
	"lockstep/rank"
	"lockstep/runner"
)

// BenchmarkNoOp takes durable tasks from submission to their end, through one worker in this process.
func BenchmarkNoOp(b *testing.B) {
	const chunk = 1000
	s := newSite(b, newPlace(b), Options{})
	c := s.join(model("w"))
	ctx, stop := context.WithCancel(s.ctx)
	ended := make(chan error)
	go func() { ended <- rank.Run(ctx, collective.Single(), &idler{}, c) }()
	b.ResetTimer()
	var ids []int64
	for len(ids) < b.N {
		ids = append(ids, s.submit(plain, min(chunk, b.N-len(ids)))...)
	}
	_, err := s.store.Wait(s.ctx, ids...)
	must(b, err)
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "tasks/s")
	stop()
	expectError(b, <-ended, collective.ErrInterrupted)
}

// idler is a runner, and its collector, whose every subtask takes one tick.
type idler struct{ admitted []uint64 }

func (*idler) Capacity() int { return 256 }

func (r *idler) Open(runner.Subtask) ([]byte, runner.Collector, *runner.Failure) {
	return []byte{0}, r, nil
}

func (r *idler) Admit(key uint64, _ []byte) error {
	r.admitted = append(r.admitted, key)
	return nil
}

func (*idler) Abort(uint64) {}

func (r *idler) Busy() bool { return len(r.admitted) > 0 }

func (r *idler) Step(emit runner.Emit) (uint64, error) {
	for _, key := range r.admitted {
		emit(key, []byte{0})
	}
	r.admitted = r.admitted[:0]
	return 0, nil
}

func (*idler) Add([]byte) bool { return true }

func (*idler) Result() ([]byte, *runner.Failure) { return []byte("{}"), nil }
