//go:build cuda

package cuda

import (
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"lockstep/device"
	"lockstep/device/opcheck"
)

func TestAnFP8CacheIsCheckedWhenItIsFirstMade(t *testing.T) {
	d := open(t, Options{})
	checked := func() bool {
		return slices.ContainsFunc(d.Checks(), func(c Check) bool { return strings.HasPrefix(c.Name, opcheck.FP8CacheFeature) })
	}
	spec := device.CacheSpec{Layers: 3, Heads: device.Heads{Count: 4, Group: 2, Dim: 40}}
	whole := d.PageBytes(spec)
	for _, spec.FP8 = range []bool{false, true} {
		_, err := d.NewCache(spec, 1)
		noError(t, err)
		if checked() != spec.FP8 {
			t.Errorf("after making %+v, the FP8 kernels have been checked: %v", spec, checked())
		}
	}
	if got := d.PageBytes(spec); 2*got != whole {
		t.Errorf("a page takes %d bytes in FP8, and %d in float16", got, whole)
	}
}

func TestAWrongFP8AttentionFallsBack(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the start-up check and the FP8 cache's")
	}
	d := open(t, Options{})
	noError(t, d.runQuickCases(opcheck.FP8CacheFeature, faulty{d, "attend_decode_64_fp8", 0.02}))
	d.checked[opcheck.FP8CacheFeature] = nil
	for kernel, c := range map[string]opcheck.Case{
		"attend_plain_fp8":      opcheck.FP8Attention(64, 9),
		"attend_decode_128_fp8": opcheck.FP8Attention(128, 9),
		"attend_decode_64":      opcheck.Attention(64, 9),
	} {
		got, err := d.runCase(c, d)
		noError(t, err)
		if !got.Passed() || !slices.Contains(got.Kernels, kernel) || slices.Contains(got.Kernels, "attend_decode_64_fp8") {
			t.Errorf("got %+v, want a pass with %s", got, kernel)
		}
	}
}

func TestPlainAttentionIsLoggedOnce(t *testing.T) {
	var log strings.Builder
	d := open(t, Options{Log: hclog.New(&hclog.LoggerOptions{Output: &log})})
	for _, c := range []struct{ dim, warnings int }{{64, 0}, {40, 1}, {24, 1}} {
		_, err := d.runCase(opcheck.Attention(c.dim, 9), d)
		noError(t, err)
		if got := strings.Count(log.String(), "plain kernel serves"); got != c.warnings {
			t.Errorf("after heads of %d the log is %q, want %d warnings", c.dim, &log, c.warnings)
		}
	}
}

// The sizes of shared memory are from the CUDA C++ Programming Guide.
func TestDecodeFillsWhatSharedMemoryHolds(t *testing.T) {
	for kib, want := range map[int]int{228: 3, 164: 2, 100: 1} {
		d := Device{sharedBytes: kib << 10, facts: Facts{Multiprocessors: 10}}
		if got := d.residentBlocks(headKind{128, device.F16}); got != 10*want {
			t.Errorf("with %d KiB: got %d blocks, want %d", kib, got, 10*want)
		}
	}
}
