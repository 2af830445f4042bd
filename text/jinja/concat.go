package jinja

import (
	"strings"
	"unsafe"
)

// Some templates gather the whole conversation with "set ns.all = ns.all + more".
// Copying it for each message would take quadratic time and memory. So a long
// string or list that was made lately is extended in place, which leaves the
// shorter value as it was.

// recent holds the last few values that were extended, the latest first.
type recent[T any] [4]*T

// find returns the value that matches, or else a new one in place of the oldest.
func (values *recent[T]) find(matches func(*T) bool) (v *T, found bool) {
	i := 0
	for ; i < len(values)-1; i++ {
		if values[i] != nil && matches(values[i]) {
			break
		}
	}
	v = values[i]
	if found = v != nil && matches(v); !found {
		v = new(T)
	}
	copy(values[1:], values[:i])
	values[0] = v
	return v, found
}

func (r *renderer) concat(a, b string) string {
	const long = 1024
	r.spend(2)
	if len(a) < long {
		r.allocate(1, len(a)+len(b))
		return a + b
	}
	text, found := r.recentStrings.find(func(text *strings.Builder) bool {
		return text.Len() == len(a) && unsafe.StringData(text.String()) == unsafe.StringData(a)
	})
	r.allocate(1, len(b))
	if !found {
		r.allocate(1, len(a))
		text.Grow(len(a) + len(b))
		text.WriteString(a)
	}
	text.WriteString(b)
	return text.String()
}

func (r *renderer) concatItems(a, b []Value) []Value {
	const long = 32
	if len(a) < long {
		return append(append(r.newList(len(a)+len(b)), a...), b...)
	}
	list, found := r.recentLists.find(func(list *[]Value) bool { return len(*list) == len(a) && &(*list)[0] == &a[0] })
	if !found {
		*list = append(r.newList(len(a)), a...)
	}
	r.allocate(len(b), itemBytes)
	r.spend(stepsPerObject + len(b))
	*list = append(*list, b...)
	return *list
}
