//go:build cuda

package cuda

import (
	"math/rand/v2"
	"slices"
	"testing"

	"lockstep/device"
	"lockstep/device/internal/intmath"
	"lockstep/device/opcheck"
)

// These go round the stages, and have several bundles for an expert, several bands, and several blocks across the outputs.
func TestExpertTilings(t *testing.T) {
	d := open(t, Options{})
	for _, c := range []struct {
		tileKind
		experts, chosen, rows, inputs, outputs int
	}{
		{tileKind{narrow, device.BF16}, 128, 8, 3, 72, 34},
		{tileKind{narrow, device.F16}, 9, 3, 95, 456, 70},
		{tileKind{wide, device.BF16}, 2, 2, 131, 264, 130},
		{tileKind{wide, device.F16}, 11, 3, 130, 8, 2},
	} {
		spec := device.RouterSpec{Experts: c.experts, Chosen: c.chosen, Renormalize: true, MaxRows: c.rows}
		if got, _ := (&router{spec: spec}).layout(c.rows); got != c.tiling {
			t.Fatalf("%+v has the tiling %+v", c, got)
		}
		if _, err := opcheck.Experts(c.stored, spec, c.inputs, c.outputs).Run(d); err != nil {
			t.Errorf("%+v: %v", c, err)
		}
	}
}

// The table of bundles and the grids of recorded passes rely on these bounds.
func TestBundlesStayWithinTheirBounds(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		r := &router{spec: device.RouterSpec{Experts: 1 + rng.IntN(200), MaxRows: 1 + rng.IntN(2<<rng.IntN(10))}}
		r.spec.Chosen = 1 + rng.IntN(min(r.spec.Experts, 8))
		rows, counts := 1+rng.IntN(r.spec.MaxRows), make([]int, 1+rng.IntN(r.spec.Experts))
		for range rows * r.spec.Chosen {
			counts[rng.IntN(len(counts))]++
		}
		tiling, most := r.layout(rows)
		needed := 0
		for _, count := range counts {
			needed += intmath.CeilDiv(count, tiling.slots)
		}
		if room := r.mostBundles(r.spec.MaxRows*r.spec.Chosen, narrow); needed > most || most > room {
			t.Fatalf("%d rows of %+v need %d bundles, are given %d, and have room for %d", rows, r.spec, needed, most, room)
		}
	}
}

func TestReplayRoutesAnewAndSkipsPadding(t *testing.T) {
	const experts, bucket, cols = 8, 8, 8
	d := open(t, Options{})
	// Expert e multiplies by e+1.
	layers := make([]device.Linear, experts)
	for e := range layers {
		values, data := make([]float32, cols*cols), make([]byte, 2*cols*cols)
		for i := range cols {
			values[i*cols+i] = float32(e + 1)
		}
		device.Narrow(data, values, device.BF16)
		layers[e] = device.DenseLinear(device.HostTensor(device.Dense(device.BF16, cols, cols), data))
	}
	w, err := d.LoadExperts(layers)
	noError(t, err)
	r, err := d.NewRouter(device.RouterSpec{Experts: experts, Chosen: 1, Renormalize: true, MaxRows: bucket})
	noError(t, err)
	floats := device.Padded(device.F32, bucket, cols)
	logits, products, dst, x := alloc(t, d, floats), alloc(t, d, floats), alloc(t, d, floats), alloc(t, d, device.Padded(device.BF16, bucket, cols))
	d.Write(x, device.Raw(slices.Repeat([]uint16{0x3f80}, bucket*cols))) // ones
	calls := 0
	ops := func(int, int) {
		calls++
		d.Route(r, logits, device.PerExpert{})
		d.MatMulExperts(products, x, w, r)
		d.Combine(dst, products, r)
	}

	for step, rows := range []int{8, 5, 7, 5} {
		scores, want := make([]float32, bucket*experts), make([]float32, bucket*cols)
		for row := range bucket {
			expert := (row*step + step) % experts
			if scores[row*experts+expert] = 1; row < rows {
				copy(want[row*cols:], slices.Repeat([]float32{float32(expert + 1)}, cols))
			}
		}
		d.Write(logits, device.Raw(scores))
		d.Stage(decoding(rows))
		d.Pass(ops)
		if got := device.View[float32](download(t, d, dst)); !slices.Equal(got, want) {
			t.Fatalf("step %d of %d rows: got %v, want %v", step, rows, got, want)
		}
	}
	if calls != 2 {
		t.Fatalf("the ops were called %d times, so not every later pass was a replay", calls)
	}
}
