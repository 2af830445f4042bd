package device_test

import (
	"encoding/json"
	"math"
	"os"
	"testing"

	"lockstep/device"
	"lockstep/test/fixture"
)

func narrow(v float32, t device.DType) byte {
	var code [1]byte
	device.Narrow(code[:], []float32{v}, t)
	return code[0]
}

// scripts/reference/float8.py recorded every code, and for E4M3 the float32s at and beside every level and tie.
func TestFloatsOfOneByteConvertAsInPyTorch(t *testing.T) {
	var recorded map[string]struct {
		Widened          [256]uint32 // the bits of each code as float32
		Inputs, Narrowed []uint32
	}
	data, err := os.ReadFile("testdata/float8.json")
	fixture.Must(t, err)
	fixture.Must(t, json.Unmarshal(data, &recorded))
	for name, dtype := range map[string]device.DType{"E4M3": device.E4M3, "E8M0": device.E8M0} {
		r := recorded[name]
		for code, bits := range r.Widened {
			got, want := make([]float32, 1), math.Float32frombits(bits)
			device.Widen(got, []byte{byte(code)}, dtype)
			if bothNaN := math.IsNaN(float64(got[0])) && math.IsNaN(float64(want)); !bothNaN && math.Float32bits(got[0]) != bits {
				t.Errorf("%s %#x widens to %g, want %g", name, code, got[0], want)
			}
		}
		for i, bits := range r.Inputs {
			v := math.Float32frombits(bits)
			if got, want := narrow(v, dtype), byte(r.Narrowed[i]); got != want {
				t.Errorf("%g narrows to %s %#x, want %#x", v, name, got, want)
			}
		}
	}
}

func TestE4M3SaturatesAndKeepsNaN(t *testing.T) {
	const largest, nan, sign = 0x7e, 0x7f, 0x80
	for _, v := range []float32{449, 464, 465, 480, 512, math.MaxFloat32, float32(math.Inf(1))} {
		if up, down := narrow(v, device.E4M3), narrow(-v, device.E4M3); up != largest || down != sign|largest {
			t.Errorf("±%g narrows to %#x and %#x", v, up, down)
		}
	}
	if got := narrow(float32(math.NaN()), device.E4M3); got&^sign != nan {
		t.Errorf("NaN narrows to %#x", got)
	}
}
