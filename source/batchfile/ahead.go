package batchfile

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/zeebo/xxh3"

	"lockstep/text/openai"
)

const (
	// The look-ahead holds this much, and at most one line more.
	aheadRequests = 8192
	aheadBytes    = 32 << 20
	// familyBytes of a prompt's JSON are about a page of tokens. A shorter prefix saves nothing.
	familyBytes = 128
)

// lookAhead orders requests so that those with a shared prefix run together, while the
// prefix is cached. Requests whose prompts start alike form a family. The oldest request
// always goes next and takes along what has been read of its family, so only requests
// within one look-ahead of it can overtake a request. It has no lock or I/O.
type lookAhead struct {
	line     []*family // by the age of their first members
	families map[uint64]*family
	leader   *member  // handed out, and its family has yet to follow
	ready    []member // the family that is being handed out

	requests, bytes int // held
}

type family struct {
	key     uint64 // 0 for a request that stands alone
	members []member
}

type member struct {
	waiting
	prompt []byte // a part of the payload
	shared int    // bytes of the prompt, with its leader's
}

// promptOf returns the JSON of a request's messages or prompt, if that is long enough to be worth sharing.
func promptOf(payload []byte) []byte {
	if len(payload) < familyBytes {
		return nil
	}
	if prompt := openai.PromptJSON(payload); len(prompt) >= familyBytes {
		return prompt
	}
	return nil
}

// wants reports whether another request should be added before the next is taken. Only a
// leader's family is worth reading ahead for, and the leader itself does not wait for that.
func (a *lookAhead) wants() bool {
	return a.requests == 0 || a.leader != nil && a.requests < aheadRequests && a.bytes < aheadBytes
}

// add takes the next request of the input. With a nil prompt it is related to no other.
func (a *lookAhead) add(w waiting, prompt []byte) {
	var key uint64
	if prompt != nil {
		key = xxh3.Hash(prompt[:familyBytes]) | 1
	}
	f := a.families[key]
	if f == nil {
		f = &family{key: key}
		a.line = append(a.line, f)
		if a.families == nil {
			a.families = map[uint64]*family{}
		}
		if key != 0 {
			a.families[key] = f
		}
	}
	f.members = append(f.members, member{waiting: w, prompt: prompt})
	a.requests++
	a.bytes += len(w.Payload)
}

// oldest returns the first request that is in no leader's family. Some must be held.
func (a *lookAhead) oldest() waiting { return a.line[0].members[0].waiting }

// take returns the request to run next. Some must be held.
func (a *lookAhead) take() waiting {
	if a.leader != nil {
		a.follow()
	}
	var m member
	if len(a.ready) > 0 {
		m = shift(&a.ready)
	} else if m = shift(&a.line[0].members); m.prompt == nil {
		shift(&a.line)
	} else {
		a.leader = new(m)
	}
	a.requests--
	a.bytes -= len(m.Payload)
	return m.waiting
}

// follow readies the leader's family. Its order is a depth-first walk of the prompts'
// trie from the leader, which keeps together those that share any longer prefix too.
func (a *lookAhead) follow() {
	f := shift(&a.line)
	delete(a.families, f.key)
	for i := range f.members {
		m := &f.members[i]
		for most := min(len(m.prompt), len(a.leader.prompt)); m.shared < most && m.prompt[m.shared] == a.leader.prompt[m.shared]; {
			m.shared++
		}
	}
	slices.SortFunc(f.members, func(x, y member) int {
		if x.shared != y.shared {
			return y.shared - x.shared
		}
		return cmp.Or(bytes.Compare(x.prompt[x.shared:], y.prompt[y.shared:]), x.position-y.position)
	})
	a.ready, a.leader = f.members, nil
}

// shift removes the first element of a list, and lets the collector have it.
func shift[T any](list *[]T) T {
	first := (*list)[0]
	clear((*list)[:1])
	*list = (*list)[1:]
	return first
}
