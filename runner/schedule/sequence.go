package schedule

import (
	"crypto/sha256"
	"slices"

	"lockstep/device"
)

// Request is some prompts, each to be continued in the same way. The Scheduler keeps its slices, and does not change them.
type Request struct {
	Priority int
	Prompts  []Prompt
	// Samples is the number of sequences for each prompt, at least 1. Sample i of
	// prompt p is choice p*Samples+i, and adds i to the prompt's seed.
	Samples  int
	Sampling device.Sampling          // but for its Seed
	Bias     []device.LogitAdjustment // of tokens that are Unseen
	Stops    []int32                  // tokens that end a sequence

	// Early has the tokens that are banned from a sequence's first MinTokens picks.
	Early     []int32
	MinTokens int

	// Score asks for the logprob of each prompt token but the first, with that many alternatives.
	// They come from the prompt's first sample, ahead of its picks.
	Score        bool
	Alternatives int

	// Endings asks instead for the logprob of each token of some continuations, none of them empty. There must be one
	// prompt, with one sample and no MaxTokens. Choice c scores ending c and those after it, unless they have choices of their own.
	Endings [][]int32

	// NewGuide, if set, starts the Guide of one sequence.
	NewGuide func() Guide
}

// Prompt is the start of some sequences.
type Prompt struct {
	Tokens    []int32 // not empty
	MaxTokens int     // to pick after them, which may be 0
	Seed      uint64
	// Shared is how many leading tokens later prompts are likely to have too, such as a system message.
	// It is a hint for where to leave a snapshot of recurrent state, and changes no answer.
	Shared int
}

// Guide constrains a sequence. Its answers must depend on nothing but the tokens so far.
type Guide interface {
	// Mask is the device.Draw.Mask of the next pick. It is not changed later.
	// It is nil if the Guide has taken too much work to go on, which all ranks must agree on.
	Mask() []uint64
	// Advance takes a pick that the mask allowed, and reports whether the output is complete.
	Advance(token int32) (complete bool)
}

// End is why a sequence ended.
type End uint8

// The ends of a sequence.
const (
	NotEnded    End = iota
	Stopped         // it picked one of its Stops
	Complete        // its Guide says so
	Length          // it reached MaxTokens
	NoRoom          // it outgrew the whole cache
	NotFinite       // its logits were not numbers
	NoneAllowed     // every token was banned
	TooCostly       // its Guide gave up
)

// Event is a sequence's next pick or score, its end, or both.
type Event struct {
	Key    uint64
	Choice int
	Cached int // prompt tokens that the sequence found in the prefix cache
	End    End

	Pick         *device.Pick // nil if there is only an end
	Alternatives int          // in Pick.Top
	Scored       bool         // the pick is the prompt's next token
}

// requestGroup is the sequences of one request.
type requestGroup struct {
	Request
	key     uint64
	members []sequence // by choice
	alive   int
}

type sequence struct {
	*requestGroup
	prompt *Prompt
	choice int
	ended  bool
	state  sequenceState

	// These are made when it first runs, so that a long queue takes little memory.
	tokens      []int32 // the prompt and the committed picks
	adjustments adjustments
	table       *pageTable
	guide       Guide
	gaveUp      bool // its guide took too much work

	drawn int   // draws planned so far, of which the last may be uncommitted
	draw  int32 // the last one's index in its plan
	// The prompt's rows from nextScore on are yet to get the draws that score
	// the tokens after them, and unscored such draws are yet to be committed.
	nextScore, unscored int
	// endings is those of the request that it has yet to plan. Its tokens end with the first.
	endings [][]int32

	quantile uint32 // of the lengths of answers, at which its own is expected, as a share of 2^32

	planned int // positions whose keys and values have been, or will be, written to pages
	counted int // prompt positions that Stats has seen
	cached  int // those of them that the prefix cache had
}

// newRequestGroup has one sequence score all of the Endings in turn if it can rewind, and else gives each its own.
func newRequestGroup(key uint64, r Request, rewinds bool) *requestGroup {
	if len(r.Endings) > 0 && !rewinds {
		r.Samples = len(r.Endings)
	}
	g := &requestGroup{Request: r, key: key, members: make([]sequence, len(r.Prompts)*r.Samples)}
	g.alive = len(g.members)
	for choice := range g.members {
		q, prompt := &g.members[choice], &r.Prompts[choice/r.Samples]
		*q = sequence{requestGroup: g, prompt: prompt, choice: choice, nextScore: len(prompt.Tokens) - 1}
		if choice%r.Samples > 0 {
			q.counted = len(prompt.Tokens)
		} else if r.Score {
			q.nextScore, q.unscored = 0, len(prompt.Tokens)-1
		}
		if q.endings = r.Endings; len(r.Endings) > 0 && !rewinds {
			q.endings = r.Endings[choice:][:1]
		}
		for _, ending := range q.endings {
			q.unscored += len(ending)
		}
	}
	return g
}

