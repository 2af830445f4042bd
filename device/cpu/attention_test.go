package cpu

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"lockstep/device"
)

// attendInChunks returns the attention of each row of one sequence's qkv, which enters some rows at a time.
func attendInChunks(t *testing.T, o Options, spec device.CacheSpec, m device.Scoring, qkv []float32, chunk int) []byte {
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
		d.Stage(&device.Batch{Tokens: make([]int32, end-first), Spans: []device.Span{{Count: end - first, Position: first, Pages: device.PageTable{pages}}}})
		d.RoPE(in.RowRange(first, end), cache, 0, device.HeadNorm{}, nil)
		d.Attention(out.RowRange(first, end), in.RowRange(first, end), cache, 0, m)
	}
	return out.Flat().Row(0)
}

func TestAttentionOverSeveralBlocksIsTheSameInAnyChunks(t *testing.T) {
	spec := device.CacheSpec{Layers: 1, Heads: device.Heads{Count: 3, Group: 3, Dim: 48}, Input: device.BF16}
	t.Run("dense", func(t *testing.T) { testAnyChunks(t, spec) })
	spec.FP8, spec.Scales = true, []device.CacheScale{{Key: 0.011, Value: 30}}
	t.Run("fp8", func(t *testing.T) {
		if testing.Short() {
			t.Skip("it takes over a second")
		}
		testAnyChunks(t, spec)
	})
}

func testAnyChunks(t *testing.T, spec device.CacheSpec) {
	const rows = 2*blockPositions + 41
	rng, qkv := rand.New(rand.NewPCG(5, 6)), make([]float32, rows*spec.Heads.QKVCols())
	for i := range qkv {
		qkv[i] = float32(rng.NormFloat64() * 2)
	}
	for _, name := range allKernels[:3] {
		t.Run(name, func(t *testing.T) {
			needKernels(t, name)
			for _, m := range []device.Scoring{{}, {Window: 9}, {Window: blockPositions + 3}, {Scale: 0.1, SoftCap: 3}} {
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

func TestAnFP8PageIsHalfTheSize(t *testing.T) {
	d := newDevice(reference, Options{})
	defer d.Close()
	spec := device.CacheSpec{Layers: 3, Heads: device.Heads{Count: 4, Group: 2, Dim: 40}}
	whole := d.PageBytes(spec)
	spec.FP8 = true
	if got := d.PageBytes(spec); 2*got != whole {
		t.Errorf("a page takes %d bytes in FP8, and %d in float16", got, whole)
	}
}

func TestAScoreThatIsNotFiniteSpoilsLaterBlocks(t *testing.T) {
	const rows, dim, bad = blockPositions + 20, 16, 5
	spec := device.CacheSpec{Layers: 1, Heads: device.Heads{Count: 1, Group: 1, Dim: dim}, Input: device.BF16}
	qkv := make([]float32, rows*3*dim)
	qkv[bad*3*dim+dim] = float32(math.NaN()) // in a key
	for _, name := range Kernels() {
		for _, spec.FP8 = range []bool{false, true} {
			for i, v := range device.View[float32](attendInChunks(t, Options{Kernels: name}, spec, device.Scoring{}, qkv, rows)) {
				if math.IsNaN(float64(v)) != (i/dim >= bad) {
					t.Fatalf("%s, FP8 %v: row %d holds %v", name, spec.FP8, i/dim, v)
				}
			}
		}
	}
}

// smolLM2Cache is that of SmolLM2-135M.
var smolLM2Cache = device.CacheSpec{Layers: 30, Heads: device.Heads{Count: 9, Group: 3, Dim: 64}, Input: device.BF16}

func BenchmarkAttention(b *testing.B) { benchmarkAttention(b, smolLM2Cache, 0, false) }

func BenchmarkAttentionFP8(b *testing.B) {
	spec := smolLM2Cache
	spec.FP8 = true
	benchmarkAttention(b, spec, 0, false)
}

// BenchmarkAttentionStyles has other sizes of head, a soft cap, and sinks.
func BenchmarkAttentionStyles(b *testing.B) {
	for _, s := range []struct {
		dim, group int
		softCap    float32
		sinks      bool
	}{{64, 8, 0, false}, {64, 8, 0, true}, {80, 4, 0, false}, {96, 1, 0, false}, {128, 4, 0, false}, {256, 2, 0, false}, {256, 2, 50, false}, {512, 8, 0, false}} {
		b.Run(fmt.Sprintf("dim=%d,cap=%v,sinks=%v", s.dim, s.softCap, s.sinks), func(b *testing.B) {
			spec := device.CacheSpec{Layers: 8, Heads: device.Heads{Count: 8, Group: s.group, Dim: s.dim}, Input: device.BF16}
			benchmarkAttention(b, spec, s.softCap, s.sinks)
		})
	}
}

// benchmarkAttention cycles through a cache's layers.
func benchmarkAttention(b *testing.B, spec device.CacheSpec, softCap float32, sinks bool) {
	for _, name := range allKernels[:3] {
		for _, work := range [][3]int{{1, 512, 0}, {1, 512, 3584}, {32, 1, 159}, {1, 1, 4095}, {4, 1, 4095}} {
			seqs, rows, position := work[0], work[1], work[2]
			b.Run(fmt.Sprintf("%s/%dx%d+%d", name, seqs, position, rows), func(b *testing.B) {
				needKernels(b, name)
				d, _ := New(Options{Threads: 2, Kernels: name})
				defer d.Close()
				batch, pages := &device.Batch{Tokens: make([]int32, seqs*rows)}, (position+rows)/pageSize
				for seq := range seqs {
					span := device.Span{Row: seq * rows, Count: rows, Position: position}
					for page := range pages {
						span.Pages[0] = append(span.Pages[0], int32(seq*pages+page))
					}
					batch.Spans = append(batch.Spans, span)
				}
				kv, _ := d.NewCache(spec, seqs*pages)
				clear(kv.(*cache).data) // gives it memory of its own
				qkv, _ := d.Alloc(device.Padded(device.F32, seqs*rows, spec.Heads.QKVCols()))
				dst, _ := d.Alloc(device.Padded(d.InputType(spec.Input), seqs*rows, spec.Heads.Count*spec.Heads.Dim))
				scoring := device.Scoring{SoftCap: softCap}
				if sinks {
					scoring.Sinks, _ = d.Alloc(device.Padded(device.F32, 1, spec.Heads.Count))
				}
				d.Stage(batch)
				for i := 0; b.Loop(); i++ {
					d.Attention(dst, qkv, kv, i%spec.Layers, scoring)
				}
				b.ReportMetric(2*float64(dst.Rows*dst.Cols*(2*position+rows+1))*float64(b.N)/float64(b.Elapsed()), "GFLOP/s")
			})
		}
	}
}
