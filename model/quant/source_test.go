package quant

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/opcheck"
	"lockstep/model/checkpoint"
	"lockstep/test/fixture"
)

// file is a safetensors file of random tensors, which start at odd bytes.
type file struct {
	rng    *rand.ChaCha8
	header map[string]any
	data   []byte
}

func newFile(seed byte) *file {
	f := &file{rng: rand.NewChaCha8([32]byte{seed}), header: map[string]any{}}
	f.data = make([]byte, 0, 1<<20)
	f.add("odd", "U8", 1)
	return f
}

// add returns the tensor's bytes, which may be edited until the file has grown past 1 MiB.
func (f *file) add(leaf, dtype string, shape ...int) []byte {
	size := map[string]int{"U8": 1, "I8": 1, "F8_E4M3": 1, "I32": 4, "F32": 4}[dtype]
	for _, n := range shape {
		size *= n
	}
	start := len(f.data)
	f.data = append(f.data, make([]byte, size)...)
	f.header["m."+leaf] = map[string]any{"dtype": dtype, "shape": append([]int{}, shape...), "data_offsets": []int{start, len(f.data)}}
	_, _ = f.rng.Read(f.data[start:])
	return f.data[start:]
}

// floats adds numbers from 1 to 2.
func (f *file) floats(leaf string, shape ...int) (values []float32) {
	for word := range slices.Chunk(f.add(leaf, "F32", shape...), 4) {
		bits := binary.LittleEndian.Uint32(word)>>9 | 0x3f80_0000
		binary.LittleEndian.PutUint32(word, bits)
		values = append(values, math.Float32frombits(bits))
	}
	return values
}

// fp8 adds codes that are not NaN.
func (f *file) fp8(leaf string, shape ...int) []byte {
	codes := f.add(leaf, "F8_E4M3", shape...)
	for i := range codes {
		codes[i] &^= 0x10
	}
	return codes
}

// matrix finds the file's module.
func (f *file) matrix(t testing.TB, settings string, rows, cols int) device.Matrix {
	header, err := json.Marshal(f.header)
	fixture.Must(t, err)
	for len(header)%8 != 0 {
		header = append(header, ' ')
	}
	dir := t.TempDir()
	content := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, f.data)
	fixture.Must(t, os.WriteFile(filepath.Join(dir, checkpoint.SingleFile), content, 0o600))
	ckpt, err := checkpoint.Open(dir)
	fixture.Must(t, err)
	t.Cleanup(func() { ckpt.Close() })
	m, err := NewFinder(mustParse(t, settings), ckpt).Find(Module{Name: "m", Class: Linear, Rows: rows, Cols: cols})
	fixture.Must(t, err)
	m, err = Prepare(m)
	fixture.Must(t, err)
	return m
}

// nibble is part i of a word of 32 bits.
func nibble(data []byte, word, i int) int {
	return int(binary.LittleEndian.Uint32(data[4*word:]) >> (4 * i) & 0xf)
}

