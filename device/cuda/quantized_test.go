//go:build cuda

package cuda

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/hashicorp/go-hclog"

	"lockstep/device"
	"lockstep/device/cuda/kernels"
	"lockstep/device/opcheck"
)

var int4Groups = device.Format{Code: device.Int4, Group: 128, Scale: device.F16, Zeros: true}

func openQuantized(t *testing.T, o Options) *Device {
	t.Helper()
	if testing.Short() {
		t.Skip("runs the start-up check, and those of quantised weights")
	}
	o.MaxRows, o.MaxDraws, o.MaxContext = 64, 64, 64
	return open(t, o)
}

// kernelsOf names the kernels that work launches.
func kernelsOf(d *Device, work func()) string {
	return strings.Join(slices.Sorted(maps.Keys(launchesIn(d, work))), " ")
}

// randomProduct loads a random matrix, and gives its multiplication by so many random rows.
func randomProduct(t *testing.T, d *Device, f device.Format, rows, inputs int) (multiply func(), dst device.Tensor) {
	const outputs = 16
	typ := d.InputType(device.BF16)
	w, err := d.Load(device.Linear{Parts: []device.Matrix{opcheck.RandomMatrix(f, outputs, inputs, 1)}, Input: typ})
	noError(t, err)
	x, dst := alloc(t, d, device.Padded(typ, rows, inputs)), alloc(t, d, device.Padded(device.F32, rows, outputs))
	d.Write(x, normals(typ, rows*inputs, 2))
	return func() { d.MatMul(dst, x, w) }, dst
}

// productKernels names the kernels of such a product.
func productKernels(t *testing.T, d *Device, f device.Format, rows, inputs int) string {
	multiply, _ := randomProduct(t, d, f, rows, inputs)
	return kernelsOf(d, multiply)
}

// expertKernels names the kernels that multiply so many rows by quantised experts.
func expertKernels(t *testing.T, d *Device, f device.Format, rows int) string {
	const experts, outputs, inputs = 2, 16, 256
	typ := d.InputType(device.BF16)
	l := device.Linear{Parts: []device.Matrix{opcheck.RandomMatrix(f, outputs, inputs, 1)}, Input: typ}
	w, err := d.LoadExperts(slices.Repeat([]device.Linear{l}, experts))
	noError(t, err)
	r, err := d.NewRouter(device.RouterSpec{Experts: experts, Chosen: 1, MaxRows: rows})
	noError(t, err)
	logits, x := alloc(t, d, device.Padded(device.F32, rows, experts)), alloc(t, d, device.Padded(typ, rows, inputs))
	d.Write(logits, normals(device.F32, rows*experts, 2))
	d.Write(x, normals(typ, rows*inputs, 3))
	d.Route(r, logits, device.PerExpert{})
	dst := alloc(t, d, device.Padded(device.F32, rows, outputs))
	return kernelsOf(d, func() { d.MatMulExperts(dst, x, w, r) })
}

