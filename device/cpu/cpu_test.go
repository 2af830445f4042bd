package cpu

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"lockstep/device"
	"lockstep/device/devicetest"
)

var allKernels = []string{"avx512-bf16", "avx512", "avx2", "reference"}

func needKernels(t testing.TB, name string) kernels {
	i := slices.Index(Kernels(), name)
	if i < 0 {
		t.Skipf("this processor cannot run the %s kernels", name)
	}
	return available()[i]
}

func TestOps(t *testing.T) {
	for _, name := range allKernels {
		for _, o := range []Options{{Threads: 1, Float32: true, Kernels: name}, {Threads: 3, Kernels: name}} {
			t.Run(fmt.Sprintf("%s/threads=%d", name, o.Threads), func(t *testing.T) {
				needKernels(t, name)
				devicetest.Run(t, func(t *testing.T) device.Device {
					d, err := New(o)
					if err != nil {
						t.Fatal(err)
					}
					return d
				})
			})
		}
	}
}

// The code around the bf16 kernels has layouts of its own, which this tests on any processor.
func TestOpsInBF16(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	devicetest.Run(t, func(*testing.T) device.Device { return newDevice(referenceBF16(), Options{Threads: 3}) })
}

func TestUnknownKernelsAreRefused(t *testing.T) {
	if _, err := New(Options{Kernels: "sse"}); err == nil || !strings.Contains(err.Error(), "reference") {
		t.Fatalf("got %v, want an error that lists the kernels", err)
	}
}

type countingOp []atomic.Int32

func (o countingOp) run(_ *worker, task int) { o[task].Add(1) }

func TestPoolRunsEachTaskOnce(t *testing.T) {
	for _, crowded := range []bool{false, true} {
		p := newPool(4, crowded, &reference)
		for round := range 3000 {
			if round%500 == 0 {
				time.Sleep(3 * time.Millisecond) // lets the threads fall asleep
			}
			counts := make(countingOp, round%23)
			p.run(counts, len(counts))
			for task := range counts {
				if n := counts[task].Load(); n != 1 {
					t.Fatalf("round %d: task %d ran %d times", round, task, n)
				}
			}
		}
		p.close()
	}
}

// BenchmarkMatMul cycles through more weights than the processor's caches hold, as a model does.
func BenchmarkMatMul(b *testing.B) {
	benchmarkMatMul(b, func(outputs, inputs int) device.Matrix {
		s := device.Dense(device.BF16, outputs, inputs)
		return device.DenseMatrix(device.HostTensor(s, make([]byte, s.Bytes())))
	})
}

func benchmarkMatMul(b *testing.B, matrix func(outputs, inputs int) device.Matrix) {
	for _, name := range allKernels[:3] {
		for _, shape := range [][2]int{{3072, 576}, {576, 1536}, {2048, 8192}} {
			for _, rows := range []int{1, 32, 512} {
				outputs, inputs := shape[0], shape[1]
				b.Run(fmt.Sprintf("%s/%dx%dx%d", name, rows, outputs, inputs), func(b *testing.B) {
					needKernels(b, name)
					d, _ := New(Options{Threads: 2, Kernels: name})
					defer d.Close()
					l := device.Linear{Parts: []device.Matrix{matrix(outputs, inputs)}, Input: d.InputType(device.BF16)}
					size := l.Parts[0].Format.Bytes(outputs, inputs)
					weights := make([]device.Weight, 256<<20/size)
					for i := range weights {
						weights[i], _ = d.Load(l)
					}
					x, _ := d.Alloc(device.Padded(l.Input, rows, inputs))
					dst, _ := d.Alloc(device.Padded(device.F32, rows, outputs))
					d.Write(x, make([]byte, x.Bytes()))
					b.SetBytes(int64(size))
					for i := 0; b.Loop(); i++ {
						d.MatMul(dst, x, weights[i%len(weights)])
					}
					b.ReportMetric(2*float64(rows*outputs*inputs)*float64(b.N)/float64(b.Elapsed()), "GFLOP/s")
				})
			}
		}
	}
}
