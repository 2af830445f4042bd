package model_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/model"
	"lockstep/model/checkpoint"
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
		used, estimate := allocated(o)-allocated(model.Options{MaxRows: 1, MaxDraws: 1, LogitRows: 1}), s.Shard(1, o, false).Buffers
		if used > estimate || used < estimate/2 {
			t.Errorf("the buffers take %d bytes, and the estimate is %d", used, estimate)
		}
	})
}

// assumed finds a model of which there is only a config.
func assumed(t *testing.T, config string) *model.Stored {
	dir := t.TempDir()
	fixture.Must(t, os.WriteFile(filepath.Join(dir, "config.json"), []byte(config), 0o600))
	c, err := model.ReadConfig(dir)
	fixture.Must(t, err)
	s, err := model.Find(c, checkpoint.Assume(dir))
	fixture.Must(t, err)
	return s
}

func TestEstimatesFollowUnevenShards(t *testing.T) {
	s := assumed(t, `{"model_type": "qwen3_moe", "hidden_size": 1024, "intermediate_size": 8, "moe_intermediate_size": 1024,
		"num_experts": 512, "num_hidden_layers": 1, "num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 64}`)
	// Six ranks get 6, 5, 5, 6, 5 and 5 of the experts' 32 units. Of three, the second has query heads of both KV heads.
	if got, want := s.Shard(6, model.Options{Split: model.ByInput}, false).Weights, 3*512*1024*192*2; got < want || got > want+want/100 {
		t.Errorf("the first of six ranks is estimated at %d bytes, and its experts take %d", got, want)
	}
	for ranks, heads := range map[int]int{1: 2, 2: 1, 3: 2, 4: 1} {
		if got, want := s.PositionBytes(s.CacheGroups()[0], ranks, 2, true), heads*2*64*2; got != want {
			t.Errorf("a position takes %d bytes on the busiest of %d ranks, want %d", got, ranks, want)
		}
	}
}

func TestTheEstimateOfOneRankIsThatOfTheWeights(t *testing.T) {
	for _, dir := range slices.Concat(modeltest.Checkpoints(), modeltest.Quantized()) {
		s, err := find(t, dir)
		fixture.Must(t, err)
		if shard := s.Shard(1, model.Options{}, false); shard.Weights+shard.Tables < s.Bytes()*49/50 || shard.Weights > s.Bytes()*11/10 {
			t.Errorf("%s: the shard is %+v, and the weights %d bytes", dir, shard, s.Bytes())
		}
	}
}

func TestPassesAllocateNothing(t *testing.T) {
	seqs := [][]int32{slices.Repeat([]int32{5}, 40), {7, 8}}
	for _, name := range []string{"bert", "modernbert", "mpnet", "qwen3-moe", "gemma3-text", "gemma4-small", "gemma4-moe", "deepseek-v3", "qwen4-moe"} {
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
