package cpu

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/test/fixture"
)

// deltaWork is a DeltaNet with seeded weights, and inputs for some rows.
type deltaWork struct {
	*Device
	layer          device.DeltaNet
	dst, x, states device.Tensor
}

func newDeltaWork(t testing.TB, k kernels, h device.DeltaHeads, rows, slots int) deltaWork {
	d, rng := newDevice(k, Options{}), rand.New(rand.NewPCG(5, 6))
	t.Cleanup(func() { d.Close() })
	random := func(rows, cols int, value func() float64) device.Tensor {
		tensor, err := d.Alloc(device.Padded(device.F32, rows, cols))
		fixture.Must(t, err)
		for r := range rows {
			for i, row := 0, floats(tensor, r); i < cols; i++ {
				row[i] = float32(value())
			}
		}
		return tensor
	}
	return deltaWork{
		Device: d,
		layer: device.DeltaNet{
			Heads: h, Conv: random(device.ConvTaps, h.ConvCols(), rng.NormFloat64), Eps: 1e-6,
			Rate: random(1, h.Count, rng.Float64), StepBias: random(1, h.Count, rng.NormFloat64), Gain: random(1, h.ValueDim, rng.NormFloat64),
		},
		dst:    random(rows, h.Count*h.ValueDim, rng.Float64),
		x:      random(rows, h.InputCols(), rng.NormFloat64),
		states: random(slots, h.Count*h.HeadState(), rng.Float64),
	}
}

// inSpans takes one sequence through all rows, in spans whose lengths next gives. It returns the results and the last state.
func (w deltaWork) inSpans(next func() int) (all []float32) {
	for done := 0; done < w.x.Rows; {
		span := device.Span{Row: done, Position: done, Count: min(next(), w.x.Rows-done)}
		w.Stage(&device.Batch{Spans: []device.Span{span}})
		w.DeltaNet(w.dst, w.x, w.states, w.layer)
		done += span.Count
	}
	for r := range w.dst.Rows {
		all = append(all, floats(w.dst, r)...)
	}
	return append(all, floats(w.states, 0)...)
}

func TestDeltaNetGivesTheSameBitsInAnySpansAndAssembly(t *testing.T) {
	const rows = 2*deltaRows + 9
	heads, rng := device.DeltaHeads{Count: 2, Group: 2, KeyDim: 32, ValueDim: 64}, rand.New(rand.NewPCG(7, 8))
	var assembly []float32
	for _, k := range available() {
		w := newDeltaWork(t, k, heads, rows, 1)
		want := w.inSpans(func() int { return rows })
		for _, longest := range []int{1, 4, rows} {
			if !slices.Equal(w.inSpans(func() int { return 1 + rng.IntN(longest) }), want) {
				t.Errorf("%s: spans of up to %d rows change the answer", k.name, longest)
			}
		}
		if assembly != nil && k.name != reference.name && !slices.Equal(want, assembly) {
			t.Errorf("%s differs from the faster kernels", k.name)
		}
		assembly = want
	}
}

// The heads are those of Qwen3.5-35B-A3B. Prefill is bound by arithmetic: four operations for each element
// of a matrix, at two flops each as in the processor's limit. Decoding is bound by reading and writing the state.
func BenchmarkDeltaNet(b *testing.B) {
	heads := device.DeltaHeads{Count: 32, Group: 2, KeyDim: 128, ValueDim: 128}
	for _, k := range available() {
		for _, c := range []struct{ spans, rows int }{{1, 256}, {128, 1}} {
			b.Run(fmt.Sprintf("%s/%d spans of %d", k.name, c.spans, c.rows), func(b *testing.B) {
				w, batch := newDeltaWork(b, k, heads, c.spans*c.rows, c.spans), &device.Batch{}
				for i := range c.spans {
					slots := device.Slots{From: int32(i), To: int32(i)}
					batch.Spans = append(batch.Spans, device.Span{Row: i * c.rows, Count: c.rows, Position: 1, State: slots})
				}
				w.Stage(batch)
				b.SetBytes(int64(w.states.Bytes()))
				for b.Loop() {
					w.DeltaNet(w.dst, w.x, w.states, w.layer)
				}
				flops := 8 * w.x.Rows * heads.Count * heads.KeyDim * heads.ValueDim
				b.ReportMetric(float64(flops)*float64(b.N)/b.Elapsed().Seconds()/1e9, "GFLOP/s")
			})
		}
	}
}
