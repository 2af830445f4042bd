package grammar

import "slices"

// An Output is a Matcher that also keeps an object from repeating a name, however it is spelled, since a reader
// would drop a value. The automaton cannot, as it forgets what it has read. An Output must not be copied once used.
type Output struct {
	Matcher
	// Allowance pays for its masks. The outputs of a request share one, and are used by one goroutine.
	Allowance *Allowance
	names     names
	length    int      // in tokens
	mask      []uint64 // of the next token, once it is paid for
}

// Mask is Matcher.Mask without the tokens that lead only to a name that its object has.
// Some token is always left. It is nil once the Allowance is spent.
func (o *Output) Mask() []uint64 {
	v, a := o.vocabulary, o.Allowance
	if a.spent() {
		return nil
	}
	if o.mask != nil { // a full batch makes the scheduler ask again, which must cost nothing
		return o.mask
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	m := v.mask(o.state)
	if m.words == nil {
		a.spend(maxRequestTicks + 1)
		return nil
	}
	for _, c := range m.bill {
		a.pay(c)
	}
	o.mask = o.withoutRepeats(m.words)
	if a.spent() {
		return nil
	}
	return o.mask
}

// withoutRepeats tries the few tokens that could lead to a repeated name.
func (o *Output) withoutRepeats(words []uint64) []uint64 {
	shared := true
	try := func(ids []int32) {
		o.Allowance.spend(len(ids) / 8)
		for _, id := range ids {
			if !allows(words, id) || o.Allowance.spent() || o.leavesNewName(id) {
				continue
			}
			if shared {
				words, shared = slices.Clone(words), false
			}
			words[id/64] &^= 1 << (id % 64)
		}
	}
	v, q, n := o.vocabulary, &o.vocabulary.quoted, o.names
	try(q.further)
	if o.scarceNames && n.inString {
		try(q.quotedCommas)
	} else if o.scarceNames {
		try(q.commas)
	}
	switch {
	case n.open.last == nil:
	case n.wanted && o.scarceNames:
		try(q.all)
	case n.wanted:
		try(q.opening)
	case !n.inName:
	case slices.Contains(n.spelled, '\\'):
		try(q.all)
	default:
		rests := n.endings()
		o.Allowance.spend(n.compared - o.names.compared)
		for _, rest := range rests {
			try(q.byHead[rest])
			if !o.scarceNames {
				continue
			}
			for _, t := range []*trie{&v.plain, &v.other} {
				ids, visited := t.prefixesOf(rest)
				o.Allowance.spend(visited)
				try(ids)
			}
		}
		if rests != nil {
			try(q.escaping)
		}
	}
	return words
}

// leavesNewName reports whether a token repeats no name, and any name that it starts or calls for can end as a new one.
func (o *Output) leavesNewName(id int32) bool {
	v, after := o.vocabulary, o.names
	text := v.tokens.TokenBytes(id)
	defer func() { o.Allowance.spend(ticksToTryToken + after.compared - o.names.compared) }()
	if !after.read(text) {
		return false
	}
	// Unless names are scarce, any can go on for ever. A scarce one has no escapes.
	if !o.scarceNames || !after.wanted && !after.inName || slices.Contains(after.spelled, '\\') {
		return true
	}
	rests := after.endings()
	if rests == nil {
		return true
	}
	s := v.read(o.state, text, o.Allowance)
	if after.wanted {
		s = v.read(s, []byte{'"'}, o.Allowance)
	}
	return o.endsOtherwise(s, rests)
}

// endsOtherwise reports whether the name that s is within has an ending that is none of rests.
func (o *Output) endsOtherwise(s *state, rests []string) bool {
	v := o.vocabulary
	var taken letters
	for _, rest := range rests {
		if rest == "" {
			taken.add('"')
		} else {
			taken.add(rest[0])
		}
	}
	o.Allowance.spend(len(rests))
	for b := range 256 {
		if !taken.has(byte(b)) && s.reads.has(byte(b)) && v.read(s, []byte{byte(b)}, o.Allowance) != v.cache.dead {
			return true
		}
	}
	for b := range 256 {
		if !taken.has(byte(b)) {
			continue
		}
		next := v.read(s, []byte{byte(b)}, o.Allowance)
		switch {
		case next == v.cache.dead:
			continue
		case b == '"' && slices.Contains(rests, ""):
			continue
		case b == '"' || b == '\\' || next == v.cache.tooWide:
			return true
		}
		var further []string
		for _, rest := range rests {
			if rest != "" && rest[0] == byte(b) {
				further = append(further, rest[1:])
			}
		}
		if o.Allowance.spend(len(rests)); o.endsOtherwise(next, further) {
			return true
		}
	}
	return false
}

// Advance is Matcher.Advance, for a token that Mask allowed.
func (o *Output) Advance(id int32) bool {
	if !o.advance(id, o.Allowance) {
		return false
	}
	o.mask = nil
	o.length++
	o.Allowance.earn(o.length)
	if !o.Done() {
		o.names.read(o.vocabulary.tokens.TokenBytes(id))
	}
	return true
}
