//go:build cuda

package cuda

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/zeebo/xxh3"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/nvidia/driver"
	"lockstep/device/nvidia/libs"
	"lockstep/device/opcheck"
	"lockstep/internal/version"
)

const (
	// trialFor is the least time for which a variant is timed.
	trialFor = 5 * time.Millisecond
	// trialTolerance, as a share of an answer's size and the typical one's, allows for a few roundings to bfloat16.
	trialTolerance = 0x1p-5
	// guardByte fills what an op must not write. It makes huge numbers of any type.
	guardByte = 0x7b
)

// Identify names all that a trial's results depend on, without taking the GPU, which may admit only one process.
func Identify(ordinal int) (string, error) {
	if err := driver.Load(); err != nil {
		return "", err
	}
	d := &Device{options: Options{Ordinal: ordinal}}
	if _, err := d.findGPU(); err != nil {
		return "", err
	}
	_, err := libs.CUBLAS(driver.Version(), d.knowsThisGPU)
	f := d.facts
	return fmt.Sprintf("%s with %d multiprocessors, CUDA %s, cuBLAS %s, Lockstep %s, kernels %016x",
		f.GPU, f.Multiprocessors, f.Driver, f.CUBLAS, version.Version, xxh3.HashString(kernels.Fatbin)), err
}

// trial is a device on which one candidate is compared with the proven kernels.
type trial struct {
	*Device
	tuning.Request
	report func(tuning.Result)
}

// Try checks and times a candidate, and reports each result as it comes. It may hang or crash, and so belongs in a process of its own.
func Try(r tuning.Request, ordinal int, report func(tuning.Result)) error {
	tries, known := trials[r.Candidate]
	if !known || len(r.Ranks) == 0 {
		return fmt.Errorf("no trial of %q for %d ranks", r.Candidate, len(r.Ranks))
	}
	d, err := New(Options{
		Ordinal: ordinal, Choices: tuning.Choice{Candidate: r.Candidate}, Deterministic: r.Deterministic, NoOverlap: r.NoOverlap,
		MaxRows: max(r.MaxRows, opcheck.CandidateRows), MaxDraws: max(r.MaxDraws, opcheck.CandidateDraws), MaxContext: max(r.MaxContext, opcheck.CandidateRows),
	})
	if err != nil {
		return err
	}
	t := &trial{d, r, report}
	checks, err := d.checkCandidate(r.Candidate)
	if i := slices.IndexFunc(checks, Check.fatal); i >= 0 {
		report(tuning.Result{Shape: tuning.Shape{Op: tuning.Op(checks[i].Name)}, Mismatch: checks[i].Mismatch})
	} else if err == nil && d.candidateOps > 0 {
		err = tries(t)
	}
	return errors.Join(err, d.Close())
}

// candidateCases have the shapes that each candidate takes, small enough for answers in float64.
var candidateCases = map[tuning.Candidate]func() []opcheck.Case{
	tuning.CuBLASLt:       opcheck.LibraryProducts,
	tuning.WgmmaProduct:   opcheck.WideProducts,
	tuning.WgmmaAttention: opcheck.LongPrefills,
	tuning.SharedPrefix:   opcheck.SharedPrefixes,
	tuning.HalfBatches:    opcheck.DecodingPasses,
}

// checkCandidate runs a candidate's cases on a device that chooses it.
func (d *Device) checkCandidate(candidate tuning.Candidate) (checks []Check, err error) {
	for _, c := range candidateCases[candidate]() {
		err := d.temporarily(func() error {
			defer d.ReleaseGraphs()
			result, err := d.runCase(c, d)
			checks = append(checks, result)
			return err
		})
		if err != nil {
			return checks, fmt.Errorf("check %s: %w", c.Name, err)
		}
	}
	return checks, nil
}

// job is something to compare: ops that fill result, for the batch that stage stages.
type job struct {
	stage  func()
	ops    func(rows, draws int)
	result device.Tensor // from guarded
	calls  int           // of the op in question, in ops
	leeway float64       // multiplies trialTolerance, unless it is 0
}

// guarded allocates a tensor with a row to spare on either side.
func (t *trial) guarded(dtype device.DType, rows, cols int) device.Tensor {
	return t.alloc(device.Padded(dtype, rows+2, cols)).RowRange(1, rows+1)
}

