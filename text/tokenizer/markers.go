package tokenizer

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

// Markers is a set of added tokens that a message's text must not turn into. It is safe for concurrent use.
type Markers struct {
	spelled    addedMatcher // finds them as they are written
	normalized addedMatcher // finds those that are looked for after the normalizer
	normalizer normalizer   // nil if there are none of those
}

// Markers returns the special tokens, and the other added tokens that occur in frame, which is what a chat
// template writes around messages. Some models, as DeepSeek's, do not call their turn markers special.
func (t *Tokenizer) Markers(frame string) *Markers {
	m := &Markers{spelled: newAddedMatcher(false), normalized: newAddedMatcher(false)}
	for i := range t.added {
		a := &t.added[i]
		// Whitespace and plain words are added tokens in some vocabularies, and mark nothing.
		framing := strings.ContainsAny(a.text, "<[|") && len(a.text) > 1 && strings.Contains(frame, a.text)
		if !a.special && !framing {
			continue
		}
		m.spelled.insert(a.text, a)
		if a.normalized {
			m.normalized.insert(a.pattern(t.normalizer), a)
			m.normalizer = t.normalizer
		}
	}
	return m
}

// Find returns the text of the first marker that text could turn into, or "".
func (m *Markers) Find(text string) string {
	a, _, _ := m.spelled.find(text, 0)
	if a == nil && m.normalizer != nil {
		a, _, _ = m.normalized.find(m.normalizer.apply(text), 0)
	}
	if a == nil {
		return ""
	}
	return a.text
}

// Break puts gap inside each marker in text, so that EncodeChat reads it as ordinary text.
// It fails on a marker of one character, and on one that only normalizing spells.
func (m *Markers) Break(text, gap string) (string, error) {
	var broken strings.Builder
	done := 0
	for {
		a, start, _ := m.spelled.find(text, done)
		if a == nil {
			break
		}
		_, size := utf8.DecodeRuneInString(text[start:])
		broken.WriteString(text[done : start+size])
		broken.WriteString(gap)
		done = start + size
	}
	text = broken.String() + text[done:]
	if marker := m.Find(text); marker != "" {
		return "", fmt.Errorf("the tokenizer cannot read %q as text", marker)
	}
	return text, nil
}

// EncodeChat is Encode for what a chat template wrote. It drops each gap, if that is not empty, once it has found the added tokens.
//
// It also adds no second space to a space that follows a special token, as an old SentencePiece
// tokenizer.json would. The makers' own tokenizers do not, and templates such as Mistral's count on that.
func (t *Tokenizer) EncodeChat(text, gap string, addSpecial bool) ([]int32, error) {
	if _, ok := t.model.(*unigram); ok { // whose pieces would spell a marker across its gap
		t = t.WithoutSpecialPieces()
	}
	return t.encode(text, encoding{post: t.postIf(addSpecial), limit: noLimit, chat: true, gap: gap})
}
