package device

// Linear is a layer on the host: Activation of (matrix · x + Bias), with the bias
// and the activation in float32.
type Linear struct {
	Parts      []Matrix  // of one format; stacked by rows, they are the matrix
	Bias       []float32 // empty, or one for each row of the matrix
	Activation Activation
	// Input is the type of the x that MatMul will get, which is one that InputType returns.
	// A dense layer needs none, since its own type decides.
	Input DType
	// EmbedOnly promises that the weight, of one dense part, never meets MatMul, so a device may lay it out for Embed.
	EmbedOnly bool
	// Reader is the hint that Norm has.
	Reader Weight
}

// DenseLinear is the layer that only multiplies, by these host tensors stacked.
func DenseLinear(parts ...Tensor) Linear {
	var l Linear
	for _, part := range parts {
		l.Parts = append(l.Parts, DenseMatrix(part))
	}
	return l
}

// Outputs is the width of the layer's result.
func (l Linear) Outputs() (n int) {
	for _, part := range l.Parts {
		n += part.Rows
	}
	if l.Activation.Gated() {
		return n / 2
	}
	return n
}

// Activation is what a Linear does to its sums.
type Activation uint8

// The activations. Their numbers are part of a stored job's identity, so new ones go at the end.
const (
	Identity Activation = iota
	// GELU is x/2 * (1 + erf(x/√2)).
	GELU
	// GELUTanh is x/2 * (1 + tanh(√(2/π) * (x + 0.044715x³))).
	GELUTanh
	// GatedSiLU takes two Parts of one shape, gate and up, to gate/(1+exp(-gate)) * up.
	GatedSiLU
	// GatedGELUTanh takes two such Parts to GELUTanh(gate) * up.
	GatedGELUTanh
	// GatedClampedSiLU takes two such Parts to g/(1+exp(-ClampedSlope*g)) * (u+1), where g is
	// the gate but at most ClampedLimit, and u is the up but within ±ClampedLimit. A NaN stays.
	GatedClampedSiLU
	// GatedGELU takes two such Parts to GELU(gate) * up. Experts cannot have it.
	GatedGELU
)

// The constants of GatedClampedSiLU, which are gpt-oss's.
const (
	ClampedLimit = 7
	ClampedSlope = 1.702
)

// Gated reports whether the activation makes one output of a gate and an up.
func (a Activation) Gated() bool {
	return a == GatedSiLU || a == GatedGELUTanh || a == GatedClampedSiLU || a == GatedGELU
}

// Norm takes a row v to v / sqrt(mean(v²) + Eps) * Gain + Bias.
type Norm struct {
	Gain, Bias Tensor // of one row; Bias may be the zero Tensor
	Eps        float32
	Centered   bool // v is the row less its mean, as in LayerNorm
	Replace    bool // AddNorm leaves the result in x too, unrounded, as post-norm layers need
	// Reader, unless it is nil, hints that the next op is likely to multiply the result by this weight. A device that
	// would round the result for that product may then do so in the same kernel. Right or wrong, it changes no answer.
	Reader Weight
}

// Embedding takes a token to its row of Weight, times Scale, plus its position's row of Positions.
type Embedding struct {
	// Row i of Weight belongs to token First+i. Any other token gives zeros, without its position's row.
	Weight    Weight
	First     int
	Scale     float32 // 0 stands for 1
	Positions Tensor  // the zero Tensor, or a row for each position
}

// Pooling is a way to reduce a sequence's rows to one, column by column.
type Pooling uint8

// The poolings. A NaN among the rows that one reads gives NaN.
const (
	PoolMean Pooling = iota
	PoolFirst
	PoolLast
	PoolMax
)
