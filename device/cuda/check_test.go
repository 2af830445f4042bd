//go:build cuda

package cuda

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/cuda/tuning"
	"lockstep/device/opcheck"
)

// faulty is a GPU on which one kernel is wrong: an op that launches it has its first result changed.
// Without a kernel's name, the ops that launch none are wrong, which are those that only call cuBLAS.
type faulty struct {
	*Device
	kernel string
	added  float32
}

func (f faulty) launches() (n int) {
	for i, k := range f.kernels {
		if f.kernel == "" || f.kernel == kernels.All[i].Name {
			n += k.launches
		}
	}
	return n
}

func (f faulty) spoil(dst device.Tensor, op func()) {
	before := f.launches()
	op()
	if launched := f.launches() > before; launched == (f.kernel == "") {
		return
	}
	cell := dst.RowRange(0, 1).ColRange(0, 1)
	data, value := make([]byte, dst.Type.Size()), make([]float32, 1)
	f.Read(data, cell)
	f.fail(device.Sync(f))
	device.Widen(value, data, dst.Type)
	value[0] += f.added
	device.Narrow(data, value, dst.Type)
	f.Write(cell, data)
}

func (f faulty) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	f.spoil(dst, func() { f.Device.AddNorm(dst, x, delta, n) })
}

func (f faulty) MatMul(dst, x device.Tensor, w device.Weight) {
	f.spoil(dst, func() { f.Device.MatMul(dst, x, w) })
}

func (f faulty) Attention(dst, qkv device.Tensor, c device.Cache, layer int, s device.Scoring) {
	f.spoil(dst, func() { f.Device.Attention(dst, qkv, c, layer, s) })
}

func (f faulty) MatMulExperts(dst, x device.Tensor, w device.Weight, r device.Router) {
	f.spoil(dst, func() { f.Device.MatMulExperts(dst, x, w, r) })
}

func TestCheckCoversEveryKernel(t *testing.T) {
	d := open(t, Options{MaxRows: 1, MaxDraws: 1, MaxContext: 1})
	noError(t, d.CheckFeatures())
	var launched []string
	for _, c := range d.Checks() {
		t.Logf("%-28s %.2f of the allowed error, in %v", c.Name, c.Worst, c.Kernels)
		if !c.Passed() {
			t.Errorf("%s failed: %s", c.Name, c.Mismatch)
		}
		launched = append(launched, c.Kernels...)
	}
	for _, candidate := range tuning.All {
		d := open(t, Options{Choices: tuning.Choice{Candidate: candidate}})
		checks, err := d.checkCandidate(candidate)
		noError(t, err)
		for _, c := range checks {
			if !c.Passed() {
				t.Errorf("%s failed with %s: %s", c.Name, candidate, c.Mismatch)
			}
			launched = append(launched, c.Kernels...)
		}
		if d.candidateOps == 0 && d.hasWgmma() {
			t.Errorf("no check uses %s", candidate)
		}
	}
	for _, entry := range kernels.All {
		if !slices.Contains(launched, entry.Name) && (d.hasWgmma() || !strings.HasPrefix(entry.Name, "wgmma")) && (d.lt.offers[byBlock] || !slices.Contains(fp8Kernels, entry.Name)) {
			t.Errorf("no check launches %s", entry.Name)
		}
	}
}

func TestMismatchNamesTheKernel(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the start-up check eight times")
	}
	for name, wrong := range map[string]faulty{
		"AddNorm/bfloat16":  {kernel: "add_norm", added: float32(math.NaN())},
		"MatMul/float32":    {added: 1e-3},
		"Attention/24":      {kernel: "attend_plain", added: 0.02},
		"Experts/many rows": {kernel: "moe_plain", added: 0.02},
	} {
		wrong.Device = open(t, Options{})
		err := wrong.check(wrong)
		wantError(t, err, name, wrong.kernel)
		mismatch, ok := errors.AsType[*MismatchError](err)
		if !ok || strings.Contains(err.Error(), "RoPE") || !slices.ContainsFunc(mismatch.Checks, Check.Passed) {
			t.Errorf("got %v, want a MismatchError that blames only what failed, and holds all checks", err)
		}
	}
}

func TestTensorCoreMismatchFallsBack(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the start-up check four times")
	}
	experts := func(t tiling) opcheck.Case {
		return opcheck.Experts(device.BF16, device.RouterSpec{Experts: 1, Chosen: 1, MaxRows: t.slots}, 8, 8)
	}
	for _, c := range []struct {
		kernel, plain        string
		affected, unaffected opcheck.Case
	}{
		{"attend_prefill_128", "attend_plain", opcheck.Attention(128, 9), opcheck.Attention(64, 9)},
		{"moe_wide_bfloat16", "moe_plain", experts(wide), experts(narrow)},
	} {
		var log strings.Builder
		d := open(t, Options{Log: hclog.New(&hclog.LoggerOptions{Output: &log})})
		noError(t, d.check(faulty{d, c.kernel, 0.02}))
		if text := log.String(); strings.Count(text, "[WARN]") != 1 || !strings.Contains(text, c.kernel) {
			t.Errorf("logged %q, want one warning that names %s", text, c.kernel)
		}

		got, err := d.runCase(c.affected, d)
		noError(t, err)
		if !got.Passed() || slices.Contains(got.Kernels, c.kernel) || !slices.Contains(got.Kernels, c.plain) {
			t.Errorf("got %+v, want %s in place of %s", got, c.plain, c.kernel)
		}
		got, err = d.runCase(c.unaffected, d)
		noError(t, err)
		if !got.Passed() || slices.Contains(got.Kernels, c.plain) {
			t.Errorf("got %+v, want no use of %s", got, c.plain)
		}
	}
}
