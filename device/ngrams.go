package device

// NGramOps serve an embedding of each token's n-grams: the runs of tokens that end with it.
type NGramOps interface {
	// LoadTable copies host tensors of one width and type, which may be E4M3, into a table for Gather.
	// Their rows are stacked. The table stays in the host's memory on every device.
	LoadTable(parts []Tensor) (Weight, error)
	// HashNGrams sets each row of ids to an int32 for each head of g. It follows the batch's Embed.
	// states has g.Past() columns: see Slots.
	HashNGrams(ids, states Tensor, g NGrams)
	// Gather sets each row of dst, which is F32 or of any input type, to the table's rows for that row's ids, side by side and times scale.
	Gather(dst, ids Tensor, table Weight, scale float32)
	// Convolve adds to dst the SiLU of a convolution of each column of x along its sequence.
	// states has c.Past() columns for each of x: see Slots.
	Convolve(dst, x, states Tensor, c Convolution)
}

// MaxNGram is the most tokens in an n-gram.
const MaxNGram = 8

// NGrams says how n-grams are hashed. The hash is the exclusive or of each token times its multiplier.
type NGrams struct {
	Multipliers Tensor // a row with one uint64 for the n-gram's last token, and one for each token before
	Heads       Tensor // a dense row of NGramHeads
	// EOS stands for every token before the sequence's start, and before an EOS other than the n-gram's last token.
	EOS int32
}

// NGramHead takes the n-gram of Length tokens to the id First + hash % Rows.
type NGramHead struct{ Length, First, Rows int32 }

// Past is how many tokens before its own the longest n-gram has.
func (g NGrams) Past() int { return g.Multipliers.Cols/2 - 1 }

// Convolution is causal: its last tap meets a position's own row, and the others rows that lie Dilation
// apart before it. Those before the sequence's start are zeros.
type Convolution struct {
	Taps     Tensor // a row for each tap
	Dilation int
}

// Past is how many positions before its own a row reaches.
func (c Convolution) Past() int { return (c.Taps.Rows - 1) * c.Dilation }
