package tokenizer

import (
	"errors"
	"math"
	"slices"
	"strings"
	"unicode/utf8"
)

const noLimit = math.MaxInt

// encoding is how one text is to be encoded.
type encoding struct {
	post  postProcessor
	limit int // of ids, with those of post
	chat  bool
	gap   string // see EncodeChat
}

// An encoder takes one text through the stages.
type encoder struct {
	*Tokenizer
	options encoding
	ids     []int32
	room    int  // for ids, but for those that the post-processor puts last
	words   sink // the pre-tokenizer, and then the model
}

// errEnough stops the stages once the rest of a text would be dropped.
var errEnough = errors.New("enough tokens")

func (t *Tokenizer) newEncoder(options encoding, textBytes int) *encoder {
	e := &encoder{Tokenizer: t, options: options, room: options.limit - len(options.post.after)}
	e.ids = append(make([]int32, 0, min(options.limit, textBytes/4+4)), options.post.before...)
	e.words = chain(t.splitters, e.word)
	return e
}

func (t *Tokenizer) encode(text string, options encoding) ([]int32, error) {
	if !utf8.ValidString(text) {
		return nil, errors.New("text is not valid UTF-8; convert it before tokenizing")
	}
	e := t.newEncoder(options, len(text))
	if err := t.raw.split(piece{text: text, first: true}, e.token, e.between); err != nil && !errors.Is(err, errEnough) {
		return nil, err
	}
	ids, before := e.ids, len(options.post.before)
	if excess := len(ids) - e.room; excess > 0 && t.truncatesLeft {
		ids = slices.Delete(ids, before, before+excess)
	}
	return append(ids[:min(len(ids), e.room)], options.post.after...), nil
}

func (e *encoder) token(id int32, _ int) { e.ids = append(e.ids, id) }

// between takes the text between the added tokens that are found before normalizing.
func (e *encoder) between(p piece) error {
	normalizer := e.normalizer
	if e.options.chat && !p.first && p.text[0] == ' ' {
		normalizer = normalizer.withoutPrefix()
	}
	p.text = normalizer.apply(p.text)
	return e.normalized.split(p, e.token, e.plain)
}

// plain takes text in which no added token is left.
func (e *encoder) plain(p piece) error {
	if e.options.gap != "" {
		if p.text = strings.ReplaceAll(p.text, e.options.gap, ""); p.text == "" {
			return nil
		}
	}
	return e.words(p)
}

func (e *encoder) word(p piece) error {
	ids, err := e.model.appendIDs(e.ids, p.text)
	if err != nil {
		return err
	}
	if e.ids = ids; len(e.ids) >= e.room && !e.truncatesLeft {
		return errEnough
	}
	return nil
}
