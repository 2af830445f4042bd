package model_test

import (
	"errors"
	"slices"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/modeltest"
	"lockstep/test/fixture"
)

// meteredDevice and meteredGroup add up the buffers and caches that they allocate.
type (
	meteredDevice struct {
		device.Device
		bytes *int
	}
	meteredGroup struct {
		collective.Group
		bytes *int
	}
)

func (m meteredDevice) Alloc(s device.Shape) (device.Tensor, error) {
	*m.bytes += s.Bytes()
	return m.Device.Alloc(s)
}

func (m meteredDevice) NewCache(spec device.CacheSpec, pages int) (device.Cache, error) {
	*m.bytes += pages * m.PageBytes(spec)
	return m.Device.NewCache(spec, pages)
}

func (m meteredGroup) Alloc(s device.Shape, use collective.Use) (device.Tensor, error) {
	*m.bytes += s.Bytes()
	return m.Group.Alloc(s, use)
}

func TestEstimatesCoverTheBuffers(t *testing.T) {
	o := model.Options{MaxRows: 1000, MaxDraws: 50, LogitRows: 50}
	eachFamily(t, func(t *testing.T, dir string) {
		s, err := find(t, dir)
		fixture.Must(t, err)
		allocated := func(o model.Options) (bytes int) {
			fixture.Must(t, exact.onRanks(t, func(d device.Device, g collective.Group) (err error) {
				if d, g = (meteredDevice{d, &bytes}), (meteredGroup{g, &bytes}); s.Headless {
					_, err = model.LoadEmbedder(s, d, g, o)
				} else {
					_, err = model.Load(s, d, g, o)
				}
				return err
			}))
			return bytes
		}
		// What even the least buffers come with is weights.
		used, estimate := allocated(o)-allocated(model.Options{MaxRows: 1, MaxDraws: 1, LogitRows: 1}), s.BufferBytes(o.MaxRows, o.LogitRows)
		if used > estimate || used < estimate/2 {
			t.Errorf("the buffers take %d bytes, and the estimate is %d", used, estimate)
		}
	})
}

func TestPassesAllocateNothing(t *testing.T) {
	seqs := [][]int32{slices.Repeat([]int32{5}, 40), {7, 8}}
	for _, name := range []string{"bert", "qwen3-moe", "gemma3-text", "gemma4-small", "gemma4-moe", "deepseek-v3", "qwen4-moe"} {
		s, err := find(t, changed(t, name, nil))
		fixture.Must(t, err)
		fixture.Must(t, exact.onRanks(t, func(d device.Device, g collective.Group) error {
			m, err := model.LoadEmbedder(s, d, g, model.Options{MaxRows: 42, MaxDraws: 2})
			if err == nil && testing.AllocsPerRun(20, func() { m.Embed(seqs, device.PoolMean) }) > 0 {
				t.Errorf("a pass of %s allocates", name)
			}
			return err
		}))
	}
}

var errFull = errors.New("the device is full")

// fullDevice fails to allocate once it has done so room times.
type fullDevice struct {
	device.Device
	room int
}

func (d *fullDevice) full() bool {
	d.room--
	return d.room < 0
}

func (d *fullDevice) Alloc(s device.Shape) (device.Tensor, error) {
	if d.full() {
		return device.Tensor{}, errFull
	}
	return d.Device.Alloc(s)
}

func (d *fullDevice) Load(l device.Linear) (device.Weight, error) {
	if d.full() {
		return nil, errFull
	}
	return d.Device.Load(l)
}

func (d *fullDevice) LoadTable(parts []device.Tensor) (device.Weight, error) {
	if d.full() {
		return nil, errFull
	}
	return d.Device.LoadTable(parts)
}

func (d *fullDevice) NewRotary(spec device.RotarySpec) (device.Rotary, error) {
	if d.full() {
		return nil, errFull
	}
	return d.Device.NewRotary(spec)
}

// Blocks do not check for errors, so they must bear whatever a builder that has failed gives them.
func TestLoadingStopsAtTheFirstFailure(t *testing.T) {
	o := model.Options{MaxRows: 2, MaxDraws: 1, LogitRows: 1}
	for _, name := range []string{"bert", "gpt2", "qwen3-moe", "gemma3-text", "gemma4-small", "gemma4-moe", "deepseek-v3", "qwen4-moe"} {
		s, err := find(t, modeltest.Dir(name))
		fixture.Must(t, err)
		fixture.Must(t, exact.onRanks(t, func(d device.Device, g collective.Group) (err error) {
			for room := 0; ; room++ {
				full := &fullDevice{d, room}
				if s.Headless {
					_, err = model.LoadEmbedder(s, full, g, o)
				} else {
					_, err = model.Load(s, full, g, o)
				}
				if full.room >= 0 {
					return err
				}
				if !errors.Is(err, errFull) || full.room != -1 {
					t.Errorf("%s with room for %d allocations: got %v, after %d failures", name, room, err, -full.room)
				}
			}
		}))
	}
}
