package schedule

import "lockstep/device"

// edits holds the tokens that a sequence's bias, bans and penalties set apart.
type edits struct {
	list  []device.LogitAdjustment
	index map[int32]int32 // into list, by token
}

// newEdits leaves room for that many picks.
func newEdits(r *Request, prompt []int32, picks int) edits {
	if !r.edited(0) {
		return edits{}
	}
	room := len(r.Bias) + len(r.Early)
	if r.Sampling.Penalizes() {
		room += picks
	}
	e := edits{make([]device.LogitAdjustment, 0, room), make(map[int32]int32, room)}
	for _, bias := range r.Bias {
		e.of(bias.Token).Bias = bias.Bias
	}
	for _, token := range r.Early {
		e.of(token)
	}
	if r.Sampling.Repetition != 0 {
		for _, token := range prompt {
			e.of(token).Count = 0
		}
	}
	return e
}

// edited reports whether the draw after that many picks has edits.
func (r *Request) edited(picks int) bool {
	return len(r.Bias) > 0 || picks < r.MinTokens || r.Sampling.Penalizes()
}

// of returns a token's edit, which it adds if there is none.
func (e *edits) of(token int32) *device.LogitAdjustment {
	i, ok := e.index[token]
	if !ok {
		i = int32(len(e.list))
		e.index[token], e.list = i, append(e.list, device.LogitAdjustment{Token: token, Count: device.Unseen})
	}
	return &e.list[i]
}

// count notes a token of the output.
func (e *edits) count(token int32) {
	edit := e.of(token)
	*edit = edit.Again()
}
