package tokenizer

import (
	"bytes"
	"slices"
	"strings"
)

// A trie finds the tokens that a text starts with. Node 0 is the root, and the
// children of a node lie together, up to the first child of the next node.
type trie struct {
	nodes  []trieNode // and one more, which ends the children of the last
	labels []byte     // by node, the byte that leads to it
}

type trieNode struct {
	firstChild int32
	id         int32 // or none
}

func newTrie(ids map[string]int32) trie {
	type entry struct {
		name string
		id   int32
	}
	entries := make([]entry, 0, len(ids))
	for name, id := range ids {
		entries = append(entries, entry{name, id})
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.name, b.name) })

	// A node is a span of the entries, which share their first depth bytes.
	type span struct{ start, end int }
	t := trie{labels: []byte{0}}
	level, below := []span{{0, len(entries)}}, []span(nil)
	for depth := 0; len(level) > 0; depth++ {
		for _, s := range level {
			node := trieNode{firstChild: int32(len(t.labels)), id: none}
			if s.start < s.end && len(entries[s.start].name) == depth {
				node.id = entries[s.start].id
				s.start++
			}
			t.nodes = append(t.nodes, node)
			for s.start < s.end {
				label, end := entries[s.start].name[depth], s.start+1
				for end < s.end && entries[end].name[depth] == label {
					end++
				}
				t.labels, below = append(t.labels, label), append(below, span{s.start, end})
				s.start = end
			}
		}
		level, below = below, level[:0]
	}
	t.nodes = append(t.nodes, trieNode{firstChild: int32(len(t.labels))})
	return t
}

// child returns the node that label leads to, or none.
func (t *trie) child(node int32, label byte) int32 {
	first := t.nodes[node].firstChild
	if i := bytes.IndexByte(t.labels[first:t.nodes[node+1].firstChild], label); i >= 0 {
		return first + int32(i)
	}
	return none
}
