package jsonline

import (
	"bytes"
	"errors"
	"io"
	"regexp"
)

// returnBetweenObjects cannot occur inside a JSON value, where a CR is otherwise mere spacing.
var returnBetweenObjects = regexp.MustCompile(`\}[ \t]*\r[ \t\r]*\{`)

// JoinedByReturn says whether a line holds objects with only a CR between them.
func JoinedByReturn(text []byte) bool { return returnBetweenObjects.Match(text) }

// WithLineFeeds returns a text as it is, unless its first request ends with a CR alone. Then every CR ends a line.
// It looks no further than about limit bytes for the end of that request.
func WithLineFeeds(text io.Reader, limit int) (io.Reader, error) {
	var head bytes.Buffer
	for more := int64(4096); ; more *= 2 {
		_, err := io.CopyN(&head, text, more)
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, err
		}
		first, _, ended := bytes.Cut(head.Bytes(), []byte("\n"))
		if bytes.IndexByte(first, '\r') >= 0 && returnBetweenObjects.Match(first) {
			return &returnsReader{r: io.MultiReader(&head, text)}, nil
		}
		if ended || err != nil || head.Len() > limit {
			return io.MultiReader(&head, text), nil
		}
	}
}

// returnsReader turns CR and CRLF into LF.
type returnsReader struct {
	r    io.Reader
	last byte
}

func (r *returnsReader) Read(p []byte) (int, error) {
	n, err := r.r.Read(p)
	out := p[:0]
	for _, b := range p[:n] {
		if b == '\r' {
			out = append(out, '\n')
		} else if b != '\n' || r.last != '\r' {
			out = append(out, b)
		}
		r.last = b
	}
	return len(out), err
}
