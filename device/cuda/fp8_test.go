//go:build cuda

package cuda

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

var fp8Limits = Options{MaxRows: 64, MaxDraws: 64, MaxContext: 64}

// fp8Kernels serve FP8 products, so a GPU or a library without those leaves them unused.
var fp8Kernels = []string{"add_norm_quantize", "quantize_by_block", "quantize_by_row", "scale_activate", "scale_activate_quantize"}

// openFP8 skips the test on a GPU that lacks any way of scaling.
func openFP8(t testing.TB, o Options) *Device {
	t.Helper()
	if testing.Short() {
		t.Skip("runs the start-up check, and that of FP8")
	}
	d := open(t, o)
	if !d.lt.offers[byBlock] {
		t.Skip("needs Hopper and cuBLAS 12.9")
	}
	return d
}

func openLogged(t *testing.T, opener func(testing.TB, Options) *Device) (*Device, *strings.Builder) {
	t.Helper()
	o, log := fp8Limits, new(strings.Builder)
	o.Log = hclog.New(&hclog.LoggerOptions{Output: log})
	return opener(t, o), log
}

// launchesIn counts by kernel what work launches.
func launchesIn(d *Device, work func()) map[string]int {
	before, counts := d.kernels, map[string]int{}
	work()
	for i, k := range d.kernels {
		if n := k.launches - before[i].launches; n > 0 {
			counts[kernels.All[i].Name] = n
		}
	}
	return counts
}

func normals(t device.DType, count int, seed uint64) []byte {
	rng, values, data := rand.New(rand.NewPCG(seed, 1)), make([]float32, count), make([]byte, count*t.Size())
	for i := range values {
		values[i] = float32(rng.NormFloat64())
	}
	device.Narrow(data, values, t)
	return data
}

// fp8MLP is a norm and a gated MLP, whose ops give hints if asked to.
type fp8MLP struct {
	*Device
	norm                      device.Norm
	up, down                  device.Weight
	x, normed, middle, result device.Tensor
}

func newFP8MLP(t *testing.T, d *Device, shared opcheck.FP8Scales, rows int, inputScale float32, hints bool) *fp8MLP {
	const width = 256
	m := &fp8MLP{Device: d, norm: device.Norm{Gain: alloc(t, d, device.Padded(device.F32, 1, width)), Eps: 1e-5}}
	load := func(l device.Linear, seeds ...uint64) device.Weight {
		for _, seed := range seeds {
			l.Parts = append(l.Parts, opcheck.FP8Matrix(shared, width, width, seed))
		}
		l.Input, l.Parts[0].InputScale = device.BF16, inputScale
		w, err := d.Load(l)
		noError(t, err)
		return w
	}
	m.down = load(device.Linear{}, 1)
	up := device.Linear{Activation: device.GatedSiLU}
	if hints {
		up.Reader = m.down
	}
	if m.up = load(up, 2, 3); hints {
		m.norm.Reader = m.up
	}
	m.x, m.result = alloc(t, d, device.Padded(device.F32, rows, width)), alloc(t, d, device.Padded(device.F32, rows, width))
	m.normed, m.middle = alloc(t, d, device.Padded(device.BF16, rows, width)), alloc(t, d, device.Padded(device.BF16, rows, width))
	d.Write(m.norm.Gain, normals(device.F32, width, 4))
	m.feed(5)
	return m
}

func (m *fp8MLP) feed(seed uint64) { m.Write(m.x, normals(device.F32, m.x.Rows*m.x.Cols, seed)) }

func (m *fp8MLP) normalize() { m.AddNorm(m.normed, m.x, device.Tensor{}, m.norm) }

func (m *fp8MLP) forward(_, _ int) {
	m.normalize()
	m.MatMul(m.middle, m.normed, m.up)
	m.MatMul(m.result, m.middle, m.down)
}

// The device's sums hold 24 rows, so more go in parts, of which the last has spare rows.
func TestFusedRoundingGivesTheBitsOfPlainRounding(t *testing.T) {
	d := openFP8(t, Options{MaxRows: 24, MaxDraws: 1, MaxContext: 1})
	for _, c := range []struct {
		shared      opcheck.FP8Scales
		rows        int
		inputScale  float32
		parts, tail int // launches after the first product, and after the second
	}{
		{opcheck.PerChannel, 17, 0, 1, 0}, {opcheck.PerTensor, 53, 0, 3, 0}, {opcheck.PerTensor, 24, 0.5, 1, 0},
		{opcheck.PerBlock, 56, 0, 3, 0}, {opcheck.PerBlock, 52, 0, 3, 3}, {opcheck.PerBlock, 24, 0.5, 1, 0},
	} {
		fused, plain := newFP8MLP(t, d, c.shared, c.rows, c.inputScale, true), newFP8MLP(t, d, c.shared, c.rows, c.inputScale, false)
		want := map[string]int{"add_norm_quantize": 1, "scale_activate_quantize": c.parts}
		if c.tail > 0 {
			want["scale_activate"] = c.tail
		}
		if got := launchesIn(d, func() { fused.forward(0, 0) }); !maps.Equal(got, want) {
			t.Errorf("%+v: with hints launched %v, want %v", c, got, want)
		}
		if got := launchesIn(d, func() { plain.forward(0, 0) }); got["quantize_by_row"]+got["quantize_by_block"] != 2 {
			t.Errorf("%+v: without hints launched %v, want 2 that only round", c, got)
		}
		if !bytes.Equal(download(t, d, fused.result), download(t, d, plain.result)) {
			t.Errorf("%+v: hints change the result", c)
		}
	}
}

