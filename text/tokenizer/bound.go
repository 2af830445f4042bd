package tokenizer

// A bound limits how much input one token can stand for.
type bound struct {
	maxBytes int    // not counting dropped bytes; 0 if there is no limit
	dropped  []byte // bytes that vanish because the vocabulary lacks them
}

// boundOf widens the model's bound by what the stages before it can swallow.
func boundOf(m model, n normalizer, pre preTokenizer, added []addedToken) bound {
	b := m.coverage()
	rewrites := len(n) > 0 || pre.replacesSpaces
	if b.maxBytes == 0 || pre.removes || rewrites && len(b.dropped) > 0 {
		return bound{}
	}
	for _, a := range added {
		if a.lstrip || a.rstrip {
			return bound{}
		}
		b.maxBytes = max(b.maxBytes, len(a.pattern(n)))
	}
	for _, step := range n {
		b.maxBytes *= step.shrink
		if b.maxBytes > maxTokens { // too large to be of use, and must not overflow
			return bound{}
		}
	}
	return b
}

// MinTokens returns a lower bound on the number of tokens in text, which may be
// 0. It takes one pass and no memory, so that a huge prompt is cheap to refuse.
func (t *Tokenizer) MinTokens(text string) int {
	if t.bound.maxBytes == 0 {
		return 0
	}
	n := len(text)
	if len(t.bound.dropped) > 0 {
		var dropped [256]uint8
		for _, b := range t.bound.dropped {
			dropped[b] = 1
		}
		for i := range len(text) {
			n -= int(dropped[text[i]])
		}
	}
	return (n + t.bound.maxBytes - 1) / t.bound.maxBytes
}
