package batchfile

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"

	"github.com/zeebo/xxh3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/batchfile/internal/jsonline"
)

// bufferSize is how much is read or written at a time.
const bufferSize = jsonline.BufferSize

// A scan gives up on a file with more blank and bad lines than freeJunkLines, and than mostJunkRatio for each request.
const (
	freeJunkLines = 1_000_000
	mostJunkRatio = 10
)

// input is the file of requests. It is read from its start once to index it and
// again to hand requests out, so a compressed file needs no unpacked copy.
type input struct {
	name      string // for messages
	path      string
	anyObject bool
	maxBytes  int64 // once unpacked; 0 is no limit
	models    modelNames
	file      *os.File
	digest    uint64 // of the bytes that were indexed

	requestBytes int64 // of the valid lines that the scan has met, in any shard
}

func openInput(o Options) (*input, error) {
	in := &input{name: o.inputName(), path: cmp.Or(o.Spool.Input, o.Input), anyObject: o.AnyObject, models: modelNames{served: o.Models}}
	var err error
	if in.file, err = openPath(in.path, os.O_RDONLY); err != nil {
		return nil, refuse("cannot read the input: %w", err)
	}
	return in, nil
}

func (in *input) expectedForm() string {
	if in.anyObject {
		return "expected JSONL, one JSON object on each line"
	}
	return `expected JSONL, one request on each line, such as {"prompt":"Hello"} or ` +
		`{"custom_id":"a","method":"POST","url":"/v1/chat/completions","body":{...}}`
}

func fromStart(file *os.File) io.Reader { return io.NewSectionReader(file, 0, math.MaxInt64) }

// requestLines yields the non-blank lines of an input, as UTF-8.
type requestLines struct {
	lines  *jsonline.Reader
	parser envelope.Parser
}

func (in *input) lines(ctx context.Context, raw io.Reader) (*requestLines, error) {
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
	return &requestLines{lines: jsonline.NewReader(text, envelope.MaxLineBytes), parser: envelope.Parser{FromUTF16: utf16, AnyObject: in.anyObject}}, nil
}

func (r *requestLines) next() (jsonline.Line, error) {
	for {
		if l, err := r.nextOrBlank(); err != nil || !l.Blank() {
			return l, err
		}
	}
}

func (r *requestLines) nextOrBlank() (jsonline.Line, error) {
	l, err := r.lines.Next()
	// Joining files with cat leaves their BOMs at the starts of lines.
	l.Text = bytes.TrimSpace(bytes.TrimPrefix(l.Text, []byte("\ufeff")))
	return l, err
}

// scan adds an entry to x for each non-blank line of the shard, or refuses the whole file.
// It shows each of those lines to visit, which may be nil.
func (in *input) scan(ctx context.Context, r io.Reader, x *index, shard Shard, visit func(*envelope.Parser, jsonline.Line, envelope.Request) error) error {
	digest, raw := xxh3.New(), &rawReader{Reader: r}
	lines, err := in.lines(ctx, io.TeeReader(raw, digest))
	if err != nil {
		return cmp.Or(ctx.Err(), raw.err, in.damaged(err))
	}
	var form envelope.Form
	for {
		l, err := lines.nextOrBlank()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return cmp.Or(ctx.Err(), raw.err, in.damaged(err))
		}
		if l.Number >= math.MaxInt32 {
			return refuse("%s has more than %d lines; split it", in.name, math.MaxInt32-1)
		}
		if junk := int(l.Number) - 1 - form.Requests(); junk > max(freeJunkLines, mostJunkRatio*form.Requests()) {
			problem := fmt.Sprintf("has more than %d blank or bad lines, and only %d requests among them", junk-1, form.Requests())
			if form.Requests() == 0 && !form.Empty() {
				problem = form.Problem()
			}
			return refuse("%s %s; %s", in.name, problem, in.expectedForm())
		}
		if l.Blank() {
			continue
		}
		req := lines.parser.Parse(l)
		form.Observe(l, req)
		if req.Fault == nil {
			in.requestBytes += int64(len(l.Text))
		}
		otherModel := req.Fault == nil && in.models.observe(req.Model)
		if !shard.holds(req) {
			continue
		}
		e := entry{request: req.Hash, line: uint32(l.Number), otherModel: otherModel}
		if req.Fault != nil || !x.addUnique(req.ID, e) {
			e.state = rejected
			x.add(e)
		}
		if visit != nil {
			if err := visit(&lines.parser, l, req); err != nil {
				return err
			}
		}
	}
	if raw.err != nil { // a Peek may have swallowed it
		return raw.err
	}
	in.digest = digest.Sum64()
	in.models.settle(x)
	if problem := form.Problem(); problem != "" {
		return refuse("%s %s; %s", in.name, problem, in.expectedForm())
	}
	return nil
}

func (in *input) damaged(err error) error {
	if errors.Is(err, ErrTooLarge) {
		return err
	}
	if errors.Is(err, errGzipBomb) {
		return refuse("%s is a gzip file that unpacks to more than %d MiB, and to more than %d times its size, little of which is requests; %s",
			in.name, freeGzipBytes>>20, mostGzipRatio, in.expectedForm())
	}
	return refuse("%s is a truncated or damaged gzip file (%w); copy or compress it again", in.name, err)
}

// skipTo reads on to the line that was indexed as e.
func (in *input) skipTo(lines *requestLines, e *entry) (l jsonline.Line, err error) {
	for l.Number < int64(e.line) {
		if l, err = lines.next(); err != nil {
			return jsonline.Line{}, in.rereadFailure(err)
		}
	}
	if l.Number != int64(e.line) {
		return jsonline.Line{}, in.changed()
	}
	return l, nil
}

// reread also parses that line, which must be the same request.
func (in *input) reread(lines *requestLines, e *entry) (jsonline.Line, envelope.Request, error) {
	l, err := in.skipTo(lines, e)
	if err != nil {
		return jsonline.Line{}, envelope.Request{}, err
	}
	req := lines.parser.Parse(l)
	if e.otherModel {
		req.Hash = forOtherModel(req.Hash)
	}
	if req.Hash != e.request {
		return jsonline.Line{}, envelope.Request{}, in.changed()
	}
	return l, req, nil
}

func (in *input) rereadFailure(err error) error {
	if _, ok := errors.AsType[*fs.PathError](err); ok {
		return fmt.Errorf("read the input: %w", err)
	}
	if errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return in.changed() // it ends early or no longer unpacks
}

// verify fails if the input's path now leads to other bytes than were indexed. An
// input that was deleted contradicts nothing.
func (in *input) verify(ctx context.Context) error {
	file, err := os.Open(in.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the input: %w", err)
	}
	defer func() { _ = file.Close() }()
	digest := xxh3.New()
	if _, err := io.CopyBuffer(digest, contextReader{ctx, file}, make([]byte, bufferSize)); err != nil {
		return in.rereadFailure(err)
	}
	if digest.Sum64() != in.digest {
		return in.changed()
	}
	return nil
}

func (in *input) changed() error {
	return fmt.Errorf("%w: %s", ErrInputChanged, in.path)
}
