package prefix

import (
	"bytes"
	"cmp"
	"slices"
)

// A LookAhead holds this much, and at most one request more.
const (
	aheadRequests = 8192
	aheadBytes    = 32 << 20
)

// LookAhead orders a stream of requests so that those with a shared prefix run together, while the prefix is cached.
//
// Requests whose prompts start alike form a group. The oldest request always goes next, as the leader,
// and takes along what has been read of its group. So only requests within one look-ahead of a request
// can overtake it. The zero value is empty. It has no lock or I/O.
type LookAhead[T any] struct {
	groups []*group[T] // by the age of their first members
	byKey  map[uint64]*group[T]
	leader []byte      // the prompt of a request that was taken, and whose group has yet to follow
	ready  []member[T] // the group that is being taken

	added           int // so far
	requests, bytes int // held
}

type group[T any] struct {
	key     uint64 // 0 for a request that stands alone
	members []member[T]
}

type member[T any] struct {
	request T
	number  int // in the order of Add
	size    int
	prompt  []byte
	shared  int // bytes that its prompt has in common with its leader's
}

// Len is the number of requests that it holds.
func (a *LookAhead[T]) Len() int { return a.requests }

// Gathering reports whether the request that was last taken is a leader, whose group comes next.
func (a *LookAhead[T]) Gathering() bool { return a.leader != nil }

// Wants reports whether another request should be added before the next is taken. Only a
// leader's group is worth reading ahead for, and the leader itself does not wait for that.
func (a *LookAhead[T]) Wants() bool {
	return a.requests == 0 || a.Gathering() && a.requests < aheadRequests && a.bytes < aheadBytes
}

// Add takes the next request of the input, which has size bytes. prompt is from Prompt, or nil to relate it to no other.
func (a *LookAhead[T]) Add(request T, size int, prompt []byte) {
	g := a.groupOf(key(prompt, fewestBytes))
	g.members = append(g.members, member[T]{request: request, number: a.added, size: size, prompt: prompt})
	a.added++
	a.requests++
	a.bytes += size
}

// groupOf returns the group that has a key, which it makes if need be.
func (a *LookAhead[T]) groupOf(key uint64) *group[T] {
	if g := a.byKey[key]; g != nil {
		return g
	}
	g := &group[T]{key: key}
	a.groups = append(a.groups, g)
	if key != 0 {
		if a.byKey == nil {
			a.byKey = map[uint64]*group[T]{}
		}
		a.byKey[key] = g
	}
	return g
}

// Oldest returns the first request that is in no leader's group. Some must be held.
func (a *LookAhead[T]) Oldest() T { return a.groups[0].members[0].request }

// Take returns the request to run next. Some must be held.
func (a *LookAhead[T]) Take() T {
	if a.Gathering() {
		a.follow()
	}
	var m member[T]
	switch {
	case len(a.ready) > 0:
		m = shift(&a.ready)
	case a.groups[0].key == 0:
		m = shift(&a.groups).members[0]
	default:
		m = shift(&a.groups[0].members)
		a.leader = m.prompt
	}
	a.requests--
	a.bytes -= m.size
	return m.request
}

// follow readies the leader's group. Its order is a depth-first walk of the prompts'
// trie from the leader, which keeps together those that share any longer prefix too.
func (a *LookAhead[T]) follow() {
	g := shift(&a.groups)
	delete(a.byKey, g.key)
	for i := range g.members {
		g.members[i].shared = commonBytes(g.members[i].prompt, a.leader)
	}
	slices.SortFunc(g.members, func(x, y member[T]) int {
		if x.shared != y.shared {
			return y.shared - x.shared
		}
		return cmp.Or(bytes.Compare(x.prompt[x.shared:], y.prompt[y.shared:]), x.number-y.number)
	})
	a.ready = g.members
	a.leader = nil
}

// commonBytes is the length of the longest prefix of both a and b.
func commonBytes(a, b []byte) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}

// shift removes the first element of a list, and lets the garbage collector have it.
func shift[T any](list *[]T) T {
	first := (*list)[0]
	clear((*list)[:1])
	*list = (*list)[1:]
	return first
}
