package device

// Shapes is what one rank's part of a model asks of its device. It is known before the device is opened.
type Shapes struct {
	Input   DType // of the matrix multiplies, if the device keeps the weights' type
	Linears []LinearShape
	Caches  []CacheSpec
}

// LinearShape describes all of a model's layers that have one shape.
type LinearShape struct {
	Format          Format
	Activation      Activation
	Bias            bool
	Outputs, Inputs int
	Experts         int // that the rank holds; 0 in a dense layer
	// Chosen of Among experts meet each row. Among counts those of all ranks.
	Chosen, Among int
	// HeadRows is 0 in any layer but the head. That meets only the rows of draws, so many at a time, and gives F32.
	HeadRows int
	Count    int
}

// Lines is the number of rows in the matrix of one layer or one expert.
func (p LinearShape) Lines() int {
	if p.Activation.Gated() {
		return 2 * p.Outputs
	}
	return p.Outputs
}

// Noise is one such layer, or one expert, of random numbers. Its rows start at the given window: see Noise.
func (p LinearShape) Noise(input DType, first int) Linear {
	l := Linear{Activation: p.Activation, Input: input}
	for line := 0; line < p.Lines(); line += p.Outputs {
		l.Parts = append(l.Parts, Noise(p.Format, p.Outputs, p.Inputs, first+line))
	}
	if p.Bias {
		l.Bias = make([]float32, p.Lines())
		for i := range l.Bias {
			l.Bias[i] = float32(i%7-3) / 64
		}
	}
	return l
}