// begin gives q room for all but the longest answers, so that later passes do not allocate.
func (q *sequence) begin(cache *allocator) {
	picks := min(q.prompt.MaxTokens, 4096)
	room := len(q.prompt.Tokens) + picks
	q.tokens = append(make([]int32, 0, room), q.prompt.Tokens...)
	q.tokens = append(q.tokens, q.ending()...)
	q.table = cache.newTable(room)
	q.table.prefixes = append(q.table.prefixes, q.state.stem...)
	q.adjustments = newAdjustments(&q.Request, q.prompt.Tokens, picks)
	if q.NewGuide != nil {
		q.guide = q.NewGuide()
	}
}

// ending is the one that q is scoring, or nil.
func (q *sequence) ending() []int32 {
	if len(q.endings) == 0 {
		return nil
	}
	return q.endings[0]
}

// lastGiven is the position of the last token that q does not pick.
func (q *sequence) lastGiven() int { return len(q.prompt.Tokens) + len(q.ending()) - 1 }

// lasting is how many of its first known positions q will never write again, so that others may share them.
func (q *sequence) lasting(known int) int {
	if len(q.endings) == 0 {
		return known
	}
	return min(known, len(q.prompt.Tokens)-1)
}

// rewind goes back to the prompt's last row for the next ending, once all draws of this one are planned.
// Passes run in order, so the next may overwrite the keys and values of this one.
func (q *sequence) rewind() {
	if len(q.endings) > 1 && !q.scoring() {
		prompt := len(q.prompt.Tokens)
		q.endings = q.endings[1:]
		q.tokens = append(q.tokens[:prompt], q.ending()...)
		q.nextScore, q.planned = prompt-1, prompt-1
	}
}

// length counts the tokens to compute, with one that only the device knows yet.
func (q *sequence) length() int {
	if q.prompt.MaxTokens == 0 {
		return q.lastGiven()
	}
	return len(q.prompt.Tokens) + q.drawn
}

// reusable is how many leading positions q may take from the prefix cache.
// A row is computed if its logits are needed, as the last one's always are.
func (q *sequence) reusable() int {
	if q.scoring() {
		return q.lasting(q.nextScore)
	}
	return len(q.tokens) - 1
}

// pending reports whether q's last pick is uncommitted.
func (q *sequence) pending() bool { return q.length() > len(q.tokens) }

// awaitsMask reports whether q's Guide needs an uncommitted pick to work out the next mask.
func (q *sequence) awaitsMask() bool { return q.guide != nil && q.pending() }

// scoring reports whether some rows of q's prompt are yet to get their draws.
func (q *sequence) scoring() bool { return q.nextScore < q.lastGiven() }

// exhausted reports whether all of q's draws are planned.
func (q *sequence) exhausted() bool { return q.drawn == q.prompt.MaxTokens && !q.scoring() }

// prefix identifies the tokens up to the end of page i.
func (q *sequence) prefix(i, pageSize int) prefix {
	q.table.prefixes = extendPrefixes(q.table.prefixes, q.tokens, i+1, pageSize)
	return q.table.prefixes[i]
}

// extendPrefixes makes a list of the prefixes of tokens, page by page, at least that many pages long.
func extendPrefixes(list []prefix, tokens []int32, pages, pageSize int) []prefix {
	for n := len(list); n < pages; n++ {
		own := sha256.Sum256(device.Raw(tokens[n*pageSize : (n+1)*pageSize]))
		if n > 0 {
			var chain [2 * sha256.Size]byte
			copy(chain[:], list[n-1][:])
			copy(chain[sha256.Size:], own[:])
			own = sha256.Sum256(chain[:])
		}
		list = append(list, own)
	}
	return list
}

// accept takes the token of a draw, and says whether that ends the sequence.
func (q *sequence) accept(token int32, scored bool) End {
	switch {
	case q.gaveUp && !scored:
		return TooCostly
	case token == device.NotFinite:
		return NotFinite
	case token == device.NoneAllowed:
		return NoneAllowed
	case scored:
		q.unscored--
	case slices.Contains(q.Stops, token):
		return Stopped
	case q.guide != nil && q.guide.Advance(token):
		return Complete
	default:
		q.tokens = append(q.tokens, token)
		if q.Sampling.Penalizes() {
			q.adjustments.count(token)
		}
	}
	if q.unscored == 0 && len(q.tokens)-1-q.lastGiven() == q.prompt.MaxTokens {
		return Length
	}
	return NotEnded
}
