package generate

import (
	"cmp"
	"math"

	"lockstep/model"
	"lockstep/runner/shell"
)

// Limits sizes a Runner. A zero field takes its value from CPULimits. On a CPU
// only ReduceProjections changes an answer.
type Limits struct {
	MaxSeqs          int // running at once
	BusySeqs         int // of them that keep the device busy, so that a replica gets no more while others are idle; all, if MaxSeqs is given
	MaxBatchedTokens int // in one tick
	LogitRows        int // whose logits exist at once
	PrefixTokens     int // of finished requests that the prefix cache keeps while it has room
	// KVBytes is each rank's KV cache. If it is 0, the cache takes KVShare of the
	// memory that the weights leave, less Headroom bytes.
	KVBytes  int
	KVShare  float64
	Headroom int
	// OwnMemory says that each rank brings memory of its own, so that more ranks hold a larger model.
	OwnMemory bool
	// ReduceProjections shards the output and down projections by input. It
	// moves fewer bytes, and lets rounding depend on the number of ranks.
	ReduceProjections bool
	// Overlap says that the device runs a pass while the host plans the next, so that waiting for one has a cost.
	Overlap bool
	// AvoidPreemption is that of schedule.Limits.
	AvoidPreemption bool
}

// scoredRows is how many prompt tokens a pass can score beside the picks of all running sequences.
const scoredRows = 512

// MaxDraws is the most draws in a pass, and so also bounds its spans.
func (l Limits) MaxDraws() int { return min(l.MaxSeqs+scoredRows, l.MaxBatchedTokens) }

var (
	// CPULimits leave memory for buffers that are not touched yet, the input's index, and the host's other work.
	CPULimits = Limits{MaxSeqs: 128, MaxBatchedTokens: 512, LogitRows: 64, PrefixTokens: 8192, KVShare: 0.8, Headroom: 48 << 20}
	// GPULimits leave memory for recorded passes and for what libraries allocate on first use.
	GPULimits = Limits{
		MaxSeqs: 1024, BusySeqs: 256, MaxBatchedTokens: 8192, LogitRows: 256, PrefixTokens: math.MaxInt32,
		KVShare: 0.95, Headroom: 1 << 30, OwnMemory: true, ReduceProjections: true, Overlap: true, AvoidPreemption: true,
	}
)

// Or fills the zero fields of l from defaults.
func (l Limits) Or(defaults Limits) Limits {
	return Limits{
		MaxSeqs:           cmp.Or(l.MaxSeqs, defaults.MaxSeqs),
		BusySeqs:          cmp.Or(l.BusySeqs, l.MaxSeqs, defaults.BusySeqs),
		MaxBatchedTokens:  cmp.Or(l.MaxBatchedTokens, defaults.MaxBatchedTokens),
		LogitRows:         cmp.Or(l.LogitRows, defaults.LogitRows),
		PrefixTokens:      cmp.Or(l.PrefixTokens, defaults.PrefixTokens),
		KVBytes:           cmp.Or(l.KVBytes, defaults.KVBytes),
		KVShare:           cmp.Or(l.KVShare, defaults.KVShare),
		Headroom:          cmp.Or(l.Headroom, defaults.Headroom),
		OwnMemory:         l.OwnMemory || defaults.OwnMemory,
		ReduceProjections: l.ReduceProjections || defaults.ReduceProjections,
		Overlap:           l.Overlap || defaults.Overlap,
		AvoidPreemption:   l.AvoidPreemption || defaults.AvoidPreemption,
	}
}

func (l Limits) loadOptions() model.Options {
	o := shell.LoadOptions(l.MaxBatchedTokens, l.MaxDraws(), l.ReduceProjections)
	o.LogitRows = min(l.LogitRows, l.MaxSeqs)
	return o
}
