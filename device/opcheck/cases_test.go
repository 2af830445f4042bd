package opcheck_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/device/opcheck"
)

// careless is a device that overlooks one argument, and that refuses a batch too large for a quick case.
type careless struct {
	device.Device
	t        *testing.T
	overlook string
}

func (d careless) Stage(b *device.Batch) {
	if len(b.Tokens) > opcheck.QuickRows || len(b.Draws) > opcheck.QuickDraws {
		d.t.Errorf("a quick case stages %d rows and %d draws", len(b.Tokens), len(b.Draws))
	}
	d.Device.Stage(b)
}

func (d careless) Embed(dst device.Tensor, e device.Embedding, prev device.Tensor) {
	if d.overlook == "Embedding.Scale" {
		e.Scale = 0
	}
	d.Device.Embed(dst, e, prev)
}

func (d careless) Attention(dst, qkv device.Tensor, c device.Cache, layer int, s device.Scoring) {
	switch d.overlook {
	case "Scale":
		s.Scale = 0
	case "SoftCap":
		s.SoftCap = 0
	case "Sinks":
		s.Sinks = device.Tensor{}
	case "Bias":
		s.Bias = device.Tensor{}
	case "Chosen":
		s.Chosen = device.Tensor{}
	case "Window":
		s.Window = c.Spec().Window
	}
	d.Device.Attention(dst, qkv, c.(specOf).Cache, layer, s)
}

// specOf is a cache that tells the case the spec that it asked for.
type specOf struct {
	device.Cache
	asked device.CacheSpec
}

func (c specOf) Spec() device.CacheSpec { return c.asked }

func (d careless) NewCache(asked device.CacheSpec, pages int) (device.Cache, error) {
	spec := asked
	if spec.FP8 {
		first, second := spec.Scale(0), spec.Scale(1)
		switch d.overlook {
		case "FP8":
			spec.FP8, spec.Scales = false, nil
		case "the layer of a key's scale":
			spec.Scales = []device.CacheScale{first, {Key: first.Key, Value: second.Value}}
		case "the layer of a value's scale":
			spec.Scales = []device.CacheScale{first, {Key: second.Key, Value: first.Value}}
		}
	}
	c, err := d.Device.NewCache(spec, pages)
	return specOf{c, asked}, err
}

func (d careless) RoPE(qkv device.Tensor, c device.Cache, layer int, n device.HeadNorm, r device.Rotary) {
	d.Device.RoPE(qkv, c.(specOf).Cache, layer, n, r)
}

func (d careless) Index(chosen, qk device.Tensor, c device.Cache, layer int, n device.Indexer) {
	switch d.overlook {
	case "the index's layer":
		layer = 0
	case "the budget":
		n.Budget++
	}
	d.Device.Index(chosen, qk, c.(specOf).Cache, layer, n)
}

func (d careless) HashNGrams(ids, states device.Tensor, g device.NGrams) {
	if d.overlook == "EOS" {
		g.EOS++
	}
	d.Device.HashNGrams(ids, states, g)
}

func (d careless) Load(l device.Linear) (device.Weight, error) {
	if d.overlook == "GatedGELUTanh" && l.Activation.Gated() {
		l.Activation = device.GatedSiLU
	}
	if d.overlook == "GatedGELU" && l.Activation == device.GatedGELU {
		l.Activation = device.GatedGELUTanh
	}
	return d.Device.Load(l)
}

func (d careless) LoadExperts(experts []device.Linear) (device.Weight, error) {
	experts = slices.Clone(experts)
	for i := range experts {
		if d.overlook == "whose bias it is" {
			experts[i].Bias = experts[0].Bias
		}
	}
	return d.Device.LoadExperts(experts)
}

func (d careless) Route(r device.Router, logits device.Tensor, t device.PerExpert) {
	switch d.overlook {
	case "PerExpert.Bias":
		t.Bias = device.Tensor{}
	case "PerExpert.Scale":
		t.Scale = device.Tensor{}
	}
	d.Device.Route(r, logits, t)
}

func TestQuickCasesCatchAnOverlookedArgument(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the quick cases many times")
	}
	quick := slices.DeleteFunc(opcheck.Cases(), func(c opcheck.Case) bool { return !c.Quick })
	for _, overlook := range []string{
		"", "Embedding.Scale", "Scale", "SoftCap", "Sinks", "Bias", "Window", "GatedGELUTanh", "GatedGELU",
		"whose bias it is", "PerExpert.Bias", "PerExpert.Scale",
		"FP8", "the layer of a key's scale", "the layer of a value's scale",
		"Chosen", "the index's layer", "the budget", "EOS",
	} {
		d, err := cpu.New(cpu.Options{})
		if err != nil {
			t.Fatal(err)
		}
		caught := slices.ContainsFunc(quick, func(c opcheck.Case) bool {
			worst, err := c.Run(careless{d, t, overlook})
			_, wrong := errors.AsType[*opcheck.Mismatch](err)
			if err != nil && !wrong || wrong != (worst > 1) {
				t.Errorf("%s without %q: the worst error is %v, with %v", c.Name, overlook, worst, err)
			}
			return wrong
		})
		if caught != (overlook != "") {
			t.Errorf("a device that overlooks %q is caught: %v", overlook, caught)
		}
		if err := d.Close(); err != nil {
			t.Error(err)
		}
	}
}

// fusing is a device that adds a position's row to the scaled embedding with one rounding, as a fused multiply-add does.
type fusing struct{ device.Device }

func (d fusing) Embed(dst device.Tensor, e device.Embedding, prev device.Tensor) {
	if e.Scale == 0 {
		d.Device.Embed(dst, e, prev)
		return
	}
	embed := func(e device.Embedding) []float32 {
		data := make([]byte, 4*dst.Rows*dst.Cols)
		d.Device.Embed(dst, e, prev)
		d.Read(data, dst)
		_ = device.Sync(d) // the case sees a failure at its own Sync
		return device.View[float32](data)
	}
	values := embed(device.Embedding{Weight: e.Weight, First: e.First})
	// A scale this small leaves only the positions' rows.
	positions := embed(device.Embedding{Weight: e.Weight, First: e.First, Scale: 1e-30, Positions: e.Positions})
	for i, value := range values {
		values[i] = float32(float64(value)*float64(e.Scale) + float64(positions[i]))
	}
	d.Write(dst, device.Raw(values))
}

func TestEmbedAllowsAFusedMultiplyAdd(t *testing.T) {
	d, err := cpu.New(cpu.Options{})
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range opcheck.Cases() {
		if !strings.HasPrefix(c.Name, "Embed/") {
			continue
		}
		if _, err := c.Run(fusing{d}); err != nil {
			t.Errorf("%s: %v", c.Name, err)
		}
	}
	if err := d.Close(); err != nil {
		t.Error(err)
	}
}
