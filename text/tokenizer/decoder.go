package tokenizer

import (
	"bytes"
	"unicode/utf8"
)

// A Decoder turns the ids of one text into UTF-8 as they arrive. What Append and
// then Flush yield, joined, is the tokenizers library's decode of those ids. It
// is not safe for concurrent use.
type Decoder struct {
	decoding    *decoding
	skipSpecial bool
	started     bool   // a token has been decoded, or the text continues another
	strip       int    // how many leading characters may still be cut
	held        []byte // bytes whose reading depends on what follows
}

// NewDecoder starts a text. With continuation it follows a prompt, so the leading
// space that SentencePiece would drop is kept.
func (t *Tokenizer) NewDecoder(skipSpecial, continuation bool) *Decoder {
	d := &Decoder{decoding: t.decoding, skipSpecial: skipSpecial, started: continuation}
	if !continuation {
		d.strip = t.decoding.stripCount
	}
	return d
}

// Append appends the text that id makes certain, which is valid UTF-8. An id
// that has no token adds nothing.
//
// A byte-level decoder holds back a partial character at most. SentencePiece
// holds back a whole run of <0xNN> tokens, newlines included, until another kind
// of token ends it, because one bad byte turns all of the run into U+FFFD.
func (d *Decoder) Append(dst []byte, id int32) []byte {
	t := d.decoding.token(id)
	if t == nil || t.special && d.skipSpecial {
		return dst
	}
	text := d.decoding.bytes(t)
	if !d.started {
		d.started = true
		if opening, ok := d.decoding.opening[id]; ok {
			text = opening
		}
	}
	switch {
	case d.decoding.byteLevel:
		d.held = append(d.held, text...)
		return d.releaseCharacters(dst)
	case t.fallback:
		d.held = append(d.held, text...)
		return dst
	}
	return d.emit(d.Flush(dst), text)
}

// Skipped returns the text of id if it is a special token that d skips, or else "".
func (d *Decoder) Skipped(id int32) string {
	if t := d.decoding.token(id); t != nil && t.special && d.skipSpecial {
		return string(d.decoding.bytes(t))
	}
	return ""
}

// HeldBefore returns how many characters d holds back that would come before the text of id.
func (d *Decoder) HeldBefore(id int32) int {
	if len(d.held) == 0 {
		return 0
	}
	ahead := *d
	if t := d.decoding.token(id); t != nil && t.end > t.start && !utf8.RuneStart(d.decoding.text[t.start]) {
		// id goes on with the last character.
		last := len(d.held) - 1
		for last > 0 && !utf8.RuneStart(d.held[last]) {
			last--
		}
		ahead.held = d.held[:last]
	}
	return utf8.RuneCount(ahead.Flush(nil))
}

// Flush ends the text and appends what was held back.
func (d *Decoder) Flush(dst []byte) []byte {
	held := d.held
	d.held = held[:0]
	switch {
	case utf8.Valid(held):
		return d.emit(dst, held)
	case d.decoding.byteLevel:
		return utf8.AppendRune(dst, utf8.RuneError)
	}
	return d.emit(dst, bytes.Repeat([]byte("\ufffd"), len(held)))
}

func (d *Decoder) emit(dst, text []byte) []byte {
	for d.strip > 0 && len(text) > 0 {
		var cut bool
		if text, cut = bytes.CutPrefix(text, []byte(d.decoding.stripChar)); cut {
			d.strip--
		} else {
			d.strip = 0
		}
	}
	return append(dst, text...)
}

// releaseCharacters appends all that is held but a trailing partial character.
// Like Rust and Python, and unlike Go, it gives a character that was cut short
// one U+FFFD however many of its bytes are there.
func (d *Decoder) releaseCharacters(dst []byte) []byte {
	rest := d.held
	for utf8.FullRune(rest) {
		r, size := utf8.DecodeRune(rest)
		if r == utf8.RuneError && size == 1 {
			for size < len(rest) && !utf8.FullRune(rest[:size+1]) {
				size++
			}
		}
		dst, rest = utf8.AppendRune(dst, r), rest[size:]
	}
	d.held = append(d.held[:0], rest...)
	return dst
}