// packings each add a matrix of n outputs and k inputs in groups of 24, and give its numbers one at a time,
// by the format's formula. The libraries' own checkpoints, in package model, hold the formulas to be right.
var packings = []struct {
	name, settings string
	add            func(f *file, n, k, groups int) func(r, c int) float32
}{
	{"fp8", `{"quant_method":"fp8","weight_block_size":[5,24]}`, func(f *file, n, k, groups int) func(r, c int) float32 {
		codes, scales := f.fp8("weight", n, k), f.floats("weight_scale_inv", ceilDiv(n, 5), groups)
		return func(r, c int) float32 { return device.FP8.Level(codes[r*k+c], 0) * scales[r/5*groups+c/24] }
	}},
	{"fbgemm", `{"quant_method":"fbgemm_fp8"}`, func(f *file, n, k, _ int) func(r, c int) float32 {
		codes, scales := f.fp8("weight", n, k), f.floats("weight_scale", n, 1)
		return func(r, c int) float32 { return device.FP8.Level(codes[r*k+c], 0) * scales[r] }
	}},
	{"w8a16", compressed(`{"group_size":24}`), func(f *file, n, k, groups int) func(r, c int) float32 {
		codes, scales := f.add("weight_packed", "I32", n, ceilDiv(k, 4)), f.floats("weight_scale", n, groups)
		return func(r, c int) float32 { return float32(int(codes[r*4*ceilDiv(k, 4)+c])-128) * scales[r*groups+c/24] }
	}},
	{"w4a8", compressed(`{"num_bits":4,"group_size":24}`), func(f *file, n, k, groups int) func(r, c int) float32 {
		codes, scales := f.add("weight", "I8", n, k), f.floats("weight_scale", n, groups)
		for i, code := range codes {
			codes[i] = byte(int8(code) >> 4)
		}
		return func(r, c int) float32 { return float32(int8(codes[r*k+c])) * scales[r*groups+c/24] }
	}},
	{"w4a16", compressed(`{"num_bits":4,"group_size":24,"symmetric":false}`), func(f *file, n, k, groups int) func(r, c int) float32 {
		codes, scales := f.add("weight_packed", "I32", n, ceilDiv(k, 8)), f.floats("weight_scale", n, groups)
		zeros := f.add("weight_zero_point", "I32", ceilDiv(n, 8), groups)
		return func(r, c int) float32 {
			return float32(nibble(codes, r*ceilDiv(k, 8)+c/8, c%8)-nibble(zeros, r/8*groups+c/24, r%8)) * scales[r*groups+c/24]
		}
	}},
	{"awq", `{"quant_method":"awq","group_size":24}`, func(f *file, n, k, groups int) func(r, c int) float32 {
		words := ceilDiv(n, 8)
		codes, zeros, scales := f.add("qweight", "I32", k, words), f.add("qzeros", "I32", groups, words), f.floats("scales", groups, n)
		return func(r, c int) float32 {
			i := r%8/2 + r%2*4
			return float32(nibble(codes, c*words+r/8, i)-nibble(zeros, c/24*words+r/8, i)) * scales[c/24*n+r]
		}
	}},
	{"gptq", `{"quant_method":"gptq","bits":4,"group_size":24,"sym":false}`, func(f *file, n, k, groups int) func(r, c int) float32 {
		words := ceilDiv(n, 8)
		codes, zeros, scales := f.add("qweight", "I32", ceilDiv(k, 8), n), f.add("qzeros", "I32", groups, words), f.floats("scales", groups, n)
		meant := slices.Clone(zeros)
		for word := range slices.Chunk(zeros, 4) { // as GPTQModel saves them, with a borrow from the neighbour of each 0
			binary.LittleEndian.PutUint32(word, binary.LittleEndian.Uint32(word)-0x1111_1111)
		}
		return func(r, c int) float32 {
			return float32(nibble(codes, c/8*n+r, c%8)-nibble(meant, c/24*words+r/8, r%8)) * scales[c/24*n+r]
		}
	}},
	{"gptq8", `{"quant_method":"gptq","bits":8,"group_size":24}`, func(f *file, n, k, groups int) func(r, c int) float32 {
		zeros := f.add("qzeros", "I32", groups, ceilDiv(n, 4))
		copy(zeros, slices.Repeat([]byte{127}, len(zeros)))
		codes, scales := f.add("qweight", "I32", ceilDiv(k, 4), n), f.floats("scales", groups, n)
		return func(r, c int) float32 { return float32(int(codes[4*(c/4*n+r)+c%4])-128) * scales[c/24*n+r] }
	}},
	{"nvfp4", `{"quant_algo":"NVFP4","group_size":24}`, func(f *file, n, k, groups int) func(r, c int) float32 {
		scales, codes, global := f.fp8("weight_scale", n, groups), f.add("weight", "U8", n, ceilDiv(k, 2)), f.floats("weight_scale_2")
		return func(r, c int) float32 {
			return device.FP4.Level(codes[r*ceilDiv(k, 2)+c/2]>>(c%2*4)&0xf, 0) * (device.FP8.Level(scales[r*groups+c/24], 0) * global[0])
		}
	}},
}

