package grammar

import "slices"

// A need is an entry of a shape that waits to learn whether its value can exist.
type need struct {
	shape *shape
	entry int32
}

// prune finds the rules that a finite value satisfies and removes every way into
// the others, so that whatever a matcher starts, it can finish.
func prune(rules []*rule) {
	var found []*rule
	satisfy := func(s *shape) {
		if s.possible() && !s.owner.satisfiable {
			s.owner.satisfiable, found = true, append(found, s.owner)
		}
	}
	for _, r := range rules {
		for _, s := range r.shapes {
			s.owner = r
			s.listNeeds()
			satisfy(s)
		}
	}
	for i := 0; i < len(found); i++ {
		for _, n := range found[i].neededBy {
			n.meet()
			satisfy(n.shape)
		}
	}
	for _, r := range rules {
		r.shapes = slices.DeleteFunc(r.shapes, func(s *shape) bool { return !s.possible() })
		for _, s := range r.shapes {
			s.dropUnsatisfiable()
		}
		r.schemas, r.neededBy = nil, nil
	}
}

// listNeeds tells the rules of the entries that s may depend on them.
func (s *shape) listNeeds() {
	if s.kind == objectShape {
		s.lacking = s.size.min
	}
	for i := range int32(len(s.entries)) + 1 {
		e := s.entry(i)
		if e.required {
			s.unmet++
		}
		if e.required || e.value != nil && s.lacking > 0 {
			e.value.neededBy = append(e.value.neededBy, need{s, i})
		}
	}
}

func (n need) meet() {
	s := n.shape
	if s.entry(n.entry).required {
		s.unmet--
	}
	if n.entry < s.listed {
		s.lacking--
	} else {
		s.lacking = 0 // unlisted properties can make up any number
	}
}

func (s *shape) possible() bool { return s.unmet == 0 && s.lacking <= 0 && s.size.min <= s.size.max }

func (s *shape) dropUnsatisfiable() {
	impossible := func(e entry) bool { return e.value == nil || !e.value.satisfiable }
	if i := slices.IndexFunc(s.entries, impossible); i >= 0 && s.kind == arrayShape {
		s.entries, s.rest = s.entries[:i], entry{}
	}
	if impossible(s.rest) {
		s.rest = entry{}
	}
	if s.kind == arrayShape {
		s.listed = int32(len(s.entries))
	}
	for _, e := range s.entries[:s.listed] {
		if impossible(e) {
			s.listed--
		}
	}
	s.entries = slices.DeleteFunc(s.entries, impossible)
	var later int32
	for i := len(s.entries) - 1; i >= 0; i-- {
		s.entries[i].requiredLater = later
		if s.entries[i].required {
			s.needed = max(s.needed, int32(i)+1)
			later++
		}
	}
}
