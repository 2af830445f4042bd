package device

// Formula is what Elementwise makes of an element x, the element y in the same place, and the number by.
type Formula uint8

// The formulas. Where one has no y, that is the zero Tensor.
const (
	// Scaled is x * by. With a by of 1 it copies, or converts.
	Scaled Formula = iota
	// ScaledSum is (x + y) * by.
	ScaledSum
	// Product is x * y.
	Product
	// SigmoidGate is x / (1 + exp(-y)).
	SigmoidGate
	// SoftCap is by * tanh(x / by), for a positive by.
	SoftCap
)

// HasY reports whether the formula reads y.
func (f Formula) HasY() bool { return f != Scaled && f != SoftCap }
