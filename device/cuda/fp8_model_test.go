//go:build cuda

package cuda

import (
	"path/filepath"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/checkpoint"
	"lockstep/test/fixture"
)

// alone is a group of one rank whose tensors are on a GPU.
type alone struct {
	collective.Group
	d *Device
}

func (g alone) Alloc(s device.Shape, _ collective.Use) (device.Tensor, error) { return g.d.Alloc(s) }

// hintCounter counts the products whose input and weight the norm just before has named.
type hintCounter struct {
	*Device
	normed   device.Tensor
	reader   device.Weight
	followed int
}

func (h *hintCounter) AddNorm(dst, x, delta device.Tensor, n device.Norm) {
	h.normed, h.reader = dst, n.Reader
	h.Device.AddNorm(dst, x, delta, n)
}

func (h *hintCounter) MatMul(dst, x device.Tensor, w device.Weight) {
	if x == h.normed && w == h.reader {
		h.followed++
	}
	h.reader = nil
	h.Device.MatMul(dst, x, w)
}

// Of a layer's four products, only that after attention has a kernel that does nothing but round.
func TestAModelRoundsInputsInTheKernelBefore(t *testing.T) {
	const rows = 20
	if testing.Short() {
		t.Skip("runs the start-up check, and that of FP8")
	}
	d, dir := open(t, fp8Limits), fixture.Dir(filepath.Join("quantized", "ct-fp8-channel"))
	if !d.lt.offers[byFactor] {
		t.Skip("needs Ada or later")
	}
	config, err := model.ReadConfig(dir)
	noError(t, err)
	ckpt, err := checkpoint.Open(dir)
	noError(t, err)
	defer ckpt.Close()
	stored, err := model.Find(config, ckpt)
	noError(t, err)
	hints := &hintCounter{Device: d}
	m, err := model.Load(stored, hints, alone{collective.Single(), d}, model.Options{MaxRows: rows, MaxDraws: rows, LogitRows: rows, Split: model.ByInput})
	noError(t, err)
	cache, err := d.NewCache(m.CacheSpecs()[0], 2)
	noError(t, err)

	batch := &device.Batch{Tokens: make([]int32, rows), Spans: []device.Span{{Count: rows, Pages: device.PageTable{[]int32{0, 1}}}}}
	for row := range rows {
		batch.Draws = append(batch.Draws, device.Draw{Row: row, Sampling: device.Sampling{TopP: 1}})
	}
	got := launchesIn(d, func() { m.Forward(batch, []device.Cache{cache}) })
	noError(t, device.Sync(d))
	for name, count := range map[string]int{
		"add_norm_quantize":       2 * config.Layers,
		"scale_activate_quantize": config.Layers,
		"quantize_by_row":         config.Layers,
		"add_norm":                1, // for the head, whose 67 outputs do not suit FP8
	} {
		if got[name] != count {
			t.Errorf("launched %s %d times, want %d; in all %v", name, got[name], count, got)
		}
	}
	if want := 2*config.Layers + 1; hints.followed != want {
		t.Errorf("%d norms named the product after them, want %d with the head's", hints.followed, want)
	}
}
