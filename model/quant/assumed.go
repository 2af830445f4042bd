package quant

import (
	"slices"

	"lockstep/device"
)

// assume gives the matrix, without a Source, that the config alone leads one to expect.
func (f *Finder) assume(m Module) (device.Matrix, error) {
	// Only compressed-tensors picks modules by their class, and so means an embedding where a rule matches one.
	plainTable := m.Class == Embedding && f.scheme.Method != "compressed-tensors"
	if plainTable || m.Class == Linear && f.mayBePlain(m) || f.mentions(m) {
		return device.Matrix{}, nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	l, err := f.matcher.layout(m.Name, m.Class)
	if err != nil || l.code == 0 {
		return device.Matrix{}, err
	}
	scales := map[scaleKind]device.DType{floatScales: device.BF16, powerScales: device.E8M0, exponentScales: device.E8M0, twoLevelScales: device.E4M3}
	if f.scheme.Method == "fp8" {
		scales[floatScales] = device.F32 // as Transformers saves them
	}
	return device.Matrix{Format: l.format(m.Cols, scales[l.scale]), Rows: m.Rows, Cols: m.Cols}, nil
}

// assumeExperts is assume for FindExperts.
func (f *Finder) assumeExperts(m Module, count int, gated bool) ([]device.Matrix, error) {
	if gated {
		m.Rows, count = m.Rows/2, count*2
	}
	part, err := f.assume(m)
	if !part.Format.Quantized() {
		return nil, err
	}
	return slices.Repeat([]device.Matrix{part}, count), nil
}
