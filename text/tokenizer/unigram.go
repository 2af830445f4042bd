package tokenizer

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// unigram is SentencePiece's unigram model: of all ways to spell a word, it takes the one whose scores sum highest.
type unigram struct {
	vocab        *vocabulary
	trie         trie
	scores       []float64 // by id
	unknown      int32     // or none, which makes an unknown character an error
	unknownScore float64
	byteIDs      []int32          // each byte's <0xNN> token, or none; nil without byte_fallback
	hidden       func(int32) bool // the tokens that no text may spell
}

// An unknown character scores this much below the rarest token.
const unknownPenalty = 10

// parseScoredVocabulary reads a Unigram model's list of [token, score]. Of tokens with one spelling, the last counts.
func parseScoredVocabulary(list gjson.Result) (*vocabulary, []float64, error) {
	if !list.IsArray() {
		return nil, nil, errors.New("the Unigram vocabulary is not a list; download the file again")
	}
	v := &vocabulary{}
	var scores []float64
	for _, entry := range list.ForEach {
		var name, score gjson.Result
		for _, field := range entry.ForEach {
			name, score = score, field
		}
		if name.Type != gjson.String || score.Type != gjson.Number || math.IsInf(score.Num, 0) {
			return nil, nil, fmt.Errorf("entry %d of the Unigram vocabulary is not a token and its score; download the file again", len(scores))
		}
		if len(scores) == maxTokens {
			return nil, nil, fmt.Errorf("the Unigram vocabulary has more than %d tokens; download the file again", maxTokens)
		}
		v.names, scores = append(v.names, name.Str), append(scores, score.Num)
		v.longest = max(v.longest, len(name.Str))
	}
	if len(scores) == 0 {
		return nil, nil, errors.New("the Unigram vocabulary is empty; download the file again")
	}
	v.ids = make(map[string]int32, len(v.names))
	for id, name := range v.names {
		v.ids[name] = int32(id)
	}
	v.count = len(v.names)
	return v, scores, nil
}

func parseUnigram(fields map[string]gjson.Result, vocab *vocabulary, scores []float64) (*unigram, error) {
	m := &unigram{
		vocab: vocab, trie: newTrie(vocab.ids), scores: scores,
		unknown: none, unknownScore: slices.Min(scores) - unknownPenalty, hidden: hideNothing,
	}
	if value := fields["unk_id"]; value.Type != gjson.Null {
		var ok bool
		if m.unknown, ok = parseID(value, len(scores)); !ok {
			return nil, fmt.Errorf("unk_id is %s; it must be below %d", value.Raw, len(scores))
		}
	}
	if fields["byte_fallback"].Bool() {
		for b := range 256 {
			m.byteIDs = append(m.byteIDs, vocab.id(fmt.Sprintf("<0x%02X>", b)))
		}
	}
	return m, nil
}

// A latticeNode is the best spelling of a word up to some byte.
type latticeNode struct {
	score float64
	id    int32 // of its last token
	size  int32 // of that token in bytes; 0 while there is no spelling
}

// A lattice has a node for each byte of a run, which is a part of a word that no token reaches out of.
type lattice struct {
	nodes []latticeNode
	path  []latticeNode
}

var lattices = sync.Pool{New: func() any { return new(lattice) }}

// offer proposes a token at start. Of equal spellings the first stays.
func (l *lattice) offer(start, size int, id int32, score float64) {
	for len(l.nodes) <= start+size {
		l.nodes = append(l.nodes, latticeNode{})
	}
	score += l.nodes[start].score
	if end := &l.nodes[start+size]; end.size == 0 || score > end.score {
		*end = latticeNode{score, id, int32(size)}
	}
}

// appendIDs works run by run, so its memory does not grow with the word.
func (m *unigram) appendIDs(ids []int32, word string) ([]int32, error) {
	l := lattices.Get().(*lattice)
	defer lattices.Put(l)
	score := 0.0 // carried between runs, since its rounding decides ties
	done := 0    // from here to at, the word is unknown characters, which are fused
	for at := 0; at < len(word); {
		l.nodes = append(l.nodes[:0], latticeNode{score: score})
		if err := m.fillRun(l, word[at:]); err != nil {
			return nil, err
		}
		score, l.path = l.nodes[len(l.nodes)-1].score, l.path[:0]
		for end := len(l.nodes) - 1; end > 0; end -= int(l.nodes[end].size) {
			l.path = append(l.path, l.nodes[end])
		}
		for _, token := range slices.Backward(l.path) {
			end := at + int(token.size)
			if token.id != m.unknown {
				ids = append(m.appendUnknown(ids, word[done:at]), token.id)
				done = end
			}
			at = end
		}
	}
	return m.appendUnknown(ids, word[done:]), nil
}

// fillRun is the Viterbi search over the first run of text.
func (m *unigram) fillRun(l *lattice, text string) error {
	for start := 0; start == 0 || start < len(l.nodes)-1; {
		if start > maxRun {
			return errLongRun
		}
		_, charSize := utf8.DecodeRuneInString(text[start:])
		known := false
		for node, end := int32(0), start; end < len(text); {
			if node = m.trie.child(node, text[end]); node == none {
				break
			}
			end++
			if id := m.trie.nodes[node].id; id != none && !m.hidden(id) {
				l.offer(start, end-start, id, m.scores[id])
				known = known || end-start == charSize
			}
		}
		if !known {
			if m.unknown == none {
				return fmt.Errorf("the tokenizer has no token for %q, and no unk_id; remove the character", text[start:start+charSize])
			}
			l.offer(start, charSize, m.unknown, m.unknownScore)
		}
		start += charSize
	}
	return nil
}

// appendUnknown appends what stands for adjacent unknown characters, if there are any.
func (m *unigram) appendUnknown(ids []int32, text string) []int32 {
	if text == "" {
		return ids
	}
	if id := m.vocab.id(text); id != none && !m.hidden(id) {
		return append(ids, id)
	}
	start := len(ids)
	for i := range len(text) {
		if m.byteIDs == nil || m.byteIDs[text[i]] == none {
			return append(ids[:start], m.unknown)
		}
		ids = append(ids, m.byteIDs[text[i]])
	}
	return ids
}

// coverage has no limit, since any number of unknown characters can be one token.
func (m *unigram) coverage() bound { return bound{} }

func (m *unigram) unknownID() int32 { return m.unknown }

func (m *unigram) without(hidden func(int32) bool) model {
	plain := *m
	plain.hidden = hidden
	return &plain
}
