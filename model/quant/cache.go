package quant

import (
	"fmt"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/model/checkpoint"
)

// CacheScale is the tensors that scale one layer's keys and values in an FP8 cache. Either may be absent.
type CacheScale struct{ key, value checkpoint.Raw }

// FindCacheScale finds the scales of the attention whose keys and values those modules give. Scales
// that were measured for another type of cache, or about a mean that Lockstep does not subtract, are left aside.
func (f *Finder) FindCacheScale(keys, values string) (s CacheScale, err error) {
	if f.scheme.cache == otherCache {
		return s, nil
	}
	if s.key, err = f.cacheScale(keys, "k"); err != nil {
		return s, err
	}
	s.value, err = f.cacheScale(values, "v")
	return s, err
}

func (f *Finder) cacheScale(module, letter string) (checkpoint.Raw, error) {
	if f.ckpt.Has(module + "." + letter + "_bias") {
		return checkpoint.Raw{}, nil
	}
	attention, leaf := module[:strings.LastIndex(module, ".")+1], letter+"_scale"
	names := []string{attention + leaf, module + "." + leaf, attention + "attn." + leaf, attention + "kv_scale"}
	if f.scheme.cache == fp8Cache {
		names = append(names, module+".output_scale")
	}
	at := slices.IndexFunc(names, f.ckpt.Has)
	if at < 0 {
		return checkpoint.Raw{}, nil
	}
	t, _ := f.ckpt.Raw(names[at])
	if !slices.Contains(floatTypes, t.Type) || slices.Contains(t.Shape, 0) {
		return t, fmt.Errorf("tensor %s has type %s and shape %v, so it is no scale for a KV cache; pass --kv-cache-dtype auto", t.Name, t.Type, t.Shape)
	}
	return t, nil
}

// Read gives the scales, with 1 for one that is absent. Of a scale for each head it takes the largest, which clips none.
func (s CacheScale) Read() (device.CacheScale, error) {
	scales := [2]float32{1, 1}
	for i, t := range []checkpoint.Raw{s.key, s.value} {
		if t.Name == "" {
			continue
		}
		if scales[i] = slices.Max(numbers(t)); !positive(scales[i]) {
			return device.CacheScale{}, fmt.Errorf("%w, or pass --kv-cache-dtype auto", errNotPositive(t, scales[i]))
		}
	}
	return device.CacheScale{Key: scales[0], Value: scales[1]}, nil
}
