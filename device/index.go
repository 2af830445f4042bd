package device

const (
	// IndexBlock is how many positions an index chooses or drops together.
	IndexBlock = 4
	// MaxIndexHeads is the most queries that a row may have in an index.
	MaxIndexHeads = 32
	// The size of an index's queries and keys is a multiple of IndexDimStep, up to MaxIndexDim.
	IndexDimStep, MaxIndexDim = 4, 512
)

// Indexer chooses the blocks of positions that a row attends to, in sparse attention.
//
// A block's key is the mean of its rows' keys, normalised, and rotated by the block's first position. A row's
// queries are normalised and rotated by its own. A block's score is the sum, over the queries, of
// max(query · key, 0). A row chooses its own block if that is incomplete, and the Budget best
// of the complete ones up to its own, the earliest first among equals.
type Indexer struct {
	Heads  int
	Budget int
	Norm   HeadNorm // without Values
	Rotary Rotary   // not Interleaved
}

// ChoiceCols is the width of a tensor that holds the choices of sequences up to that length. Block b
// is bit b%32 of column b/32, as a uint32. Bits after the row's own block mean nothing.
func ChoiceCols(positions int) int { return (positions + 32*IndexBlock - 1) / (32 * IndexBlock) }