// alloc fails the device if it cannot allocate. Ops then do nothing, so a trial need not check each step.
func (t *trial) alloc(s device.Shape) device.Tensor {
	tensor, err := t.Alloc(s)
	if t.fail(err); err != nil {
		return device.Tensor{Shape: s, Mem: &memory{}}
	}
	return tensor
}

// compare times each variant on the first job, checks the fastest on all, and reports it. A variant that the device passes over does not count.
func (t *trial) compare(shape tuning.Shape, variants int, jobs ...job) {
	r := tuning.Result{Shape: shape, Seconds: math.Inf(1)}
	for variant := range variants {
		choice, before := tuning.Choice{Candidate: t.Candidate, Variant: variant}, t.candidateOps
		if t.run(jobs[0], choice, 1, nil); t.candidateOps == before {
			continue
		}
		if choice.Candidate == tuning.CuBLASLt {
			choice.Algorithm = t.lt.lastAlgorithm()
		}
		if seconds := t.seconds(jobs[0], choice); seconds < r.Seconds {
			r.Choice, r.Seconds = choice, seconds
		}
	}
	if r.Choice.Candidate == "" {
		return
	}
	r.Proven = t.seconds(jobs[0], tuning.Choice{})
	for _, j := range jobs {
		want := t.answer(j, tuning.Choice{}, 1)
		got, replayed := t.answer(j, r.Choice, 1), t.answer(j, r.Choice, 3)
		switch same := bytes.Equal(got, want); {
		case !bytes.Equal(got, replayed):
			r.Mismatch = "two runs gave different bits"
		case !same:
			r.Mismatch = cmp.Or(r.Mismatch, difference(got, want, j.result.Shape, trialTolerance*cmp.Or(j.leeway, 1)))
			if r.Mismatch == "" && t.Deterministic {
				return // it is right, but rounds in another way
			}
		}
	}
	if t.err == nil {
		t.report(r)
	}
}

// run enqueues a job so many times, and then calls more, unless that is nil, with the choice still in force.
// Where Pass records, the first time runs op by op, and the others replay.
func (t *trial) run(j job, choice tuning.Choice, times int, more func()) {
	t.ReleaseGraphs()
	t.options.Choices = choice
	j.stage()
	for range times {
		t.Pass(j.ops)
	}
	if more != nil {
		more()
	}
	t.options.Choices = tuning.Choice{Candidate: t.Candidate} // for which loading reserves memory
}

// seconds is the time of one call.
func (t *trial) seconds(j job, choice tuning.Choice) float64 {
	var rate float64
	t.run(j, choice, 2, func() { rate = t.rate(func() { t.Pass(j.ops) }, trialFor) })
	return 1 / (rate * float64(j.calls))
}

// answer is all the memory of a job's result, guards included, after so many runs.
func (t *trial) answer(j job, choice tuning.Choice, times int) []byte {
	m := j.result.Mem.(*memory)
	t.fill(m, guardByte)
	t.run(j, choice, times, nil)
	all := make([]byte, m.bytes)
	t.Read(all, device.Tensor{Shape: byteRows(1, m.bytes, 1), Mem: m})
	_ = device.Sync(t) // the device keeps its error
	return all
}

// difference describes where two answers, of a shape and a guard row on either side, are further apart than rounding explains.
func difference(got, want []byte, s device.Shape, tolerance float64) string {
	size := s.Type.Size()
	mine, proven := make([]float32, s.Cols), make([]float32, s.Cols)
	for row := 0; len(want) > 0; row++ {
		cols := s.Cols
		if row == 0 || row > s.Rows {
			cols = 0
		}
		if !bytes.Equal(got[cols*size:s.Stride*size], want[cols*size:s.Stride*size]) {
			return fmt.Sprintf("it wrote outside its result, in row %d", row-1)
		}
		device.Widen(mine, got[:cols*size], s.Type)
		device.Widen(proven, want[:cols*size], s.Type)
		var typical float64
		for _, v := range proven[:cols] {
			typical += math.Abs(float64(v)) / float64(cols)
		}
		for col, v := range proven[:cols] {
			if off := math.Abs(float64(mine[col] - v)); !(off <= tolerance*(math.Abs(float64(v))+typical)) {
				return fmt.Sprintf("row %d, column %d is %v, and the proven kernel gives %v", row-1, col, mine[col], v)
			}
		}
		got, want = got[s.Stride*size:], want[s.Stride*size:]
	}
	return ""
}