// A sum's tolerance would hide one wrong weight. A product with the identity matrix shows each alone.
func TestFastKernelsUnpackEveryWeight(t *testing.T) {
	const outputs, inputs = 11, gemmMostRows + 8
	d := openQuantized(t, Options{})
	identity := make([]float32, inputs*inputs)
	for i := range inputs {
		identity[i*inputs+i] = 1
	}
	for typ, unit := range map[device.DType]float64{device.F16: 0x1p-11, device.BF16: 0x1p-8} {
		x, dst := alloc(t, d, device.Padded(typ, inputs, inputs)), alloc(t, d, device.Padded(device.F32, inputs, outputs))
		data := make([]byte, len(identity)*typ.Size())
		device.Narrow(data, identity, typ)
		d.Write(x, data)
		for seed, f := range opcheck.Formats {
			f.Inputs = 0
			m, want := opcheck.RandomMatrix(f, outputs, inputs, uint64(seed)), make([]float32, outputs*inputs)
			m.Dequantize(want)
			w, err := d.Load(device.Linear{Parts: []device.Matrix{m}, Input: typ})
			noError(t, err)
			for family, each := range map[string]int{"gemv": kernels.GemvRows, "gemm": inputs / 2, "dequantize": inputs} {
				d.fill(dst.Mem.(*memory), 0xff)
				launched := kernelsOf(d, func() {
					for row := 0; row < inputs; row += each {
						d.MatMul(dst.RowRange(row, row+each), x.RowRange(row, row+each), w)
					}
				})
				if !strings.HasPrefix(launched, family) || !strings.HasSuffix(launched, "_"+typ.String()) {
					t.Fatalf("%s by %s, %d rows at a time, launched %q, want a fast %s", f, typ, each, launched, family)
				}
				for i, got := range device.View[float32](download(t, d, dst)) {
					// The scale, its product with the level, and a slab's number are each rounded. The last may be subnormal.
					number := float64(want[i%outputs*inputs+i/outputs])
					if !(math.Abs(float64(got)-number) <= 3*unit*math.Abs(number)+0x1p-24) {
						t.Fatalf("%s in %s: weight (%d, %d) is %v, want %v", f, launched, i%outputs, i/outputs, got, number)
					}
				}
			}
		}
	}
}

func TestWhichKernelsMultiplyQuantizedWeights(t *testing.T) {
	fast := openQuantized(t, Options{})
	oddGroups := int4Groups
	oddGroups.Group = 48
	for _, c := range []struct {
		format       device.Format
		rows, inputs int
		want         string
	}{
		{int4Groups, kernels.GemvRows, 256, "gemv_int4_bfloat16"},
		{int4Groups, kernels.GemvRows + 1, 256, "gemm_int4_bfloat16"},
		{int4Groups, kernels.GemvRows + 1, 2 * leastSlice, "add_slices gemm_int4_bfloat16"},
		{int4Groups, gemmMostRows + 1, 256, "dequantize_bfloat16"},
		{int4Groups, 1, 252, "dequantize_bfloat16"},
		{oddGroups, 1, 256, "dequantize_plain"},
	} {
		if got := productKernels(t, fast, c.format, c.rows, c.inputs); got != c.want {
			t.Errorf("%+v launched %q", c, got)
		}
	}
	got := fmt.Sprint(expertKernels(t, fast, int4Groups, kernels.GemvRows), ", ",
		expertKernels(t, fast, int4Groups, kernels.GemvRows+1), ", ", expertKernels(t, fast, oddGroups, 1))
	if want := "gemv_int4_bfloat16, gemm_int4_bfloat16, moe_plain_quantized"; got != want {
		t.Errorf("experts launched %q, want %q", got, want)
	}
}

func TestFastQuantizedKernelsCanBeTurnedOff(t *testing.T) {
	for name, o := range map[string]Options{"plain": {Plain: true}, "float32": {Float32: true}} {
		t.Run(name, func(t *testing.T) {
			d := openQuantized(t, o)
			for _, rows := range []int{1, kernels.GemvRows + 1} {
				dense, experts := productKernels(t, d, int4Groups, rows, 256), expertKernels(t, d, int4Groups, rows)
				if dense != "dequantize_plain" || experts != "moe_plain_quantized" {
					t.Errorf("%d rows launched %q, and for experts %q", rows, dense, experts)
				}
			}
		})
	}
}

