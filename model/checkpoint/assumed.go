package checkpoint

import (
	"cmp"
	"path/filepath"

	"github.com/tidwall/gjson"

	"lockstep/device"
	"lockstep/model/modelfile"
)

// Assume stands in for weights of which not even the headers are at hand, so that a model's size can be worked
// out from its config. It lists no tensors, yet Matrix finds any, without memory, in the type that config.json names.
func Assume(dir string) *Checkpoint {
	config, _ := modelfile.Read(filepath.Join(dir, "config.json")) // whoever reads it for its sizes reports any damage
	var name string
	for _, key := range gjson.GetManyBytes(config, "dtype", "torch_dtype", "text_config.dtype", "text_config.torch_dtype") {
		name = cmp.Or(name, key.Str)
	}
	types := map[string]device.DType{"float32": device.F32, "float16": device.F16}
	return &Checkpoint{dir: dir, assumed: cmp.Or(types[name], device.BF16)}
}

// Assumed reports whether c is from Assume.
func (c *Checkpoint) Assumed() bool { return c.assumed != 0 }
