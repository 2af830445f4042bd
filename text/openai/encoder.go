package openai

import (
	"bytes"
	"errors"
	"math"
	"strconv"

	"github.com/go-json-experiment/json/jsontext"
)

var errNotFinite = errors.New("a logprob is not finite; try --dtype float32, and check the weights")

// encoder spells JSON on one line. Every token of a job passes through one, on a
// single goroutine, where reflection would take twice as long.
type encoder struct {
	buf []byte
	err error
}

func (e *encoder) raw(text string) *encoder {
	e.buf = append(e.buf, text...)
	return e
}

func (e *encoder) integer(n int) *encoder {
	e.buf = strconv.AppendInt(e.buf, int64(n), 10)
	return e
}

func (e *encoder) float(v float32) *encoder {
	if math.IsInf(float64(v), 0) || math.IsNaN(float64(v)) {
		e.err = errNotFinite
	}
	e.buf = jsontext.AppendFloat(e.buf, float64(v), 32)
	return e
}

func (e *encoder) float64(v float64) *encoder {
	e.buf = jsontext.AppendFloat(e.buf, v, 64)
	return e
}

// lineBreaks are the characters that JSON need not escape, and at which Python's splitlines would cut the line.
var lineBreaks = [...]struct{ raw, escaped string }{{"\u0085", `\u0085`}, {"\u2028", `\u2028`}, {"\u2029", `\u2029`}}

// text writes a string, with lineBreaks escaped.
func (e *encoder) text(s []byte) *encoder {
	start := len(e.buf)
	e.buf, _ = jsontext.AppendQuote(e.buf, s) // invalid UTF-8 becomes U+FFFD
	if bytes.IndexByte(s, "\u0085"[0]) >= 0 || bytes.IndexByte(s, "\u2028"[0]) >= 0 {
		for _, b := range lineBreaks {
			if quoted := e.buf[start:]; bytes.Contains(quoted, []byte(b.raw)) {
				e.buf = append(e.buf[:start], bytes.ReplaceAll(quoted, []byte(b.raw), []byte(b.escaped))...)
			}
		}
	}
	return e
}

// list writes an array, in which item writes each element.
func list[T any](e *encoder, items []T, item func(*T)) {
	e.raw("[")
	for i := range items {
		if i > 0 {
			e.raw(",")
		}
		item(&items[i])
	}
	e.raw("]")
}
