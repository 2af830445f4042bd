package schedule

import "lockstep/device"

// adjustments holds the tokens that a sequence's bias, bans and penalties set apart.
type adjustments struct {
	list  []device.LogitAdjustment
	index map[int32]int32 // into list, by token
}

// newAdjustments leaves room for that many picks.
func newAdjustments(r *Request, prompt []int32, picks int) adjustments {
	if !r.adjusted(0) {
		return adjustments{}
	}
	room := len(r.Bias) + len(r.Early)
	if r.Sampling.Penalizes() {
		room += picks
	}
	a := adjustments{make([]device.LogitAdjustment, 0, room), make(map[int32]int32, room)}
	for _, bias := range r.Bias {
		a.of(bias.Token).Bias = bias.Bias
	}
	for _, token := range r.Early {
		a.of(token)
	}
	if r.Sampling.Repetition != 0 {
		for _, token := range prompt {
			a.of(token).Count = 0
		}
	}
	return a
}

// adjusted reports whether the draw after that many picks has adjustments.
func (r *Request) adjusted(picks int) bool {
	return len(r.Bias) > 0 || picks < r.MinTokens || r.Sampling.Penalizes()
}

// of returns a token's adjustment, which it adds if there is none.
func (a *adjustments) of(token int32) *device.LogitAdjustment {
	i, ok := a.index[token]
	if !ok {
		i = int32(len(a.list))
		a.index[token] = i
		a.list = append(a.list, device.LogitAdjustment{Token: token, Count: device.Unseen})
	}
	return &a.list[i]
}

// count notes a token of the output.
func (a *adjustments) count(token int32) {
	adjustment := a.of(token)
	*adjustment = adjustment.Again()
}
