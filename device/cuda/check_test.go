//go:build cuda

package cuda

import (
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"
	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
)

// dissenter is a reference that disagrees about one op, which to the check is a kernel that is wrong.
type dissenter struct {
	device.Device
	op    string
	dim   int     // of the heads, for attention, or of the outputs, for experts
	added float32 // to the first result
}

func (d dissenter) spoil(op string, t device.Tensor) {
	if op == d.op {
		device.View[float32](t.Row(0))[0] += d.added
	}
}

func (d dissenter) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	d.Device.AddNorm(dst, x, delta, n)
	d.spoil("AddNorm", dst)
}

func (d dissenter) MatMul(dst, x device.Tensor, w device.Weight) {
	d.Device.MatMul(dst, x, w)
	d.spoil("MatMul", dst)
}

func (d dissenter) Attention(dst, qkv device.Tensor, c device.Cache, layer int, m device.Scoring) {
	if d.Device.Attention(dst, qkv, c, layer, m); c.Spec().Heads.Dim == d.dim {
		d.spoil("Attention", dst)
	}
}

func (d dissenter) Combine(dst, src device.Tensor, r device.Router) {
	if d.Device.Combine(dst, src, r); dst.Cols == d.dim {
		d.spoil("Combine", dst)
	}
}

func TestCheckCoversEveryKernel(t *testing.T) {
	d := open(t, Options{MaxRows: 1, MaxDraws: 1, MaxContext: 1})
	for _, c := range d.Checks() {
		t.Logf("%-56s error %.1e, tolerance %.1e", c.Name, c.MaxError, c.Tolerance)
		if !c.Passed {
			t.Errorf("%s failed", c.Name)
		}
	}
	for i, k := range d.kernels {
		if k.launches == 0 {
			t.Errorf("no check launches %s", kernels.All[i].Name)
		}
	}
}

func TestMismatchNamesTheKernel(t *testing.T) {
	for name, wrong := range map[string]dissenter{
		"add_norm to bfloat16":            {op: "AddNorm", added: float32(math.NaN())},
		"cublasGemmEx float32 to float32": {op: "MatMul", added: 1e-3},
		"attend_plain":                    {op: "Attention", dim: 24, added: 0.02},
		"moe_plain":                       {op: "Combine", dim: 5, added: 0.02},
	} {
		wrong.Device = reference(t)
		_, err := New(complete(t, Options{Reference: wrong}))
		wantError(t, err, name)
		if mismatch, ok := errors.AsType[*MismatchError](err); !ok || strings.Contains(err.Error(), "rope") ||
			!slices.ContainsFunc(mismatch.Checks, func(c Check) bool { return c.Passed }) {
			t.Errorf("got %v, want a MismatchError that blames only what failed, and holds all checks", err)
		}
	}
}

func TestTensorCoreMismatchFallsBack(t *testing.T) {
	var log strings.Builder
	d := open(t, Options{
		Reference: dissenter{reference(t), "Attention", 128, 0.02},
		Log:       hclog.New(&hclog.LoggerOptions{Output: &log}),
	})
	if text := log.String(); strings.Count(text, "[WARN]") != 1 || !strings.Contains(text, "attend_prefill_128") {
		t.Errorf("logged %q, want one warning that names the kernel", text)
	}

	// The two kinds of kernel round differently, so equal bits tell which one ran.
	plain := open(t, Options{Plain: true})
	for dim, fallsBack := range map[int]bool{64: false, 128: true} {
		p := probe{run: func(t *trial) []float32 { return probeAttention(t, dim, 9) }}
		got, err := p.on(d)
		noError(t, err)
		want, err := p.on(plain)
		noError(t, err)
		if slices.Equal(got, want) != fallsBack {
			t.Errorf("head size %d: the plain kernel served: %v, want %v", dim, !fallsBack, fallsBack)
		}
	}
}

func TestExpertMismatchFallsBack(t *testing.T) {
	var log strings.Builder
	d := open(t, Options{
		Reference: dissenter{reference(t), "Combine", wide.outputs/2 - 2, 0.02},
		Log:       hclog.New(&hclog.LoggerOptions{Output: &log}),
	})
	if text := log.String(); strings.Count(text, "[WARN]") != 2 || !strings.Contains(text, "moe_wide_bfloat16") {
		t.Errorf("logged %q, want a warning for each type of the wide kernel", text)
	}

	// With the plain kernel gone, a launch of it fails and names it.
	for _, c := range []struct {
		tiling
		fallsBack bool
	}{{narrow, false}, {wide, true}} {
		d.kernels[kernels.MoEPlain].function, d.err = cu.Function{}, nil
		_, err := probe{run: func(t *trial) []float32 {
			return probeExperts(t, device.BF16, device.RouterSpec{Experts: 1, Chosen: 1, MaxRows: c.slots}, 8, 8)
		}}.on(d)
		if (err != nil && strings.Contains(err.Error(), "moe_plain")) != c.fallsBack {
			t.Errorf("%+v: got %v, want the plain kernel launched: %v", c.tiling, err, c.fallsBack)
		}
	}
}
