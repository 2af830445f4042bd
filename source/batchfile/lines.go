package batchfile

import (
	"bufio"
	"bytes"
	"context"
	"io"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"lockstep/runner"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
)

// lineSource is one pass over the requests of a file, or over Rows. parse and subtask take the line that was read last.
type lineSource interface {
	next() (jsonline.Line, error)
	parse(jsonline.Line) envelope.Request
	subtask(jsonline.Line, envelope.Request) runner.Subtask
	Close()
}

// requestLines gives the requests of a lineSource the job's Params.
type requestLines struct {
	lineSource
	params Params
	lacked paramSet // by the line that was parsed last
}

func (r *requestLines) parse(l jsonline.Line) envelope.Request {
	req := r.lineSource.parse(l)
	if r.lacked = (paramSet{}); req.Fault != nil || len(r.params.members) == 0 {
		return req
	}
	if _, fromRows := r.lineSource.(*rowLines); fromRows {
		r.lacked = r.params.all
	} else {
		r.lacked = r.params.lackedBy(l.Text)
	}
	if r.lacked.hash != 0 {
		req.Hash = envelope.Mix(req.Hash, r.lacked.hash)
	}
	return req
}

func (r *requestLines) subtask(l jsonline.Line, req envelope.Request) runner.Subtask {
	s := r.lineSource.subtask(l, req)
	s.Payload = r.lacked.addTo(s.Payload)
	return s
}

// fileLines yields the non-blank lines of a file, as UTF-8.
type fileLines struct {
	lines  *jsonline.Reader
	parser envelope.Parser
}

func (in *input) readFile(ctx context.Context, raw io.Reader) (*fileLines, error) {
	r := bufio.NewReaderSize(contextReader{ctx, raw}, bufferSize)
	if magic, _ := r.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := newUnpacker(r, &in.requestBytes)
		if err != nil {
			return nil, err
		}
		r = bufio.NewReaderSize(contextReader{ctx, unzipped}, bufferSize)
	}
	bom, _ := r.Peek(2)
	var unpacked io.Reader = r
	if in.maxBytes > 0 {
		unpacked = &cappedReader{countedReader{r: r}, in.maxBytes}
	}
	utf16 := string(bom) == "\xff\xfe" || string(bom) == "\xfe\xff"
	// UTF-8 passes through untouched, so that the parser sees any invalid bytes.
	text, err := jsonline.WithLineFeeds(transform.NewReader(unpacked, unicode.BOMOverride(transform.Nop)), envelope.MaxLineBytes)
	if err != nil {
		return nil, err
	}
	return &fileLines{lines: jsonline.NewReader(text, envelope.MaxLineBytes), parser: envelope.Parser{FromUTF16: utf16, AnyObject: in.anyObject}}, nil
}

func (r *fileLines) next() (jsonline.Line, error) {
	for {
		if l, err := r.nextOrBlank(); err != nil || !l.Blank() {
			return l, err
		}
	}
}

func (r *fileLines) nextOrBlank() (jsonline.Line, error) {
	l, err := r.lines.Next()
	// Joining files with cat leaves their BOMs at the starts of lines.
	l.Text = bytes.TrimSpace(bytes.TrimPrefix(l.Text, []byte("\ufeff")))
	return l, err
}

func (r *fileLines) parse(l jsonline.Line) envelope.Request { return r.parser.Parse(l) }

func (r *fileLines) subtask(l jsonline.Line, req envelope.Request) runner.Subtask {
	return r.parser.Subtask(l, req)
}

func (*fileLines) Close() {}
