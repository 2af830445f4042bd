package device

import "math"

const (
	// ConvTaps is the number of positions that a DeltaNet's convolution reads, the row's own included.
	ConvTaps = 4
	// The keys and values of a DeltaNet's heads have a multiple of DeltaDimStep dimensions, up to MaxDeltaDim.
	DeltaDimStep, MaxDeltaDim = 32, 128
	// DeltaEps is added to the squared length of a DeltaNet's queries and keys.
	DeltaEps = 1e-6
)

// DeltaHeads is a range of a Gated DeltaNet's value heads. Value head h reads the query and key of key head h/Group.
type DeltaHeads struct {
	First, Count     int
	Group            int
	KeyDim, ValueDim int
}

// Keys is the range of key heads that the value heads read.
func (h DeltaHeads) Keys() (first, count int) {
	return Heads{First: h.First, Count: h.Count, Group: h.Group}.KV()
}

// DeltaColumns is where the parts of a DeltaNet's input start in a row.
type DeltaColumns struct{ Query, Key, Value, Gate, Beta, Step int }

// Columns locates the input of the range's i-th head. A row holds the queries of the key heads and then
// their keys. Then come the values of the value heads, their gates, a beta for each, and a step for each.
func (h DeltaHeads) Columns(i int) DeltaColumns {
	first, count := h.Keys()
	query, keys, values := ((h.First+i)/h.Group-first)*h.KeyDim, count*h.KeyDim, h.Count*h.ValueDim
	value, beta := 2*keys+i*h.ValueDim, 2*keys+2*values+i
	return DeltaColumns{Query: query, Key: keys + query, Value: value, Gate: values + value, Beta: beta, Step: h.Count + beta}
}

// InputCols is the width of a row of input.
func (h DeltaHeads) InputCols() int { return h.Columns(0).Step + h.Count }

// ConvCols is the width of its queries, keys and values, which pass through the convolution.
func (h DeltaHeads) ConvCols() int { return h.Columns(0).Gate }

// Channels is the width of one head's query, key and value.
func (h DeltaHeads) Channels() int { return 2*h.KeyDim + h.ValueDim }

// HeadState is the floats of state for each head: its channels at the last positions, and then its matrix.
// Heads that share a key head each keep a copy of its channels, so that none waits for another.
func (h DeltaHeads) HeadState() int { return (ConvTaps-1)*h.Channels() + h.KeyDim*h.ValueDim }

// DeltaNet is one rank's part of a Gated DeltaNet layer. Each head keeps a matrix S of KeyDim by ValueDim
// for a sequence, which starts at zero. At each position, it computes in turn:
//
//	q, k, v = silu of the convolution of each of their columns over the last ConvTaps positions
//	q, k    = each over sqrt(its squared length + DeltaEps), and q over sqrt(KeyDim) too
//	S       = S * exp(-Rate * log(1 + exp(step + StepBias)))
//	S       = S + k ⊗ (v - k·S) * sigmoid(beta)
//	o       = q·S
//	result  = o / sqrt(mean(o²) + Eps) * Gain * silu(gate)
type DeltaNet struct {
	Heads DeltaHeads
	// Conv has a row of ConvCols for each tap, the oldest position's first. Before position 0 the inputs are zero.
	Conv           Tensor
	Rate, StepBias Tensor // one row, with a number for each head; no rate is negative
	Gain           Tensor // one row of ValueDim, for all heads
	Eps            float32
	SigmoidGate    bool // in place of silu(gate)
}

// QueryScale is what a query of length 1 is multiplied by.
func (h DeltaHeads) QueryScale() float32 { return float32(1 / math.Sqrt(float64(h.KeyDim))) }
