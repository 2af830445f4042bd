// Package tokenizer turns text into token ids and back, with the results of
// Hugging Face's tokenizers library, for byte-level BPE, SentencePiece BPE,
// Unigram and WordPiece.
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

import "fmt"

// A Tokenizer is safe for concurrent use.
type Tokenizer struct {
	added      []addedToken
	raw        addedMatcher // added tokens that are found before normalizing
	normalizer normalizer
	normalized addedMatcher // added tokens that are found after it
	splitters  []splitter
	model      model
	post       postProcessor
	pair       pairTemplate
	decoding   *decoding
	bound      bound

	truncatesLeft bool
}

// A model turns one pre-tokenized word into ids. It is safe for concurrent use.
type model interface {
	appendIDs(ids []int32, word string) ([]int32, error)
	// coverage tells how much of a word one id can stand for.
	coverage() bound
	// unknownID is the token for what the vocabulary cannot spell, or none.
	unknownID() int32
	// without returns a model that spells no text with the hidden tokens.
	without(hidden func(id int32) bool) model
}

func hideNothing(int32) bool { return false }

// A piece is a non-empty part of the input on its way to the model.
type piece struct {
	text  string
	first bool // nothing precedes it in the input
	start int  // in the input; this holds only until the text is normalized
}

func (p piece) slice(start, end int) piece {
	return piece{p.text[start:end], p.first && start == 0, p.start + start}
}

// A sink takes the pieces of one input, in order.
type sink func(piece) error

// Encode returns the ids of text. With addSpecial it applies the post-processor,
// which is what adds a BOS token. The text of a special token becomes that token
// either way. Time is O(n log n) in the longest word, up to maxRun, and otherwise linear, unless
// the file brings a split pattern of its own that backtracks; that has maxSplitTime.
func (t *Tokenizer) Encode(text string, addSpecial bool) ([]int32, error) {
	return t.encode(text, encoding{post: t.postIf(addSpecial), limit: noLimit})
}

func (t *Tokenizer) postIf(addSpecial bool) postProcessor {
	if addSpecial {
		return t.post
	}
	return postProcessor{}
}

// EncodeTruncated returns at most limit ids, with all those that the post-processor
// adds, as Transformers does for truncation=True. It drops the end of the text,
// unless the tokenizer's files say to drop the start.
func (t *Tokenizer) EncodeTruncated(text string, limit int) ([]int32, error) {
	added := len(t.post.before) + len(t.post.after)
	if limit <= added {
		return nil, errNoRoom(limit, added)
	}
	return t.encode(text, encoding{post: t.post, limit: limit})
}

func errNoRoom(limit, added int) error {
	return fmt.Errorf("a limit of %d tokens leaves no room beside the %d special ones; raise it", limit, added)
}

// Plain returns a Tokenizer that reads the text of a special token as ordinary text, even where the
// model's vocabulary has that token. What it cannot spell is still the unknown token. It costs next to nothing.
func (t *Tokenizer) Plain() *Tokenizer {
	plain := t.WithoutSpecialPieces()
	plain.raw.splitSpecial, plain.normalized.splitSpecial = true, true
	return plain
}

// WithoutSpecialPieces returns a Tokenizer that finds special tokens only as added tokens, and never in its model's vocabulary.
func (t *Tokenizer) WithoutSpecialPieces() *Tokenizer {
	narrower := *t
	narrower.model = t.model.without(t.Special)
	return &narrower
}

// Spell decodes ids, special ones too.
func (t *Tokenizer) Spell(ids []int32) string {
	decoder := t.NewDecoder(false, false)
	var text []byte
	for _, id := range ids {
		text = decoder.Append(text, id)
	}
	return string(decoder.Flush(text))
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
