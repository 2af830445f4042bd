package quant

import (
	"bytes"
	"encoding/hex"
	"math"
	"math/rand/v2"
	"testing"

	"lockstep/device"
	"lockstep/test/fixture"
)

type hexBytes []byte

func (h *hexBytes) UnmarshalText(text []byte) (err error) {
	*h, err = hex.DecodeString(string(text))
	return err
}

func TestQuantizeMatchesPyTorch(t *testing.T) {
	var cases []struct {
		Type, Code           string
		Group, Rows, Cols    int
		Dense, Codes, Scales hexBytes
	}
	readJSON(t, fixture.Dir("at-load/matrices.json"), &cases)
	for _, c := range cases {
		dtype := map[string]device.DType{"float32": device.F32, "float16": device.F16, "bfloat16": device.BF16}[c.Type]
		code := map[string]device.Code{"int8": device.Int8, "fp8": device.FP8}[c.Code]
		var b device.Band
		Quantize(device.HostTensor(device.Dense(dtype, c.Rows, c.Cols), c.Dense), false, code, c.Group).Read(&b)
		if !bytes.Equal(b.Codes, c.Codes) || !bytes.Equal(device.Raw(b.Scales), c.Scales) {
			t.Errorf("%s to %s in groups of %d: got codes %x and scales %x, want %x and %x", c.Type, c.Code, c.Group, b.Codes, device.Raw(b.Scales), c.Codes, c.Scales)
		}
	}
}

func TestQuantizeGivesTheSameNumbersInAnyShardAndOrientation(t *testing.T) {
	rng := rand.New(rand.NewPCG(5, 6))
	for i := range 24 {
		rows, cols := 1+rng.IntN(70), 1+rng.IntN(100)
		values, transposed := make([]float32, rows*cols), make([]float32, rows*cols)
		for j := range values {
			values[j] = float32(rng.NormFloat64())
			transposed[j%cols*rows+j/cols] = values[j]
		}
		code, group := []device.Code{device.Int8, device.FP8}[i%2], []int{0, 32, 12}[i%3]
		m := Quantize(device.HostTensor(device.Dense(device.F32, rows, cols), device.Raw(values)), false, code, group)
		whole := make([]float32, rows*cols)
		m.Dequantize(whole)
		want := func(r, c int) float32 { return whole[r*cols+c] }
		checkViews(t, rng, m, want)
		checkViews(t, rng, Quantize(device.HostTensor(device.Dense(device.F32, cols, rows), device.Raw(transposed)), true, code, group), want)
	}
}

func TestQuantizeKeepsWhatIsNotFiniteFromBecomingANumber(t *testing.T) {
	values := []float32{1, nan, 1, float32(math.Inf(-1)), 1e-44, 0, math.MaxFloat32, 1}
	for _, code := range []device.Code{device.Int8, device.FP8} {
		var b device.Band
		Quantize(device.HostTensor(device.Dense(device.F32, 4, 2), device.Raw(values)), false, code, 0).Read(&b)
		if finite(b.Scales[0]) || finite(b.Scales[1]) || b.Scales[2] != 0 || !positive(b.Scales[3]) || !bytes.Equal(b.Codes[:6], make([]byte, 6)) {
			t.Errorf("%s: got codes %x and scales %v", code, b.Codes, b.Scales)
		}
	}
}
