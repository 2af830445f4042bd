package quant

import (
	"encoding/binary"
	"fmt"
	"slices"

	"lockstep/device"
	"lockstep/model/checkpoint"
)

// groupIndex takes the tensor that gives each input its group, if there is one. It must say what their order does.
func (t *tensors) groupIndex(leaf string) {
	if !t.has(leaf) {
		return
	}
	stored, group := t.take(leaf, []string{"I32"}, t.Cols), t.source.scales.blockCols
	t.source.checks = append(t.source.checks, func() error {
		for k := range len(stored.Data) / 4 {
			if got := int(int32(binary.LittleEndian.Uint32(stored.Data[4*k:]))); got != k/group {
				return fmt.Errorf("tensor %s puts input %d in group %d, and act-order is not supported; %s", stored.Name, k, got, useUnshuffled)
			}
		}
		return nil
	})
}

// storedShape takes the tensor that gives the shape of a packed matrix, if there is one.
func (t *tensors) storedShape(leaf string) {
	if !t.has(leaf) {
		return
	}
	stored, want := t.take(leaf, []string{"I64", "I32"}, 2), [2]uint32{uint32(t.Rows), uint32(t.Cols)}
	t.source.checks = append(t.source.checks, func() error {
		got := [2]uint32{binary.LittleEndian.Uint32(stored.Data), binary.LittleEndian.Uint32(stored.Data[len(stored.Data)/2:])}
		if got != want {
			return fmt.Errorf("tensor %s holds %v, not %v; check that config.json describes these weights", stored.Name, got, want)
		}
		return nil
	})
}

// allZero takes a tensor that the scheme has no use for, if there is one. It must hold nothing but zeros.
func (t *tensors) allZero(leaf string) {
	stored, ok := t.ckpt.Raw(t.tensorName(leaf))
	if !ok {
		return
	}
	t.source.tensors = append(t.source.tensors, stored)
	t.source.checks = append(t.source.checks, func() error {
		if slices.ContainsFunc(stored.Data, func(b byte) bool { return b != 0 }) {
			return fmt.Errorf("tensor %s is not zero, but the config has no place for it; check that the config belongs to these weights", stored.Name)
		}
		return nil
	})
}

// Prepare reads the small tensors of a matrix from a Finder, checks them, and sets its Global and
// InputScale. It must come before the matrix is read. It leaves any other matrix as it is.
func Prepare(m device.Matrix) (device.Matrix, error) {
	s, ok := m.Source.(*source)
	if !ok {
		return m, nil
	}
	for _, check := range s.checks {
		if err := check(); err != nil {
			return m, err
		}
	}
	if s.global.Name != "" {
		stored := numbers(s.global)[0]
		if m.Global = stored; s.divides {
			m.Global = 1 / stored
		}
		if !positive(m.Global) {
			return m, errNotPositive(s.global, stored)
		}
	}
	// An expert that calibration never chose may have no usable scale. A device then finds its own.
	if s.input.Name != "" && positive(numbers(s.input)[0]) {
		m.InputScale = numbers(s.input)[0]
	}
	return m, nil
}

// Fault is the first impossible value that reading a matrix from a Finder has met, such as a scale that is NaN.
func Fault(m device.Matrix) error {
	if s, ok := m.Source.(*source); ok && s.fault.Load() != nil {
		return *s.fault.Load()
	}
	return nil
}

func numbers(t checkpoint.Raw) []float32 {
	dtype := numberTypes[t.Type]
	values := make([]float32, len(t.Data)/dtype.Size())
	device.Widen(values, t.Data, dtype)
	return values
}

func positive(v float32) bool { return v > 0 && finite(v) }

const fetchAgain = "download or copy the model again, or use another release"

func errNotPositive(t checkpoint.Raw, v float32) error {
	return fmt.Errorf("tensor %s holds %v, which is no usable scale; %s", t.Name, v, fetchAgain)
}