// Whatever comes between a hinted norm and a product, the product is that of what its input holds by then.
func TestStaleRoundedRowsAreNeverUsed(t *testing.T) {
	const rows = 24
	d := openFP8(t, fp8Limits)
	m, other := newFP8MLP(t, d, opcheck.PerChannel, rows, 0, true), newFP8MLP(t, d, opcheck.PerBlock, rows, 0, true)
	changed := normals(device.BF16, rows*m.x.Cols, 6)
	other.feed(7)
	other.forward(0, 0)
	fresh := func(x device.Tensor, w device.Weight) []byte {
		d.Copy(other.middle.RowRange(0, x.Rows), x)
		d.MatMul(other.result.RowRange(0, x.Rows), other.middle.RowRange(0, x.Rows), w)
		return download(t, d, other.result.RowRange(0, x.Rows))
	}
	for name, c := range map[string]struct {
		between func()
		x       device.Tensor
		w       device.Weight
	}{
		"a write":                 {func() { d.Write(m.normed, changed) }, m.normed, m.up},
		"a copy into some of it":  {func() { d.Copy(m.normed.RowRange(3, 5), other.normed.RowRange(0, 2)) }, m.normed, m.up},
		"a norm without a hint":   {func() { d.AddNorm(m.normed, other.x, device.Tensor{}, device.Norm{Gain: m.norm.Gain}) }, m.normed, m.up},
		"a product into it":       {func() { d.MatMul(m.normed, other.normed, other.down) }, m.normed, m.up},
		"a product of other rows": {func() { d.MatMul(other.result, other.normed, m.down) }, m.normed, m.up},
		"another tensor":          {func() {}, other.normed, m.up},
		"other rows":              {func() {}, m.normed.RowRange(4, rows), m.up},
		"another weight":          {func() {}, m.normed, other.up},
		// A collective takes the address, and then works on the stream by itself.
		"a collective": {func() {
			d.Pointer(m.normed)
			known := d.fresh
			d.Write(m.normed, changed)
			d.fresh = known
		}, m.normed, m.up},
	} {
		m.normalize()
		c.between()
		d.MatMul(m.result.RowRange(0, c.x.Rows), c.x, c.w)
		if !bytes.Equal(download(t, d, m.result.RowRange(0, c.x.Rows)), fresh(c.x, c.w)) {
			t.Errorf("after %s the product read stale rows", name)
		}
	}

	// A pass that was recorded after a hinted norm is replayed without one.
	ops := func(_, _ int) { d.MatMul(m.result, m.normed, m.up) }
	d.Stage(decoding(rows))
	for range 2 {
		m.normalize()
		d.Pass(ops)
	}
	d.Write(m.normed, changed)
	d.Pass(ops)
	if !bytes.Equal(download(t, d, m.result), fresh(m.normed, m.up)) {
		t.Error("a replay read stale rows")
	}
}

func TestFP8ProductsReplayAndAllocateNothing(t *testing.T) {
	const rows = 24
	d := openFP8(t, fp8Limits)
	for _, shared := range []opcheck.FP8Scales{opcheck.PerChannel, opcheck.PerBlock} {
		m := newFP8MLP(t, d, shared, rows, 0, true)
		ops, allocations := m.forward, len(d.allocations)
		for pass := range uint64(3) {
			m.feed(10 + pass)
			d.Stage(decoding(rows))
			launched := launchesIn(d, func() { d.Pass(ops) })
			got := download(t, d, m.result)
			m.forward(0, 0)
			if replayed := len(launched) == 0; replayed != (pass == 2) || !bytes.Equal(got, download(t, d, m.result)) {
				t.Errorf("%s: pass %d launched %v, or differs from its ops", shared, pass, launched)
			}
		}
		if n := testing.AllocsPerRun(2, func() { m.forward(0, 0) }); n != 0 || len(d.allocations) != allocations {
			t.Errorf("%s: %v allocations on the host, and %d on the GPU", shared, n, len(d.allocations)-allocations)
		}
	}
}

