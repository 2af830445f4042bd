// Package jsonline reads a stream line by line within a limit, and walks the JSON of a line without allocating.
package jsonline

import (
	"bufio"
	"bytes"
	"errors"
	"io"
)

// BufferSize is how much a Reader reads at a time.
const BufferSize = 256 << 10

// Line is one line of a file. Its text is valid until the next is read.
type Line struct {
	Text    []byte // without the line ending; only the beginning, if TooLong
	Number  int64  // from 1
	Offset  int64
	TooLong bool
	Ended   bool // by a line ending rather than by the end of the file
}

// Blank says that the line has no text.
func (l Line) Blank() bool { return len(l.Text) == 0 && !l.TooLong }

// Reader splits a stream at LF or CRLF, holding at most limit bytes of a line.
type Reader struct {
	r      *bufio.Reader
	limit  int
	joined []byte // a line that is longer than r's buffer
	number int64
	offset int64
}

// NewReader cuts a line that is longer than limit, and marks it TooLong.
func NewReader(r io.Reader, limit int) *Reader {
	return &Reader{r: bufio.NewReaderSize(r, BufferSize), limit: limit}
}

// Next returns the next line, or io.EOF.
func (r *Reader) Next() (Line, error) {
	l := Line{Number: r.number + 1, Offset: r.offset}
	text, err := r.r.ReadSlice('\n')
	size := int64(len(text))
	if errors.Is(err, bufio.ErrBufferFull) {
		r.joined = append(r.joined[:0], text...)
		for errors.Is(err, bufio.ErrBufferFull) {
			text, err = r.r.ReadSlice('\n')
			size += int64(len(text))
			if len(r.joined) <= r.limit+len("\r\n") {
				r.joined = append(r.joined, text...)
			}
		}
		text = r.joined
	}
	if err != nil && (size == 0 || !errors.Is(err, io.EOF)) {
		return Line{}, err
	}
	r.number++
	r.offset += size
	l.Ended = err == nil
	l.Text = bytes.TrimSuffix(bytes.TrimSuffix(text, []byte("\n")), []byte("\r"))
	l.TooLong = len(l.Text) > r.limit
	if l.TooLong {
		l.Text = l.Text[:r.limit]
	}
	return l, nil
}
