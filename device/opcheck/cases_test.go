package opcheck_test

import (
	"errors"
	"slices"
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
	case "Window":
		s.Window = c.Spec().Window
	}
	d.Device.Attention(dst, qkv, c, layer, s)
}

func (d careless) Load(l device.Linear) (device.Weight, error) {
	if d.overlook == "GatedGELUTanh" && l.Activation.Gated() {
		l.Activation = device.GatedSiLU
	}
	return d.Device.Load(l)
}

func TestQuickCasesCatchAnOverlookedArgument(t *testing.T) {
	if testing.Short() {
		t.Skip("runs the quick cases seven times")
	}
	quick := slices.DeleteFunc(opcheck.Cases(), func(c opcheck.Case) bool { return !c.Quick })
	for _, overlook := range []string{"", "Embedding.Scale", "Scale", "SoftCap", "Sinks", "Window", "GatedGELUTanh"} {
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
