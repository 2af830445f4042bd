package device

// Cache holds the keys and values of one cache group, in pages that span all of the group's layers.
type Cache interface {
	Spec() CacheSpec
}

// CacheSpec describes one rank's part of a cache group: the layers of a model that keep the same positions.
type CacheSpec struct {
	// Group is the index of this cache's pages in a PageTable.
	Group  int
	Layers int
	Heads  Heads
	// Window, unless it is 0, promises that every Attention over this cache has a Scoring.Window
	// from 1 to this. A sequence may then give back the pages that have left it.
	Window int
	// Input is the input type of the model's matrix multiplies. If it is BF16, a device may attend in that.
	Input DType
	// WideRange says that keys or values may be too large for float16. A GPU then stores them as BF16, if that is the Input.
	WideRange bool
	// IndexDim is the size of the keys that Index stores, in float32. It is 0 unless attention is sparse.
	IndexDim int
	// FP8 stores each key and value as E4M3, after dividing it by its layer's scale. What is
	// too large for that becomes the largest number, and NaN stays NaN.
	FP8 bool
	// Scales is empty, which stands for scales of 1, or has an entry for each layer of an FP8 cache.
	Scales []CacheScale
}

// CacheScale is the scales of a layer's keys and values. Both are positive.
type CacheScale struct{ Key, Value float32 }

// Scale is the scales of a layer.
func (s CacheSpec) Scale(layer int) CacheScale {
	if len(s.Scales) == 0 {
		return CacheScale{Key: 1, Value: 1}
	}
	return s.Scales[layer]
}

// MaxCacheGroups is the most cache groups in a model.
const MaxCacheGroups = 4

// PageTable lists a sequence's pages in each cache group, and is empty for groups that the model lacks.
// Position p lies in page [group][p/PageSize]. Each group numbers its own pages from 0.
type PageTable [MaxCacheGroups][]int32

// NoPage may stand in a PageTable for a page that no row of the Span can see: one whose last position
// is at most Span.Position - CacheSpec.Window. A device neither reads nor prefetches it.
const NoPage = -1

// Heads is a range of a model's query heads. Query head q reads KV head q/Group.
type Heads struct {
	First, Count int
	Group        int
	Dim          int
	// Latent makes each key a value too. A row of queries and keys then has no values, and an FP8 cache one scale for both.
	Latent bool
}

// KV is the range of KV heads that the query heads read.
func (h Heads) KV() (first, count int) {
	first = h.First / h.Group
	return first, (h.First+h.Count-1)/h.Group - first + 1
}

// QKVCols is the width of a row of queries, keys and values.
func (h Heads) QKVCols() int {
	_, kv := h.KV()
	return (h.Count + h.Vectors()*kv) * h.Dim
}

// Vectors is how many a KV head has at each position: a key and a value, or one that is both.
func (h Heads) Vectors() int {
	if h.Latent {
		return 1
	}
	return 2
}

// HeadNorm takes each query or key v to v / sqrt(mean(v²) + Eps) * gain.
type HeadNorm struct {
	Query, Key Tensor // the gains: one row of Heads.Dim, for all heads
	Eps        float32
	Values     bool // each value is normalised too, with a gain of 1
}

// Rotary is a rotary table, in whatever form suits its device. A model may have several.
type Rotary interface {
	Spec() RotarySpec
}

// RotarySpec describes a rotary position embedding. It rotates the first Width dimensions
// of each query and key, in pairs, and leaves the others as they are.
type RotarySpec struct {
	// InvFreq is the radians per position of each pair. It is not empty.
	InvFreq []float32
	// Scale multiplies the sines and cosines, as YaRN needs. 0 stands for 1.
	Scale float32
	// Interleaved makes pair i the dimensions 2i and 2i+1. Otherwise it is i and i+Width/2.
	Interleaved bool
}

// Width is the number of dimensions that are rotated. It is at most Heads.Dim.
func (s RotarySpec) Width() int { return 2 * len(s.InvFreq) }

// Scoring says how a query at position p weighs the positions of its sequence. The zero Scoring
// is plain causal attention: a softmax of query · key / sqrt(Heads.Dim) over positions 0 to p.
type Scoring struct {
	// Scale is positive, and multiplies query · key to give a score. 0 stands for 1/sqrt(Heads.Dim).
	Scale float32
	// SoftCap, unless it is 0, takes each score s to SoftCap * tanh(s/SoftCap).
	SoftCap float32
	// Bias is the zero Tensor, or F32 with a row of 2n+1 entries for each of this rank's query heads. Entry n+k-p
	// is added to the score of position k, after any cap. Positions further than n from p take the first or the last entry.
	Bias Tensor
	// Sinks is the zero Tensor, or one row with a score for each of this rank's query heads.
	// That score joins the softmax as it is, neither scaled nor capped, with a value of zero.
	Sinks Tensor
	// Window, unless it is 0, leaves only the positions after p-Window, and in a Bidirectional span before p+Window.
	Window int
	// Chosen is the zero Tensor, or what Index set for the batch. That leaves only the chosen positions. It needs a Window of 0.
	Chosen Tensor
}