// checkViews compares the whole matrix and random parts of it with its numbers.
func checkViews(t *testing.T, rng *rand.Rand, m device.Matrix, want func(r, c int) float32) {
	t.Helper()
	for i := range 12 {
		row, col, view := 0, 0, m
		if i > 0 {
			row, col = rng.IntN(m.Rows), rng.IntN(m.Cols)
			view = m.RowRange(row, row+1+rng.IntN(m.Rows-row)).ColRange(col, col+1+rng.IntN(m.Cols-col))
		}
		got := make([]float32, view.Rows*view.Cols)
		view.Dequantize(got)
		for i, v := range got {
			if r, c := row+i/view.Cols, col+i%view.Cols; v != want(r, c) {
				t.Fatalf("%s, %dx%d from %d,%d of %dx%d: %d,%d is %v, want %v", m.Format, view.Rows, view.Cols, row, col, m.Rows, m.Cols, r, c, v, want(r, c))
			}
		}
		if m.Format.Code.Bits() == 4 && view.Cols%2 == 1 {
			var b device.Band
			if view.Read(&b); b.Codes[view.Cols/2] > 0xf {
				t.Fatalf("%s: the spare nibble of %d columns from %d is not 0", m.Format, view.Cols, col)
			}
		}
	}
	fixture.Must(t, Fault(m))
}

func TestAnyPartOfAnyPackingIsRead(t *testing.T) {
	for _, p := range packings {
		t.Run(p.name, func(t *testing.T) {
			rng := rand.New(rand.NewPCG(1, 2))
			for seed := range byte(10) {
				f, n, k := newFile(seed), 1+rng.IntN(45), 1+rng.IntN(200)
				want := p.add(f, n, k, ceilDiv(k, 24))
				checkViews(t, rng, f.matrix(t, p.settings, n, k), want)
			}
		})
	}
}

func TestANaNCodeMakesItsGroupNaN(t *testing.T) {
	const rows, cols = 3, 51
	for _, at := range []int{0, 30, 77, rows*cols - 1} {
		f := newFile(1)
		f.fp8("weight", rows, cols)[at] = 0x7f | byte(at%2)<<7
		f.floats("weight_scale_inv", 1, 3)
		var b device.Band
		f.matrix(t, packings[0].settings, rows, cols).Read(&b)
		for i, scale := range b.Scales {
			if want := i == at/cols*3+at%cols/24; finite(scale) == want || b.Codes[at] != 0 {
				t.Errorf("with NaN at %d, scale %d is %v and the code %#x", at, i, scale, b.Codes[at])
			}
		}
	}
}

func TestACommonFormatHoldsBothExactly(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for i, a := range opcheck.Formats {
		m := opcheck.RandomMatrix(a, 5, 150, uint64(i))
		want := make([]float32, m.Rows*m.Cols)
		m.Dequantize(want)
		for _, b := range append(slices.Clone(opcheck.Formats), device.Format{Type: device.BF16}) {
			f := Common(a, b, device.F32)
			// Only int8 and FP8 have no code in common, and nothing needs more bits than the wider has.
			apart := b.Code == 0 || a.Code != b.Code && a.Code.Bits()+b.Code.Bits() == 16
			if f != Common(b, a, device.F32) || f.Quantized() == apart || a.Code == b.Code && f.Code != a.Code || f.Quantized() && a.Scale != f.Scale && f.Scale != device.F32 {
				t.Fatalf("%s and %s have %s in common", a, b, f)
			}
			checkViews(t, rng, Convert(m, f), func(r, c int) float32 { return want[r*m.Cols+c] })
		}
	}
}

// readAll reads a matrix in bands, as a device does.
func readAll(b *testing.B, m device.Matrix) {
	var band device.Band
	b.SetBytes(int64(m.Format.Code.Bytes(m.Rows * m.Cols)))
	for b.Loop() {
		for row := 0; row < m.Rows; row += 32 {
			m.RowRange(row, row+32).Read(&band)
		}
	}
}

func BenchmarkRead(b *testing.B) {
	const n, k = 8192, 8192
	for _, p := range packings {
		b.Run(p.name, func(b *testing.B) {
			f := newFile(1)
			p.add(f, n, k, ceilDiv(k, 24))
			readAll(b, f.matrix(b, p.settings, n, k))
		})
	}
	dense := make([]uint16, n*k)
	for i := range dense {
		dense[i] = 0x3c00 + uint16(rand.IntN(0x400)) + uint16(rand.IntN(2))<<15
	}
	for _, code := range []device.Code{device.Int8, device.FP8} {
		b.Run(fmt.Sprint("to-", code), func(b *testing.B) {
			readAll(b, Quantize(device.HostTensor(device.Dense(device.BF16, n, k), device.Raw(dense)), false, code, 0))
		})
	}
}
