// Package device defines what a model needs from a processor: a few coarse
// ops on opaque, preallocated buffers.
//
// One goroutine drives a Device. Ops take effect in the order of the calls and
// may still be running when the call returns; the first failure surfaces at
// Wait. Calls that allocate return their error at once. A shape that does not
// fit an op is a bug in the caller, and panics.
package device

// Device runs transformer ops. Tensors are F32 unless an op says otherwise.
type Device interface {
	// Name describes the device for logs.
	Name() string
	// InputType is the type in which to give MatMul its input, for weights stored as w.
	// A quantised weight takes that of the model's dense ones.
	InputType(w DType) DType
	// SumType is the type in which to hand on sums, in a model with that input type. It is F32, or BF16 if the input is.
	// MatMul, MatMulExperts and Combine write it. RoPE, Attention, Combine, Elementwise and AddNorm read it, but the x of AddNorm
	// is F32 if that changes it. A gated layer with a result of that type may round its gates and ups to it too.
	SumType(input DType) DType
	// WeightType is the type in which the device keeps dense weights stored as w.
	WeightType(w DType) DType
	// PageSize is the number of positions in a page of a Cache.
	PageSize() int
	// PageBytes is the memory that one page of such a cache takes.
	PageBytes(spec CacheSpec) int

	// Available is the memory that this rank may still allocate and use.
	Available() (int, error)

	// Alloc returns a zeroed tensor that lives until Close.
	Alloc(s Shape) (Tensor, error)
	// Load copies a layer from the host, for MatMul or, if it is only a matrix, for Embed.
	Load(l Linear) (Weight, error)
	// LoadExperts copies layers of one shape and format into a weight for MatMulExperts.
	// All have a bias or none, and all have one activation, which is Identity or gated.
	LoadExperts(experts []Linear) (Weight, error)
	// NewRouter allocates what Route writes.
	NewRouter(spec RouterSpec) (Router, error)
	// NewRotary makes a rotary table for RoPE.
	NewRotary(spec RotarySpec) (Rotary, error)
	// NewCache allocates the KV cache of one group. Its pages hold nothing until RoPE writes them.
	NewCache(spec CacheSpec, pages int) (Cache, error)

	// Write copies src, whose rows have no gaps, into dst. The caller may reuse src at once.
	Write(dst Tensor, src []byte)
	// Read copies src into dst, without gaps. dst is filled once a later Fence has been waited for.
	Read(dst []byte, src Tensor)
	// Fence marks the present point in the order of ops.
	Fence() Fence
	// Wait returns once the ops before f are done, or with the first failure.
	Wait(f Fence) error

	// Stage makes b the batch of the ops that follow. b stays unchanged until the next Stage.
	Stage(b *Batch)
	// Pass has ops enqueue the ops and collectives of the staged batch. They must
	// depend on nothing but its arguments, so that a device may record them once
	// and replay them without the call. To need few recordings it may pass more rows
	// and draws than the batch has, within its limits; ops give those no meaning.
	Pass(ops func(rows, draws int))
	// Embed fills a row of dst for each token of the batch. prev holds the Picks of
	// the batch before, and may be the zero Tensor if no token refers to one.
	Embed(dst Tensor, e Embedding, prev Tensor)
	// AddNorm adds delta to x, unless delta is the zero Tensor, and sets each row
	// of dst, which is F32 or of any input type, to the norm of that of x.
	AddNorm(dst, x, delta Tensor, n Norm)
	// MatMul sets each row of dst to the layer w of that of x. x is a range of rows
	// of a Padded tensor of the input type, whose padding is still zero: it may meet a
	// code whose level is not. dst may be of the input type too.
	MatMul(dst, x Tensor, w Weight)
	// MatMulHeads is MatMul by each layer of w, which LoadExperts made of dense ones without a bias or an activation.
	// x and dst have a run of columns for each layer in turn. Those of x are even in number.
	MatMulHeads(dst, x Tensor, w Weight)
	// Elementwise sets each element of dst, which is F32 or of any input type, to a formula of those of x and y. dst may be x.
	Elementwise(dst, x, y Tensor, f Formula, by float32)
	// RoPE normalises each query and key in qkv, unless n is the zero HeadNorm, then rotates it by
	// its position, unless r is nil, and stores the keys and values. Only the queries in qkv are of use afterwards. A row holds the cache's query
	// heads, key heads, then value heads. layer counts the layers of this cache only.
	// A row may also hold just the queries, in a layer that attends to the keys and values of another. Nothing is stored then.
	RoPE(qkv Tensor, c Cache, layer int, n HeadNorm, r Rotary)
	// Index stores the index's keys in a cache that has them, and sets each row of chosen to that row's choices: see ChoiceCols.
	// A row of qk holds the queries and then one key, and may be overwritten. The batch gives each position of a page once.
	Index(chosen, qk Tensor, c Cache, layer int, n Indexer)
	// Attention sets dst, of any input type, to the attention of the queries in qkv over the cache.
	Attention(dst, qkv Tensor, c Cache, layer int, s Scoring)

	// PrepareDeltaNet must succeed before DeltaNet gets heads of that size. It may stage a batch of its own.
	PrepareDeltaNet(h DeltaHeads) error
	// DeltaNet sets each row of dst, of any input type, to the results of n's heads for that of x, which
	// is a range of rows of a Padded tensor. states has Heads.HeadState columns for each head: see Slots.
	DeltaNet(dst, x, states Tensor, n DeltaNet)

	StreamOps
	NGramOps

	// Route chooses for each row of logits the Chosen experts with the largest scores, the lowest
	// first among equals, and gives each its score as its share. RouterSpec and PerExpert say more.
	// Slot row*Chosen+j stands for the row's j-th choice in order of expert number. A row with
	// an expert's logit that is not finite still gets Chosen distinct experts, with shares of NaN.
	Route(r Router, logits Tensor, t PerExpert)
	// MatMulExperts is MatMul with a row of dst for each slot of the last Route, by
	// that slot's expert. x has a row for each slot too, or one for each routed row.
	MatMulExperts(dst, x Tensor, w Weight, r Router)
	// Combine sets each row of dst to the sum, in order, of its slots' rows of src times their shares.
	// The rows of a Shared expert follow the slots in src, and are added last.
	Combine(dst, src Tensor, r Router)

	// Pool reduces the rows of x in each Span of the batch to the next row of dst. It is never part of a Pass.
	Pool(dst, x Tensor, p Pooling)
	// Select copies, for each Draw of the batch, its row of src to the next row of dst, which has the same type.
	Select(dst, src Tensor)
	// Spread is the reverse of Select: it copies each row of src to its Draw's row of dst, and leaves the other rows.
	Spread(dst, src Tensor)
	// Sample fills a row of picks from each row of logits, following the batch's Draws from first on.
	Sample(picks, logits Tensor, first int)

	// Close frees everything that the device allocated.
	Close() error
}

// Sync waits for every op so far.
func Sync(d Device) error { return d.Wait(d.Fence()) }

// Fence is a point in a device's order of ops.
type Fence uint64

// Weight is a matrix in whatever format suits its device.
type Weight interface {
	// Bytes is the memory that it takes.
	Bytes() int
}