func TestRoundingKeepsWhatIsNotFinite(t *testing.T) {
	const rows = 20
	d := openFP8(t, fp8Limits)
	for _, shared := range []opcheck.FP8Scales{opcheck.PerChannel, opcheck.PerBlock} {
		m := newFP8MLP(t, d, shared, rows, 0, false)
		m.normalize()
		for row, value := range []float64{math.NaN(), math.Inf(1)} {
			cell := make([]byte, 2)
			device.Narrow(cell, []float32{float32(value)}, device.BF16)
			d.Write(m.normed.RowRange(row, row+1).ColRange(130, 131), cell)
		}
		d.Write(m.normed.RowRange(2, 3), make([]byte, rowBytes(m.normed)))
		d.MatMul(m.result, m.normed, m.down)
		for i, got := range device.View[float32](download(t, d, m.result)) {
			if row := i / m.result.Cols; math.IsNaN(float64(got)) != (row < 2) || row == 2 && got != 0 {
				t.Fatalf("%s: row %d holds %v", shared, row, got)
			}
		}
	}
}

func TestWhichWeightsGetFP8Products(t *testing.T) {
	d := openFP8(t, fp8Limits)
	blocks := opcheck.FP8Matrix(opcheck.PerBlock, 384, 384, 1)
	weightOnly := opcheck.FP8Matrix(opcheck.PerChannel, 32, 32, 1)
	weightOnly.Format.Inputs = 0
	for name, c := range map[string]struct {
		parts []device.Matrix
		want  bool
	}{
		"whole blocks":                 {[]device.Matrix{blocks.RowRange(128, 384).ColRange(128, 384), blocks.RowRange(0, 128).ColRange(0, 256)}, true},
		"a short last block":           {[]device.Matrix{blocks.RowRange(0, 192)}, true},
		"rows that cut a block":        {[]device.Matrix{blocks.RowRange(64, 320)}, false},
		"a short block before another": {[]device.Matrix{blocks.RowRange(0, 64), blocks.RowRange(128, 256)}, false},
		"columns that cut a block":     {[]device.Matrix{blocks.ColRange(64, 320)}, false},
		"columns that end in a block":  {[]device.Matrix{blocks.ColRange(0, 192)}, false},
		"an odd width":                 {[]device.Matrix{opcheck.FP8Matrix(opcheck.PerChannel, 32, 40, 1)}, false},
		"inputs that may not round":    {[]device.Matrix{weightOnly}, false},
	} {
		w, err := d.Load(device.Linear{Parts: c.parts, Input: device.BF16})
		noError(t, err)
		if got := w.(*weight).fp8 != nil; got != c.want {
			t.Errorf("%s: FP8 products are %v, want %v", name, got, c.want)
		}
	}
}

// rounders names the kernels of FP8 products that an MLP launches.
func rounders(t *testing.T, d *Device, shared opcheck.FP8Scales, rows int) string {
	m := newFP8MLP(t, d, shared, rows, 0, true)
	names := slices.Sorted(maps.Keys(launchesIn(d, func() { m.forward(0, 0) })))
	noError(t, device.Sync(d))
	return strings.Join(slices.DeleteFunc(names, func(name string) bool {
		return !slices.Contains(fp8Kernels, name)
	}), " ")
}

const (
	bothFused   = "add_norm_quantize scale_activate_quantize"
	scaledAfter = "add_norm_quantize scale_activate scale_activate_quantize"
)

func TestFP8ProductsFollowTheGPUAndTheLibrary(t *testing.T) {
	if os.Getenv("LOCKSTEP_STANDIN") == "" || testing.Short() {
		t.Skip("needs the stand-in, and starts it six times")
	}
	for _, c := range []struct{ setting, value, byChannel, byBlock string }{
		{"CAPABILITY", "90", bothFused, bothFused},
		{"CAPABILITY", "86", "", ""},
		{"CAPABILITY", "89", scaledAfter, ""},
		{"CUBLAS_VERSION", "120800", scaledAfter, ""},
		{"LT_SCALE_MODES", "1", scaledAfter, ""},
		{"LT_SCALE_MODES", "0", "", ""},
	} {
		t.Run(c.setting+"="+c.value, func(t *testing.T) {
			t.Setenv("LOCKSTEP_STANDIN_"+c.setting, c.value)
			d, log := openLogged(t, open)
			noError(t, d.checkFeature(opcheck.FP8Feature))
			for _, check := range d.Checks() {
				if !check.Passed() {
					t.Errorf("%s failed: %s", check.Name, check.Mismatch)
				}
			}
			got := []string{rounders(t, d, opcheck.PerChannel, 20), rounders(t, d, opcheck.PerBlock, 24), rounders(t, d, opcheck.PerChannel, fp8Rows-1)}
			if want := []string{c.byChannel, c.byBlock, ""}; !slices.Equal(got, want) {
				t.Errorf("by channel, by block and with few rows it launched %q, want %q", got, want)
			}
			// Nobody expects FP8 products of a GPU before Ada.
			want := 0
			if c.byBlock == "" && d.capability >= 89 {
				want = 1
			}
			if strings.Count(log.String(), "multiplied in 16 bits") != want {
				t.Errorf("it logged %q, want %d warnings", log, want)
			}
		})
	}
}

