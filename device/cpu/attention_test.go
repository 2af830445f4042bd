package cpu

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"lockstep/device"
)

// attendInChunks returns the attention of each row of one sequence's qkv, which enters some rows at a time.
func attendInChunks(t *testing.T, o Options, spec device.CacheSpec, m device.Mask, qkv []float32, chunk int) []byte {
	d, err := New(o)
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	rows := len(qkv) / spec.Heads.QKVCols()
	pages := make([]int32, rows/pageSize+1)
	for i := range pages {
		pages[i] = int32(i)
	}
	cache, err := d.NewCache(spec, len(pages))
	if err != nil {
		t.Fatal(err)
	}
	in := device.HostTensor(device.Dense(device.F32, rows, spec.Heads.QKVCols()), bytes.Clone(device.Raw(qkv)))
	shape := device.Dense(device.F32, rows, spec.Heads.Count*spec.Heads.Dim)
	out := device.HostTensor(shape, make([]byte, shape.Bytes()))
	for first := 0; first < rows; first += chunk {
		end := min(first+chunk, rows)
		d.Stage(&device.Batch{Tokens: make([]int32, end-first), Spans: []device.Span{{Count: end - first, Position: first, Pages: pages}}})
		d.RoPE(in.RowRange(first, end), cache, 0, device.HeadNorm{})
		d.Attention(out.RowRange(first, end), in.RowRange(first, end), cache, 0, m)
	}
	return out.Flat().Row(0)
}

func TestAttentionOverSeveralBlocksIsTheSameInAnyChunks(t *testing.T) {
	const rows = 2*blockPositions + 41
	spec := device.CacheSpec{Layers: 1, Heads: device.Heads{Count: 3, Group: 3, Dim: 48}, Input: device.BF16}
	rng, qkv := rand.New(rand.NewPCG(5, 6)), make([]float32, rows*spec.Heads.QKVCols())
	for i := range qkv {
		qkv[i] = float32(rng.NormFloat64() * 2)
	}
	for _, name := range allKernels[:3] {
		t.Run(name, func(t *testing.T) {
			needKernels(t, name)
			for _, m := range []device.Mask{{}, {Window: 9}, {Window: blockPositions + 3}} {
				for _, wide := range []bool{false, true} {
					whole := attendInChunks(t, Options{Kernels: name, Float32: wide}, spec, m, qkv, rows)
					for _, chunk := range []int{1, 7, 101} {
						if !bytes.Equal(whole, attendInChunks(t, Options{Kernels: name, Float32: wide, Threads: 2, Crowded: true}, spec, m, qkv, chunk)) {
							t.Errorf("%+v, float32 %v: chunks of %d change the result", m, wide, chunk)
						}
					}
				}
			}
		})
	}
}

func TestAScoreThatIsNotFiniteSpoilsLaterBlocks(t *testing.T) {
	const rows, dim, bad = blockPositions + 20, 16, 5
	spec := device.CacheSpec{Layers: 1, Heads: device.Heads{Count: 1, Group: 1, Dim: dim}, Input: device.BF16}
	qkv := make([]float32, rows*3*dim)
	qkv[bad*3*dim+dim] = float32(math.NaN()) // in a key
	for _, name := range Kernels() {
		for i, v := range device.View[float32](attendInChunks(t, Options{Kernels: name}, spec, device.Mask{}, qkv, rows)) {
			if math.IsNaN(float64(v)) != (i/dim >= bad) {
				t.Fatalf("%s: row %d holds %v", name, i/dim, v)
			}
		}
	}
}