func TestAWrongQuantizedKernelFallsBack(t *testing.T) {
	const gemv, gemm, unpack = "gemv_int4_bfloat16", "gemm_int4_bfloat16", "dequantize_bfloat16"
	var log strings.Builder
	d := openQuantized(t, Options{Log: hclog.New(&hclog.LoggerOptions{Output: &log})})
	feature := opcheck.WeightFeature(device.Int4, device.BF16)
	// Each kernel is wrong in turn, and stays retired.
	for _, c := range []struct{ wrong, dense, experts string }{
		{gemv, gemm, gemm},
		{gemm, unpack, "moe_plain_quantized"},
		{unpack, "dequantize_plain", "moe_plain_quantized"},
	} {
		log.Reset()
		noError(t, d.runQuickCases(feature, faulty{d, c.wrong, 1e4}))
		d.checked[feature] = nil
		if text := log.String(); strings.Count(text, "[WARN]") != 1 || !strings.Contains(text, c.wrong) {
			t.Errorf("logged %q, want one warning that names %s", text, c.wrong)
		}
		if dense, experts := productKernels(t, d, int4Groups, 1, 256), expertKernels(t, d, int4Groups, 1); dense != c.dense || experts != c.experts {
			t.Errorf("%+v launched %q, and for experts %q", c, dense, experts)
		}
	}
	wantError(t, d.runQuickCases(feature, faulty{d, "dequantize_plain", 1e4}), feature, "dequantize_plain")
}

func TestQuantizedProductsReplayAndAllocateNothing(t *testing.T) {
	d := openQuantized(t, Options{})
	for _, rows := range []int{1, 16} {
		multiply, dst := randomProduct(t, d, int4Groups, rows, 2*leastSlice)
		multiply()
		want, allocations := download(t, d, dst), len(d.allocations)
		ops := func(_, _ int) { multiply() }
		for pass := range 3 {
			d.fill(dst.Mem.(*memory), 0xff)
			d.Stage(decoding(rows))
			launched := kernelsOf(d, func() { d.Pass(ops) })
			if replayed := launched == ""; replayed != (pass == 2) || !bytes.Equal(download(t, d, dst), want) {
				t.Errorf("%d rows: pass %d launched %q, or differs from its op", rows, pass, launched)
			}
		}
		if n := testing.AllocsPerRun(2, multiply); n != 0 || len(d.allocations) != allocations {
			t.Errorf("%d rows: %v allocations on the host, and %d on the GPU", rows, n, len(d.allocations)-allocations)
		}
	}
}

func TestSlabsGiveTheProductOfTheWholeMatrix(t *testing.T) {
	const rows, outputs, inputs = 3, 2*slabAlign + 5, 12 // a width that only slabs serve
	d := openQuantized(t, Options{})
	whole := slabBytes
	t.Cleanup(func() { slabBytes = whole })
	x, dst := alloc(t, d, device.Padded(device.BF16, rows, inputs)), alloc(t, d, device.Padded(device.F32, rows, outputs))
	d.Write(x, normals(device.BF16, rows*inputs, 1))
	gate, up := opcheck.RandomMatrix(int4Groups, outputs, inputs, 2), opcheck.RandomMatrix(int4Groups, outputs, inputs, 3)
	for name, l := range map[string]device.Linear{
		"biased": {Parts: []device.Matrix{up}, Bias: device.View[float32](normals(device.F32, outputs, 4))},
		"gated":  {Parts: []device.Matrix{gate, up}, Activation: device.GatedSiLU},
	} {
		l.Input, slabBytes = device.BF16, whole
		w, err := d.Load(l)
		noError(t, err)
		d.MatMul(dst, x, w)
		want := device.View[float32](download(t, d, dst))

		slabBytes = 1
		d.fill(dst.Mem.(*memory), 0xff)
		if got := launchesIn(d, func() { d.MatMul(dst, x, w) }); got["dequantize_bfloat16"] != 3*len(l.Parts) {
			t.Errorf("%s: launched %v, want three slabs", name, got)
		}
		for i, got := range device.View[float32](download(t, d, dst)) {
			// cuBLAS may sum in another order for another shape.
			if !(math.Abs(float64(got-want[i])) <= 1e-3) {
				t.Fatalf("%s: output %d of row %d is %v in slabs, and %v at once", name, i%outputs, i/outputs, got, want[i])
			}
		}
	}
}
