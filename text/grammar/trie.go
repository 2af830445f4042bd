package grammar

import (
	"bytes"
	"slices"
	"unicode/utf8"
)

type token struct {
	text []byte
	id   int32
}

// A trie lists its nodes in preorder. Tokens with equal bytes are sibling nodes.
type trie struct {
	nodes    []trieNode
	ids      []int32 // of the tokens, in that order
	branches []branch
}

type trieNode struct {
	id     int32 // of the token that ends here, or -1
	end    int32 // the index after its descendants
	branch int32 // that describes them, or -1
	depth  int32
	label  byte
}

// A branch describes the tokens below a node, so that a walk can allow them without a visit.
type branch struct {
	run            // the least that holds what is left of each
	first, end int // in ids
}

// prefixesOf returns the tokens that text starts with, and the number of nodes that it looked at.
func (t *trie) prefixesOf(text string) (ids []int32, visited int) {
	for i := 0; i < len(t.nodes); visited++ {
		node := &t.nodes[i]
		if int(node.depth) >= len(text) || node.label != text[node.depth] {
			i = int(node.end)
			continue
		}
		if node.id >= 0 {
			ids = append(ids, node.id)
		}
		i++
	}
	return ids, visited
}

// fewestInBranch is the number of nodes that are quicker to test together than to visit.
const fewestInBranch = 8

// newTrie gives the trie branches if its tokens are plain.
func newTrie(tokens []token, plain bool) trie {
	slices.SortFunc(tokens, func(a, b token) int { return bytes.Compare(a.text, b.text) })
	type unfinished struct {
		node int
		branch
	}
	t := trie{nodes: make([]trieNode, 0, 3*len(tokens)), ids: make([]int32, 0, len(tokens))}
	var open []unfinished // the nodes of the token before
	closeTo := func(depth int) {
		for i := len(open) - 1; i >= depth; i-- {
			node, below := &t.nodes[open[i].node], open[i].branch
			node.end, below.end = int32(len(t.nodes)), len(t.ids)
			// Any state holds the empty run, which says nothing of the bytes that finish a character.
			if plain && below.length > 0 && len(t.nodes)-open[i].node > fewestInBranch {
				node.branch, t.branches = int32(len(t.branches)), append(t.branches, below)
			}
			if utf8.RuneStart(node.label) {
				below.letters.add(node.label)
				below.length++
			}
			if i > 0 {
				open[i-1].widen(&below.run)
			}
		}
		open = open[:depth]
	}
	for _, tok := range tokens {
		shared := 0
		for shared < min(len(open), len(tok.text)-1) && t.nodes[open[shared].node].label == tok.text[shared] {
			shared++
		}
		closeTo(shared)
		for _, b := range tok.text[shared:] {
			open = append(open, unfinished{len(t.nodes), branch{first: len(t.ids)}})
			t.nodes = append(t.nodes, trieNode{id: -1, branch: -1, depth: int32(len(open) - 1), label: b})
		}
		t.nodes[len(t.nodes)-1].id, t.ids = tok.id, append(t.ids, tok.id)
	}
	closeTo(0)
	return t
}
