//go:build cuda

package cuda

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/device/cuda/tuning"
)

var (
	bf16    = device.Format{Type: device.BF16}
	fp8Rule = device.Format{Code: device.FP8, Scale: device.F32, Inputs: device.FP8}
)

func smallRequest(c tuning.Candidate, linears ...device.LinearShape) tuning.Request {
	caches := []device.CacheSpec{{Layers: 1, Heads: device.Heads{Count: 1, Group: 1, Dim: 128}}}
	return tuning.Request{Candidate: c, MaxRows: 40, MaxDraws: 20, MaxContext: 160, Ranks: []device.Shapes{{Input: device.BF16, Linears: linears, Caches: caches}}}
}

func TestEachCandidatePassesItsTrial(t *testing.T) {
	if !open(t, Options{}).hasWgmma() {
		t.Skip("some candidates need Hopper")
	}
	gated := device.LinearShape{Format: bf16, Activation: device.GatedSiLU, Outputs: 32, Inputs: 128}
	inFP8, experts := gated, device.LinearShape{Format: fp8Rule, Outputs: 16, Inputs: 128, Experts: 2, Chosen: 2, Among: 2}
	inFP8.Format = fp8Rule
	deterministic := smallRequest(tuning.WgmmaProduct, gated, experts)
	deterministic.Deterministic = true
	for name, c := range map[string]struct {
		tuning.Request
		sizes []int
	}{
		"cuBLASLt":            {smallRequest(tuning.CuBLASLt, gated, inFP8), []int{16, 32, 64, 32, 64}},
		"wgmma products":      {smallRequest(tuning.WgmmaProduct, gated, experts), []int{64, 64}},
		"with the same bits":  {deterministic, []int{64}},
		"wgmma attention":     {smallRequest(tuning.WgmmaAttention), []int{256}},
		"shared prefixes":     {smallRequest(tuning.SharedPrefix), []int{256}},
		"half batches in FP8": {smallRequest(tuning.HalfBatches, inFP8), []int{32}},
	} {
		t.Run(name, func(t *testing.T) {
			var sizes []int
			noError(t, Try(c.Request, 0, func(r tuning.Result) {
				sizes = append(sizes, r.Shape.Size)
				tunesLt := r.Choice.Algorithm != [8]uint64{}
				if r.Mismatch != "" || r.Choice.Candidate != c.Candidate || !(r.Seconds > 0 && r.Proven > 0) || tunesLt != (c.Candidate == tuning.CuBLASLt) {
					t.Errorf("got %+v", r)
				}
			}))
			if !slices.Equal(sizes, c.sizes) {
				t.Errorf("it tried sizes %v, want %v", sizes, c.sizes)
			}
		})
	}
}

func TestATrialCatchesWrongAnswers(t *testing.T) {
	d := open(t, Options{})
	var got tuning.Result
	tr := &trial{d, tuning.Request{Candidate: tuning.WgmmaProduct}, func(r tuning.Result) { got = r }}
	x, dst := tr.random(tr.alloc(device.Padded(device.F32, 6, 8)), false), tr.guarded(device.F32, 5, 8)
	calls := 0
	for want, candidate := range map[string]func(){
		"":                func() { d.Elementwise(dst, x.RowRange(0, 5), device.Tensor{}, device.Scaled, 1.001) },
		"the proven":      func() { d.Elementwise(dst, x.RowRange(0, 5), device.Tensor{}, device.Scaled, 1.2) },
		"row 4, column 0": func() { d.Copy(dst.RowRange(0, 4), x.RowRange(0, 4)) },
		"NaN":             func() { d.Elementwise(dst, x.RowRange(0, 5), device.Tensor{}, device.Scaled, float32(math.NaN())) },
		"outside its":     func() { d.Copy(device.Tensor{Shape: x.Shape, Mem: dst.Mem, Offset: dst.Offset}, x) },
		"different bits": func() {
			calls++
			d.Elementwise(dst, x.RowRange(0, 5), device.Tensor{}, device.Scaled, 1+float32(calls)/1e6)
		},
	} {
		tr.compare(tuning.Shape{}, 1, job{result: dst, calls: 1, stage: func() { d.Stage(tr.batchOf(1, 1, 1, 0)) }, ops: func(int, int) {
			if d.mayChoose(tuning.WgmmaProduct) {
				d.candidateOps++
				candidate()
			} else {
				d.Copy(dst, x.RowRange(0, 5))
			}
		}})
		if !strings.Contains(got.Mismatch, want) || want == "" && got.Mismatch != "" || got.Seconds == 0 {
			t.Errorf("got %+v, want a mismatch that says %q", got, want)
		}
	}
}

// The GPU expands noise by itself, and must get what the host would have sent.
func TestNoiseIsMadeOnTheGPU(t *testing.T) {
	d := open(t, Options{})
	for _, f := range []device.Format{bf16, fp8Rule} {
		made := device.Noise(f, 40, 64, 7)
		var results [2][]byte
		for i, m := range []device.Matrix{made, made.RowRange(0, made.Rows)} {
			w, err := d.Load(device.Linear{Parts: []device.Matrix{m}, Input: device.BF16})
			noError(t, err)
			x, dst := alloc(t, d, device.Padded(device.BF16, 3, 64)), alloc(t, d, device.Padded(device.F32, 3, 40))
			d.copyOverlapping(x, device.Noise(bf16, 3, 64, 0).Overlapping)
			d.MatMul(dst, x, w)
			results[i] = download(t, d, dst)
		}
		if !bytes.Equal(results[0], results[1]) || slices.Max(device.View[float32](results[0])) == 0 {
			t.Errorf("%s: got %v and %v", f, device.View[float32](results[0]), device.View[float32](results[1]))
		}
	}
}

func TestAGPUThatSharesTheHostsMemoryLeavesItSome(t *testing.T) {
	t.Setenv("LOCKSTEP_STANDIN_INTEGRATED", "1")
	d := open(t, Options{})
	if !d.integrated {
		t.Skip("needs such a GPU, or the stand-in")
	}
	if free, err := d.Available(); err != nil || free <= 0 || free > d.facts.Memory*7/8 {
		t.Errorf("got %d of %d, %v", free, d.facts.Memory, err)
	}
}
