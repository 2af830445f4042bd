package batchfile

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"io"
)

const bufferSize = 256 << 10

// line is one line of a file. Its text is valid until the next is read.
type line struct {
	text    []byte // without the line ending; only the beginning, if tooLong
	number  int64  // from 1
	offset  int64
	tooLong bool
	ended   bool // by a line ending rather than by the end of the file
}

func (l line) blank() bool { return len(l.text) == 0 && !l.tooLong }

// lineReader splits a stream at LF or CRLF, holding at most limit bytes of a line.
type lineReader struct {
	r      *bufio.Reader
	limit  int
	joined []byte // a line that is longer than r's buffer
	number int64
	offset int64
}

func newLineReader(r io.Reader, limit int) *lineReader {
	return &lineReader{r: bufio.NewReaderSize(r, bufferSize), limit: limit}
}

// next returns the next line, or io.EOF.
func (r *lineReader) next() (line, error) {
	l := line{number: r.number + 1, offset: r.offset}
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
		return line{}, err
	}
	r.number++
	r.offset += size
	l.ended = err == nil
	l.text = bytes.TrimSuffix(bytes.TrimSuffix(text, []byte("\n")), []byte("\r"))
	if l.tooLong = len(l.text) > r.limit; l.tooLong {
		l.text = l.text[:r.limit]
	}
	return l, nil
}

// contextReader ends a long read soon after ctx does.
type contextReader struct {
	ctx context.Context //nolint:containedctx // io.Reader has no other way to take one
	r   io.Reader
}

func (c contextReader) Read(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	return c.r.Read(p)
}
