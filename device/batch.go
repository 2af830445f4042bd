package device

import (
	"math"
	"unsafe"
)

// Batch is the work of one forward pass: a flat, ragged list of tokens, in
// which prefill and decode mix.
type Batch struct {
	// Tokens has an entry for each row. A negative entry t stands for the token
	// that Draw ^t of the batch before picked, which the host may not have seen yet.
	Tokens []int32
	Spans  []Span // in row order, covering every row
	Draws  []Draw // in row order, at most one for a row
}

// A batch's Draws stay within these totals, so that a device can stage them in buffers of a fixed size.
const (
	MaxAdjustments = 1 << 20
	MaxMaskWords   = 1 << 20
)

// Span is a run of rows that continues one sequence.
type Span struct {
	Row, Count int
	Position   int       // of the first row in its sequence
	Pages      PageTable // in each group, at least up to the last row
	State      Slots     // unused by a model without recurrent state
	// Bidirectional lets each row attend up to the last row of the span, and not only to its own
	// position. A window then reaches as far ahead of the row as behind it.
	Bidirectional bool
}

// Draw asks for the token that follows a row. A device keeps nothing of it for later batches.
//
// The pick takes these steps, and the zero value of each field skips its step:
//
//  1. If a logit is not finite, the pick is NotFinite.
//  2. If Given, the pick is Target.
//  3. Sampling.Adjust changes the logit of each token in Adjustments. If the row's entry in
//     Batch.Tokens is negative, Adjustments lacks the token that it stands for, which Embed found
//     earlier in this pass. That token is adjusted by the Again of its entry, and if it has
//     none, by LogitAdjustment{Count: 1}.
//  4. The tokens that are Banned or outside Mask are dropped. If none is left, the pick is NoneAllowed.
//  5. Sampling picks among the rest.
//
// Logprobs come from the logits as they were before step 3. A device may overwrite the
// row of logits if the draw has Adjustments, a Mask or a penalty.
type Draw struct {
	Row      int
	Position int // of the token to pick; with Seed, it fixes the random numbers
	Sampling

	Given  bool // scores Target, where other draws choose a token
	Target int32
	// Adjustments names a token of the vocabulary at most once, in any order.
	Adjustments []LogitAdjustment
	// Mask, unless it is empty, allows token t if it has the bit Mask[t/64]>>(t%64)&1. It may end
	// before the vocabulary does, which drops the rest. Bits past the vocabulary mean nothing.
	Mask []uint64
}

// LogitAdjustment is what sets one token apart in a draw.
type LogitAdjustment struct {
	Token int32
	Count int32   // how often the output holds the token: 0 if only the prompt does, or Unseen
	Bias  float32 // added to its logit, or Banned
}

const (
	// Unseen in LogitAdjustment.Count is for a token that neither the prompt nor the output holds.
	Unseen = -1
	// Banned in LogitAdjustment.Bias drops the token.
	Banned = -math.MaxFloat32
)

// Again is a after the output has taken its token once more.
func (a LogitAdjustment) Again() LogitAdjustment {
	a.Count = max(a.Count, 0) + 1
	return a
}

// Uniform is the draw's random number for one round of sampling, in [0, 1). It
// depends on nothing but the seed, the position and the round.
func (d *Draw) Uniform(round int) float64 {
	return float64(mix(mix(d.Seed)+(uint64(d.Position)<<32|uint64(round)))>>11) / (1 << 53)
}

// mix is one step of SplitMix64.
func mix(x uint64) uint64 {
	x += 0x9e3779b97f4a7c15
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// Sampling says how to pick a token. A token's weight is exp((logit - top) / Temperature), where
// top is the largest logit left. MinP and TopK apply first, and TopP to the weight that they
// leave. Among equal logits the lowest id comes first.
type Sampling struct {
	Seed        uint64
	Temperature float32 // 0 is greedy
	TopP        float32 // 1 is off
	TopK        int32   // 0 is off
	Logprobs    int32   // how many of Pick.Top to fill, or NoLogprobs
	MinP        float32 // the least weight that a token needs, up to 1; 0 is off

	// The penalties of Adjust. 0 turns each off.
	Repetition, Frequency, Presence float32
}

// Penalizes reports whether the tokens so far change the pick.
func (s *Sampling) Penalizes() bool { return s.Repetition != 0 || s.Frequency != 0 || s.Presence != 0 }

// Adjust returns the logit of an adjusted token, or Banned. Callers keep the
// bias and the penalties small enough for the result to be finite.
func (s *Sampling) Adjust(logit float32, a LogitAdjustment) float32 {
	if a.Bias == Banned {
		return Banned
	}
	logit += a.Bias
	if a.Count != Unseen && s.Repetition != 0 {
		if logit > 0 {
			logit /= s.Repetition
		} else {
			logit *= s.Repetition
		}
	}
	if a.Count > 0 {
		logit -= s.Frequency*float32(a.Count) + s.Presence
	}
	return logit
}

const (
	// NoLogprobs in Sampling.Logprobs leaves out even the picked token's logprob.
	NoLogprobs = -1
	// MaxLogprobs is the most alternatives that a Pick holds.
	MaxLogprobs = 20
	// NotFinite is the token picked from logits that hold an infinity or a NaN.
	NotFinite = -1
	// NoneAllowed is the token picked when a draw's bans and mask leave none.
	NoneAllowed = -2
)

// Scored is a token with its log-probability under the model's own logits, which no part of a Draw changes.
type Scored struct {
	Token   int32
	Logprob float32
}

// Pick is the answer to a Draw. With a negative Token, the rest of it means nothing.
type Pick struct {
	Scored
	Top [MaxLogprobs]Scored // likeliest first
}

// PickShape is the shape of a tensor that holds n Picks, one in each row.
func PickShape(n int) Shape { return Dense(F32, n, int(unsafe.Sizeof(Pick{}))/4) }

// Picks views the bytes of a PickShape tensor.
func Picks(b []byte) []Pick {
	return unsafe.Slice((*Pick)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(Pick{})))
}
