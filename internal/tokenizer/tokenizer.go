// Package tokenizer turns text into token ids and back, with the results of
// Hugging Face's tokenizers library, for byte-level BPE, SentencePiece BPE and
// WordPiece.
//
// Text passes through the stages of tokenizer.json: added tokens, normalizer,
// pre-tokenizer, model and post-processor. That file defines the stages, and
// tokenizer_config.json contributes added and special tokens only. This is what
// Transformers' PreTrainedTokenizerFast does. Transformers 5's AutoTokenizer may
// instead substitute the stages of the class that the config names, which for
// SmolLM2 loses the digit splitting that its tokenizer.json asks for.
//
// Load refuses, by name, any component it cannot reproduce. Encode fails on
// text that is not UTF-8. Decoding never fails.
package tokenizer

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"unicode/utf8"
)

// A Tokenizer is safe for concurrent use.
type Tokenizer struct {
	raw        addedMatcher // added tokens that are found before normalizing
	normalizer normalizer
	normalized addedMatcher // added tokens that are found after it
	splitters  []splitter
	model      model
	post       postProcessor
	decoding   *decoding
	bound      bound

	truncatesLeft bool
}

// A model turns one pre-tokenized word into ids. It is safe for concurrent use.
type model interface {
	appendIDs(ids []int32, word string) []int32
	// coverage tells how much of a word one id can stand for.
	coverage() bound
}

// A piece is a non-empty part of the input on its way to the model.
type piece struct {
	text  string
	first bool // nothing precedes it in the input
}

func (p piece) slice(start, end int) piece {
	return piece{p.text[start:end], p.first && start == 0}
}

// A sink takes the pieces of one input, in order.
type sink func(piece) error

// Encode returns the ids of text. With addSpecial it applies the post-processor,
// which is what adds a BOS token. The text of a special token becomes that token
// either way. Time is O(n log n) in the longest word and otherwise linear, unless
// the file brings a split pattern of its own that backtracks.
func (t *Tokenizer) Encode(text string, addSpecial bool) ([]int32, error) {
	if addSpecial {
		return t.encode(text, t.post, math.MaxInt)
	}
	return t.encode(text, postProcessor{}, math.MaxInt)
}

// EncodeTruncated returns at most limit ids, with all those that the post-processor
// adds, as Transformers does for truncation=True. It drops the end of the text,
// unless the tokenizer's files say to drop the start.
func (t *Tokenizer) EncodeTruncated(text string, limit int) ([]int32, error) {
	added := len(t.post.before) + len(t.post.after)
	if limit <= added {
		return nil, fmt.Errorf("a limit of %d tokens leaves no room beside the %d special ones; raise it", limit, added)
	}
	return t.encode(text, t.post, limit)
}

// errEnough stops the stages once the rest of a text would be dropped.
var errEnough = errors.New("enough tokens")

func (t *Tokenizer) encode(text string, post postProcessor, limit int) ([]int32, error) {
	if !utf8.ValidString(text) {
		return nil, errors.New("text is not valid UTF-8; convert it before tokenizing")
	}
	room := limit - len(post.after)
	ids := append(make([]int32, 0, min(limit, len(text)/4+4)), post.before...)
	token := func(id int32) { ids = append(ids, id) }
	words := chain(t.splitters, func(word piece) error {
		if ids = t.model.appendIDs(ids, word.text); len(ids) >= room && !t.truncatesLeft {
			return errEnough
		}
		return nil
	})
	err := t.raw.split(piece{text, true}, token, func(p piece) error {
		p.text = t.normalizer.apply(p.text)
		return t.normalized.split(p, token, words)
	})
	if err != nil && !errors.Is(err, errEnough) {
		return nil, err
	}
	if excess := len(ids) - room; excess > 0 && t.truncatesLeft {
		ids = slices.Delete(ids, len(post.before), len(post.before)+excess)
	}
	return append(ids[:min(len(ids), room)], post.after...), nil
}

// Size returns the highest id plus one.
func (t *Tokenizer) Size() int { return len(t.decoding.tokens) }

// TokenBytes returns the bytes that id stands for in the middle of a text, which
// may be part of a character, or nil if there is no such token. The caller must
// not modify them.
func (t *Tokenizer) TokenBytes(id int32) []byte {
	if tok := t.decoding.token(id); tok != nil {
		return t.decoding.bytes(tok)
	}
	return nil
}

// Special reports whether id is a special token, which decoding can skip.
func (t *Tokenizer) Special(id int32) bool {
	tok := t.decoding.token(id)
	return tok != nil && tok.special
}