func TestAShapeWithoutAnAlgorithmIsMultipliedWeightOnly(t *testing.T) {
	if os.Getenv("LOCKSTEP_STANDIN") == "" || testing.Short() {
		t.Skip("needs the stand-in, and runs the start-up check")
	}
	d := open(t, fp8Limits)
	for _, shared := range []opcheck.FP8Scales{opcheck.PerChannel, opcheck.PerBlock} {
		t.Setenv("LOCKSTEP_STANDIN_LT_SCALE_MODES", "")
		m, weightOnly := newFP8MLP(t, d, shared, 20, 0, true), newFP8MLP(t, d, shared, 20, 0, true)
		weightOnly.up.(*weight).fp8, weightOnly.down.(*weight).fp8 = nil, nil
		weightOnly.forward(0, 0)
		for modes, same := range map[string]bool{"255": false, "0": true} {
			t.Setenv("LOCKSTEP_STANDIN_LT_SCALE_MODES", modes)
			m.forward(0, 0)
			if bytes.Equal(download(t, d, m.result), download(t, d, weightOnly.result)) != same {
				t.Errorf("%s, with algorithms for modes %s: want equal results to be %v", shared, modes, same)
			}
		}
	}
}

// The library has an algorithm, but rejects a workspace that is not aligned.
func TestARejectedProductFallsBack(t *testing.T) {
	if os.Getenv("LOCKSTEP_STANDIN") == "" {
		t.Skip("needs the stand-in")
	}
	d, log := openLogged(t, openFP8)
	d.blas.workspace.Offset += 4
	if got := rounders(t, d, opcheck.PerChannel, 24); got != "" || !strings.Contains(log.String(), "INVALID_VALUE") {
		t.Errorf("it launched %q and logged %q, want no FP8 kernel and the library's error", got, log)
	}

	// The same holds after the check.
	d, log = openLogged(t, openFP8)
	m, weightOnly := newFP8MLP(t, d, opcheck.PerChannel, 24, 0, true), newFP8MLP(t, d, opcheck.PerChannel, 24, 0, true)
	weightOnly.up.(*weight).fp8, weightOnly.down.(*weight).fp8 = nil, nil
	d.blas.workspace.Offset += 4
	m.forward(0, 0)
	weightOnly.forward(0, 0)
	if !bytes.Equal(download(t, d, m.result), download(t, d, weightOnly.result)) || !strings.Contains(log.String(), "INVALID_VALUE") {
		t.Errorf("it logged %q, want the library's error and the answer of the weight-only kernels", log)
	}
}

// zeroing is a GPU whose fused norm gives the right result, and zeros for the codes of its first row.
type zeroing struct{ *Device }

func (z zeroing) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	z.Device.AddNorm(dst, x, delta, n)
	if fresh := z.fresh; fresh.reader != nil {
		z.Write(z.rounded[fresh.buffer].codes.RowRange(0, 1).ColRange(0, dst.Cols), make([]byte, dst.Cols))
		z.fresh = fresh
	}
}

func TestAWrongFP8KernelFallsBack(t *testing.T) {
	for _, c := range []struct{ kernel, byChannel, byBlock string }{
		{"quantize_by_block", bothFused, ""},
		{"quantize_by_row", "", bothFused},
		{"scale_activate", "", ""},
		{"add_norm_quantize", "quantize_by_row scale_activate", "quantize_by_block scale_activate"},
	} {
		d, log := openLogged(t, openFP8)
		var wrong device.Device = faulty{d, c.kernel, 1e4}
		if c.kernel == "add_norm_quantize" {
			wrong = zeroing{d}
		}
		d.checked[opcheck.FP8Feature] = d.runQuickCases(opcheck.FP8Feature, wrong)
		got := fmt.Sprint(rounders(t, d, opcheck.PerChannel, 20), "; ", rounders(t, d, opcheck.PerBlock, 24))
		if want := c.byChannel + "; " + c.byBlock; got != want || !strings.Contains(log.String(), "gives wrong answers") {
			t.Errorf("with %s wrong it launched %q and logged %q, want %q and a warning", c.kernel, got, log.String(), want)
		}
	}
}
