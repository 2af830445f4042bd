//go:build cuda

package cuda

import (
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/device/devicetest"
	"lockstep/device/nvidia/driver"
	"lockstep/device/nvidia/libs"
)

// complete fills in the limits. It skips the test on a host with no driver.
func complete(t testing.TB, o Options) Options {
	t.Helper()
	if err := driver.Load(); errors.Is(err, driver.ErrMissing) {
		t.Skipf("needs a GPU, or the stand-in of scripts/standin-env: %v", err)
	}
	if o.MaxRows == 0 {
		o.MaxRows, o.MaxDraws, o.MaxContext = devicetest.MaxRows, devicetest.MaxDraws, devicetest.MaxContext
	}
	return o
}

func open(t testing.TB, o Options) *Device {
	t.Helper()
	d, err := New(complete(t, o))
	noError(t, err)
	t.Cleanup(func() { noError(t, d.Close()) })
	return d
}

func noError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Fatalf("got %v, want an error that says %q", err, word)
		}
	}
}

func alloc(t testing.TB, d *Device, s device.Shape) device.Tensor {
	t.Helper()
	tensor, err := d.Alloc(s)
	noError(t, err)
	return tensor
}

func download(t *testing.T, d *Device, tensor device.Tensor) []byte {
	t.Helper()
	data := make([]byte, tensor.Rows*rowBytes(tensor))
	d.Read(data, tensor)
	noError(t, device.Sync(d))
	return data
}

func randomBytes(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func TestOps(t *testing.T) {
	for name, o := range map[string]Options{"default": {}, "plain": {Plain: true}, "float32": {Float32: true}, "deterministic": {Deterministic: true}} {
		t.Run(name, func(t *testing.T) {
			devicetest.Run(t, func(t *testing.T) device.Device {
				d := open(t, o)
				// A fallback would let the suite pass without the kernels that it is here to test.
				for _, c := range d.Checks() {
					if !c.Passed() {
						t.Fatalf("the start-up check failed: %+v", c)
					}
				}
				return d
			})
		})
	}
}

func TestOverlapCanBeTurnedOff(t *testing.T) {
	if d := open(t, Options{NoOverlap: true}); d.overlap {
		t.Error("kernels overlap")
	}
}

func TestMissingGPUIsNamed(t *testing.T) {
	_, err := New(complete(t, Options{Ordinal: 999}))
	wantError(t, err, "GPU 999", "CUDA_VISIBLE_DEVICES")
}

func TestBlackwellPassesOverAnOlderCUBLAS(t *testing.T) {
	if os.Getenv("LOCKSTEP_STANDIN") == "" {
		t.Skip("only the stand-in's versions can be set")
	}
	noError(t, driver.Load())
	library, err := libs.CUBLAS(driver.Version(), new(Device).knowsThisGPU)
	noError(t, err)
	hopper, blackwell := Device{capability: 90}, Device{capability: 100}
	t.Setenv("LOCKSTEP_STANDIN_CUBLAS_VERSION", "120603")
	noError(t, hopper.knowsThisGPU(library))
	wantError(t, blackwell.knowsThisGPU(library), "is cuBLAS 12.6", "12.8 or later")
	t.Setenv("LOCKSTEP_STANDIN_CUBLAS_VERSION", "120800")
	noError(t, blackwell.knowsThisGPU(library))
}

func TestRunningOutOfMemoryIsNotFatal(t *testing.T) {
	d := open(t, Options{})
	_, err := d.Alloc(device.Dense(device.F32, 1, d.Facts().Memory))
	wantError(t, err, "too little", "more ranks")
	download(t, d, alloc(t, d, device.Dense(device.F32, 1, 1)))
}

func TestMixedTypes(t *testing.T) {
	ones := func(typ device.DType) device.Tensor {
		data := make([]byte, 2*typ.Size())
		device.Narrow(data, []float32{1, 1}, typ)
		return device.HostTensor(device.Dense(typ, 1, 2), data)
	}
	multiply := func(d *Device, parts ...device.Tensor) ([]float32, error) {
		w, err := d.Load(device.DenseLinear(parts...))
		if err != nil {
			return nil, err
		}
		x, dst := alloc(t, d, device.Padded(device.F32, 1, 2)), alloc(t, d, device.Padded(device.F32, 1, len(parts)))
		d.Write(x, device.Raw([]float32{2, 3}))
		d.MatMul(dst, x, w)
		got := make([]float32, len(parts))
		d.Read(device.Raw(got), dst)
		return got, device.Sync(d)
	}

	got, err := multiply(open(t, Options{Float32: true}), ones(device.BF16), ones(device.F16))
	if err != nil || got[0] != 5 || got[1] != 5 {
		t.Fatalf("in float32 got %v, %v; want 5 twice", got, err)
	}
	d := open(t, Options{})
	_, err = multiply(d, ones(device.BF16), ones(device.F16))
	wantError(t, err, "bfloat16 with float16", "--dtype float32")
	_, err = multiply(d, ones(device.BF16))
	wantError(t, err, "bfloat16 with float32", "--dtype float32")
}

func TestGatedGEMMInParts(t *testing.T) {
	const rows = 8 // more than fit the scratch
	d := open(t, Options{MaxRows: 3, MaxDraws: 1, MaxContext: 1})
	scalar := func(v float32) device.Tensor {
		return device.HostTensor(device.Dense(device.F32, 1, 1), device.Raw([]float32{v}))
	}
	w, err := d.Load(device.Linear{Parts: device.DenseLinear(scalar(64), scalar(2)).Parts, Activation: device.GatedSiLU})
	noError(t, err)
	x, dst := alloc(t, d, device.Padded(device.F32, rows, 1)), alloc(t, d, device.Padded(device.F32, rows, 1))
	d.Write(x, device.Raw([]float32{1, 2, 3, 4, 5, 6, 7, 8}))
	d.MatMul(dst, x, w)
	for i, got := range device.View[float32](download(t, d, dst)) {
		// So large a gate passes through silu unchanged.
		if want := float32(128 * (i + 1) * (i + 1)); got != want {
			t.Errorf("row %d is %v, want %v", i, got, want)
		}
	}
}

func TestMeasuringFreesItsMemory(t *testing.T) {
	d := open(t, Options{})
	before := len(d.allocations)
	bandwidth, err := d.CopyBandwidth(1 << 20)
	noError(t, err)
	if bandwidth == 0 || len(d.allocations) != before {
		t.Fatalf("measured %v, and went from %d allocations to %d", bandwidth, before, len(d.allocations))
	}
}
