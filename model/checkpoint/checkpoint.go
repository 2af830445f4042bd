// Package checkpoint reads a model's weights from a folder of safetensors files.
//
// It owns the files' read-only mappings and hands out views of them, so a rank
// touches only the pages of its own shard. Open checks every header against its
// file: a damaged checkpoint is an error that names the file, not a fault in
// the middle of loading. Files must not be rewritten in place while open.
package checkpoint

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"lockstep/device"
)

// Checkpoint is a set of named tensors. Its methods may be called
// concurrently, except Close.
type Checkpoint struct {
	dir     string
	files   []*file
	tensors map[string]tensor
	assumed device.DType // see Assume
}

// tensor is a header entry and the file that it describes.
type tensor struct {
	entry
	path string
	file *file // nil if only its header was read
}

func (t tensor) bytes() []byte {
	if t.file == nil {
		return nil
	}
	return t.file.data[t.begin:t.end:t.end]
}

// Open reads the headers of model.safetensors in dir, or else of the shards
// that model.safetensors.index.json lists. It reads no weights.
func Open(dir string) (*Checkpoint, error) {
	names, index, err := findFiles(dir)
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{dir: dir, tensors: map[string]tensor{}}
	err = c.load(names, index, func(name string) (*file, []entry, error) { return openFile(filepath.Join(dir, name)) })
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// load adds the tensors of the named files. open gives no file where there is only a header.
func (c *Checkpoint) load(names []string, index Index, open func(name string) (*file, []entry, error)) error {
	for _, name := range names {
		f, entries, err := open(name)
		if err != nil {
			return err
		}
		if f != nil {
			c.files = append(c.files, f)
		}
		path := filepath.Join(c.dir, name)
		for _, e := range entries {
			if owner, listed := index[e.name]; listed && owner != name {
				continue
			}
			if other, taken := c.tensors[e.name]; taken {
				return fmt.Errorf("tensor %s is in both %s and %s, and %s does not say which to use; save the model again",
					e.name, other.path, path, IndexFile)
			}
			c.tensors[e.name] = tensor{e, path, f}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(index)) {
		if !c.Has(name) {
			return fmt.Errorf("%s lacks tensor %s, which %s places there; the files may come from different versions of the model",
				filepath.Join(c.dir, index[name]), name, IndexFile)
		}
	}
	return nil
}

// Has reports whether a tensor of that name exists, whatever its type.
func (c *Checkpoint) Has(name string) bool {
	_, ok := c.tensors[name]
	return ok
}

// Names lists the tensors in sorted order.
func (c *Checkpoint) Names() []string { return slices.Sorted(maps.Keys(c.tensors)) }

// Raw is a tensor of any type, as it is stored.
type Raw struct {
	Name  string
	Type  string // as safetensors spells it, such as F8_E4M3
	Shape []int64
	Data  []byte // read-only, of any alignment, and valid until Close
}

// Raw views a tensor, if there is one of that name.
func (c *Checkpoint) Raw(name string) (Raw, bool) {
	t, ok := c.tensors[name]
	return Raw{Name: name, Type: t.dtype, Shape: t.shape, Data: t.bytes()}, ok
}

var floatTypes = map[string]device.DType{"F32": device.F32, "F16": device.F16, "BF16": device.BF16}

// Matrix views a tensor, which must have the given shape; a vector of n
// elements is 1 x n, and several matrices are stacked by rows. The view is dense,
// read-only HostMemory, valid until Close. The format promises no alignment, not
// even to the element size.
func (c *Checkpoint) Matrix(name string, shape ...int) (device.Tensor, error) {
	rows, cols := 1, shape[len(shape)-1]
	for _, n := range shape[:len(shape)-1] {
		rows *= n
	}
	if c.Assumed() {
		return device.HostTensor(device.Dense(c.assumed, rows, cols), nil), nil
	}
	t, ok := c.tensors[name]
	if !ok {
		return device.Tensor{}, fmt.Errorf("%s has no tensor %s; check that config.json describes these weights", c.dir, name)
	}
	dtype, ok := floatTypes[t.dtype]
	if !ok {
		return device.Tensor{}, fmt.Errorf("tensor %s in %s has type %s, not F32, F16 or BF16; check that config.json says how these weights are quantised",
			name, t.path, t.dtype)
	}
	stored := t.shape
	if len(stored) == 1 {
		stored = []int64{1, stored[0]}
	}
	if !slices.EqualFunc(stored, shape, func(have int64, want int) bool { return have == int64(want) }) {
		return device.Tensor{}, fmt.Errorf("tensor %s in %s has shape %v, not %v; check that config.json describes these weights",
			name, t.path, t.shape, shape)
	}
	return device.HostTensor(device.Dense(dtype, rows, cols), t.bytes()), nil
}

// Release drops the pages under t, a result of Matrix or any part of one, from
// this process's resident set. They stay in the page cache and every view
// stays readable. A tensor from elsewhere, or from OpenHeaders, is left alone.
func (c *Checkpoint) Release(t device.Tensor) {
	mem, ok := t.Mem.(device.HostMemory)
	if !ok || len(mem) == 0 || t.Rows == 0 || t.Cols == 0 {
		return
	}
	span := mem[t.Offset:][:((t.Rows-1)*t.Stride+t.Cols)*t.Type.Size()]
	for _, f := range c.files {
		f.release(span)
	}
}

// Close unmaps the files. No view may be read afterwards.
func (c *Checkpoint) Close() error {
	var err error
	for _, f := range c.files {
		err = errors.Join(err, f.close())
	}
	c.files, c.tensors = nil, nil
	return err
}
