package openai

import (
	"bytes"
	"slices"
	"unicode/utf8"

	"lockstep/device"
)

func (w *response) chatLogprobs(tokens []Token) {
	open := func(s *device.Scored) {
		token := w.vocabulary.TokenBytes(s.Token)
		w.raw(`{"token":`).token(token).raw(`,"logprob":`).float(s.Logprob).raw(`,"bytes":`)
		list(&w.encoder, token, func(b *byte) { w.integer(int(*b)) })
	}
	w.raw(`{"content":`)
	list(&w.encoder, tokens, func(t *Token) {
		open(&t.Scored)
		w.raw(`,"top_logprobs":`)
		list(&w.encoder, t.Top, func(s *device.Scored) {
			open(s)
			w.raw("}")
		})
		w.raw("}")
	})
	w.raw("}")
}

func (w *response) completionLogprobs(tokens []Token) {
	w.raw(`{"tokens":`)
	list(&w.encoder, tokens, func(t *Token) { w.token(w.vocabulary.TokenBytes(t.Token)) })
	w.raw(`,"token_logprobs":`)
	w.scores(tokens, func(t *Token) { w.float(t.Logprob) })
	w.raw(`,"top_logprobs":`)
	var named [][]byte // two tokens may have one spelling
	w.scores(tokens, func(t *Token) {
		named = append(named[:0], w.vocabulary.TokenBytes(t.Token))
		w.raw("{").token(named[0]).raw(":").float(t.Logprob)
		for _, s := range t.top(w.Logprobs) {
			name := w.vocabulary.TokenBytes(s.Token)
			if !slices.ContainsFunc(named, func(other []byte) bool { return bytes.Equal(name, other) }) {
				w.raw(",").token(name).raw(":").float(s.Logprob)
				named = append(named, name)
			}
		}
		w.raw("}")
	})
	w.raw(`,"text_offset":`)
	list(&w.encoder, tokens, func(t *Token) { w.integer(t.Offset) })
	w.raw("}")
}

// promptLogprobs is vLLM's form. A token that is not among the alternatives has no rank.
func (w *response) promptLogprobs(tokens []Token) {
	member := func(s device.Scored, place int) {
		w.raw(`"`).integer(int(s.Token)).raw(`":{"logprob":`).float(s.Logprob).raw(`,"rank":`)
		if place < 0 {
			w.raw("null")
		} else {
			w.integer(place + 1)
		}
		w.raw(`,"decoded_token":`).token(w.vocabulary.TokenBytes(s.Token)).raw("}")
	}
	w.scores(tokens, func(t *Token) {
		top := t.top(w.PromptLogprobs)
		own := slices.IndexFunc(top, func(s device.Scored) bool { return s.Token == t.Token })
		w.raw("{")
		member(t.Scored, own)
		for place, s := range top {
			if place != own {
				w.raw(",")
				member(s, place)
			}
		}
		w.raw("}")
	})
}

// scores writes a list that has null for an unscored token.
func (e *encoder) scores(tokens []Token, score func(*Token)) {
	list(e, tokens, func(t *Token) {
		if t.Unscored {
			e.raw("null")
		} else {
			score(t)
		}
	})
}

func (t *Token) top(n int) []device.Scored { return t.Top[:min(n, len(t.Top))] }

// token writes one that holds part of a character as OpenAI does, so that such tokens stay distinct.
func (e *encoder) token(text []byte) *encoder {
	if utf8.Valid(text) {
		return e.text(text)
	}
	const digits = "0123456789abcdef"
	e.raw(`"bytes:`)
	for _, b := range text {
		e.buf = append(e.raw(`\\x`).buf, digits[b>>4], digits[b&15])
	}
	return e.raw(`"`)
}
