package device

import "cmp"

// The most experts in a layer, and the most groups of them.
const (
	MaxExperts      = 1024
	MaxExpertGroups = 32
)

// RouterSpec describes the routing of a mixture of experts.
type RouterSpec struct {
	Experts, Chosen int // 1 <= Chosen <= Experts <= MaxExperts
	MaxRows         int // of the logits

	// An expert's score is the softmax of the logits or, with Sigmoid, the sigmoid of its own.
	Sigmoid bool
	// Renormalize divides the chosen experts' scores by their sum. A sum of sigmoids has 1e-20 added.
	Renormalize bool
	// Groups, unless it is 0, divides the experts into so many equal runs of two or more, and only the ChosenGroups best
	// runs have experts chosen. A run is as good as the sum of its two largest scores, biases included. It needs Sigmoid.
	Groups, ChosenGroups int

	// Shared gives each row one more term in Combine. Its share is 1 or, with SharedGate,
	// the sigmoid of a logit that follows the experts'.
	Shared, SharedGate bool

	// Held, unless it is 0, says that weights have only so many experts, from number First on.
	// MatMulExperts and Combine pass over the slots of the others.
	First, Held int
}

// Logits is the number of logits in a row.
func (s RouterSpec) Logits() int {
	if s.SharedGate {
		return s.Experts + 1
	}
	return s.Experts
}

// Terms is the number of rows that Combine takes for each routed row.
func (s RouterSpec) Terms() int {
	if s.Shared {
		return s.Chosen + 1
	}
	return s.Chosen
}

// HeldExperts is the number of experts in a weight.
func (s RouterSpec) HeldExperts() int { return cmp.Or(s.Held, s.Experts) }

// PerExpert has rows with a number for each expert. Either may be the zero Tensor.
type PerExpert struct {
	Bias  Tensor // is added to the scores to choose by, and has no part in the shares; it needs Sigmoid
	Scale Tensor // multiplies the shares
}

// Router holds the choices of its last Route, in whatever form suits its device.
type Router interface {
	Spec() RouterSpec
}
