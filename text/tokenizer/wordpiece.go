package tokenizer

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// wordPiece is BERT's model: it takes the longest token at each point of a word.
type wordPiece struct {
	vocab    *vocabulary
	inner    map[string]int32 // the tokens that continue a word, without their prefix
	unknown  int32            // stands for a whole word that cannot be spelled
	maxChars int              // in a word that is not unknown
	hidden   func(int32) bool // the tokens that no text may spell
}

func parseWordPiece(fields map[string]gjson.Result, vocab *vocabulary) (*wordPiece, error) {
	name := fields["unk_token"].Str
	m := &wordPiece{
		vocab: vocab, inner: map[string]int32{}, unknown: vocab.id(name), hidden: hideNothing,
		maxChars: int(fields["max_input_chars_per_word"].Int()),
	}
	if m.unknown == none {
		return nil, fmt.Errorf("unk_token %q is not in the vocabulary; add it", name)
	}
	if m.maxChars <= 0 {
		return nil, unsupported("WordPiece max_input_chars_per_word", fields["max_input_chars_per_word"].Raw, "a positive one")
	}
	prefix := fields["continuing_subword_prefix"].Str
	for name, id := range vocab.ids {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			m.inner[rest] = id
		}
	}
	return m, nil
}

func (m *wordPiece) appendIDs(ids []int32, word string) ([]int32, error) {
	if len(word) > m.maxChars && utf8.RuneCountInString(word) > m.maxChars {
		return append(ids, m.unknown), nil
	}
	start := len(ids)
	for tokens := m.vocab.ids; word != ""; tokens = m.inner {
		id, size := m.longestPrefix(tokens, word[:min(len(word), m.vocab.longest)])
		if size == 0 {
			return append(ids[:start], m.unknown), nil
		}
		ids, word = append(ids, id), word[size:]
	}
	return ids, nil
}

// longestPrefix never cuts a character, as no token ends in part of one.
func (m *wordPiece) longestPrefix(tokens map[string]int32, text string) (id int32, size int) {
	for size = len(text); size > 0; size-- {
		if id, ok := tokens[text[:size]]; ok && !m.hidden(id) {
			return id, size
		}
	}
	return none, 0
}

// coverage has no limit, since a word of any length can be one unknown token.
func (m *wordPiece) coverage() bound { return bound{} }

func (m *wordPiece) unknownID() int32 { return m.unknown }

func (m *wordPiece) without(hidden func(int32) bool) model {
	plain := *m
	plain.hidden = hidden
	return &plain
}
