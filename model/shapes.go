package model

import (
	"slices"

	"lockstep/device"
)

// noteShape completes the shape of a layer from its parts, and counts it.
func (b *builder) noteShape(s device.LinearShape, parts []linear) {
	if b.err != nil || s.Count == 0 {
		return
	}
	s.Format, s.Inputs, s.Bias = parts[0].matrix.Format, parts[0].inputCount(), parts[0].bias.Mem != nil
	for _, part := range parts {
		s.Outputs += part.outputCount()
	}
	if s.Activation.Gated() {
		s.Outputs /= 2
	}
	if i := slices.IndexFunc(b.linears, func(known device.LinearShape) bool { known.Count = s.Count; return known == s }); i >= 0 {
		b.linears[i].Count++
	} else {
		b.linears = append(b.linears, s)
	}
}

// noise takes the place of a layer of an assumed checkpoint, so that a model can be timed from its config alone.
func (b *builder) noise(l linear) device.Matrix {
	b.noiseRows += l.outputCount()
	return device.Noise(l.matrix.Format, l.outputCount(), l.inputCount(), b.noiseRows)
}

// Shapes is what one of so many ranks will ask of its device.
func (s *Stored) Shapes(rank, ranks int, o Options) device.Shapes {
	b := dryBuilder(s, o)
	b.rank, b.ranks, b.input = rank, ranks, s.WeightType()
	s.build(b)
	for i := range b.caches {
		b.caches[i].Scales = nil // which a dry run does not read
	}
	return device.Shapes{Input: b.input, Linears: b.linears, Caches: b.caches}
}
