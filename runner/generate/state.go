package generate

import (
	"slices"
	"strings"

	"lockstep/text/chat"
)

const (
	// ordinaryTokens is the length of request for which memory is divided between slots of recurrent state and pages.
	ordinaryTokens = 2048
	// usefulSlots keep a device busy.
	usefulSlots = usefulKVTokens / ordinaryTokens
)

// stateful reports whether the model has recurrent state. Until its weights are opened, that is not known.
func (m *Model) stateful() bool { return m.Folder.Stored != nil && m.Folder.Stored.StateBytes() > 0 }

// allocStates takes slots of recurrent state out of a budget of bytes, as many as every rank can offer,
// and returns what is left for pages. It lowers the limit on running sequences to fit.
func (r *Runner) allocStates(budget int) (left int, err error) {
	slotBytes := r.decoder.StateBytes()
	var ordinary, longest int // the bytes of such a request's pages
	for _, d := range r.demands() {
		ordinary += min(d.longest, ordinaryTokens/r.limits.PageSize) * d.pageBytes
		longest += d.longest * d.pageBytes
	}
	slots, err := r.leastOffer(min(affordSlots(budget, slotBytes, ordinary, longest), mostSlots(r.limits.Sequences)))
	if err != nil {
		return 0, err
	}
	r.limits.Stateful = true
	r.limits.Sequences, r.limits.Snapshots = divideSlots(slots, r.limits.Sequences)
	return budget - slots*slotBytes, r.decoder.AllocStates(slots)
}

// mostSlots is all that so many running sequences and their snapshots need.
func mostSlots(sequences int) int { return sequences + 4 + sequences/8 }

// affordSlots is how many slots a budget gives, if each comes with the pages of an ordinary request.
// They make room for the pages of the longest request, if a useful number of them is left even so.
func affordSlots(budget, slotBytes, ordinaryBytes, longestBytes int) int {
	slots := max(budget/(slotBytes+ordinaryBytes), 1)
	if beside := (budget - longestBytes) / slotBytes; beside >= min(slots/2, usefulSlots/2) && beside > 0 {
		return min(slots, beside)
	}
	return slots
}

// divideSlots shares slots between at most that many running sequences, and snapshots.
func divideSlots(slots, mostSequences int) (sequences, snapshots int) {
	sequences = min(slots-min(slots/2, 2+slots/16), mostSequences)
	return sequences, slots - sequences
}

// sharedTokens is about how many tokens of a chat's prompt come before what its user first says.
// Those are the system message and the tools, which the other chats of a job tend to have too.
func (f *front) sharedTokens(messages []chat.Message, text string, tokens []int32) int {
	user := slices.IndexFunc(messages, func(m chat.Message) bool { return m.Role == "user" })
	start, end := 0, 0 // of a message in the text
	for _, m := range messages[:user+1] {
		content := strings.TrimSpace(m.Content) // as some templates do
		at := strings.Index(text[end:], content)
		if at < 0 {
			return 0
		}
		start = end + at
		end = start + len(content)
	}
	for i, id := range tokens {
		if start -= len(f.tokenizer.TokenBytes(id)); start < 0 {
			return i
		}
	}
	return 0
}
