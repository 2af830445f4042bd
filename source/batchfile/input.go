package batchfile

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"

	"github.com/zeebo/xxh3"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
	"lockstep/text/openai"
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
	params    Params
	limit     int             // of lines that are not blank; 0 is none
	rows      Rows            // if set, there is no file
	faulty    map[uint64]bool // the hashes of the ids of those rows that have a fault
	file      *os.File
	digest    uint64 // of the bytes that were indexed
	digested  int64  // how many those are

	requestBytes int64 // of the valid lines that the scan has met, in any shard
}

func openInput(o Options) (*input, error) {
	in := &input{name: o.inputName(), path: cmp.Or(o.Spool.Input, o.Input), anyObject: o.AnyObject, models: modelNames{served: o.Models}}
	if in.params, in.limit, in.rows = o.Params, o.Limit, o.Rows; in.rows != nil {
		return in, nil
	}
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

// lines starts a pass over the requests. The caller closes it.
func (in *input) lines(ctx context.Context) (*requestLines, error) {
	if in.rows != nil {
		return in.readRows(ctx), nil
	}
	lines, err := in.readFile(ctx, fromStart(in.file))
	if err != nil {
		return nil, in.rereadFailure(err)
	}
	return &requestLines{lineSource: lines, params: in.params}, nil
}

func (in *input) close() {
	if in.file != nil {
		_ = in.file.Close() // it was only read
	}
}

// visitor sees a line that a scan has just indexed.
type visitor func(*requestLines, jsonline.Line, envelope.Request) error

// scan adds an entry to x for each non-blank line of the shard, or refuses the whole file.
// It shows each of those lines to visit, which may be nil.
func (in *input) scan(ctx context.Context, r io.Reader, x *index, shard Shard, visit visitor) error {
	if in.rows != nil {
		return in.scanRows(ctx, x, shard, visit)
	}
	digest, raw := xxh3.New(), &rawReader{Reader: r}
	file, err := in.readFile(ctx, io.TeeReader(raw, digest))
	if err != nil {
		return cmp.Or(ctx.Err(), raw.err, in.damaged(err))
	}
	lines := &requestLines{lineSource: file, params: in.params}
	var form envelope.Form
	for seen := 0; in.limit == 0 || seen < in.limit; {
		l, err := file.nextOrBlank()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return cmp.Or(ctx.Err(), raw.err, in.damaged(err))
		}
		if err := in.checkNumber(l); err != nil {
			return err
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
		seen++
		req := lines.parse(l)
		form.Observe(l, req)
		if req.Fault == nil {
			in.requestBytes += int64(len(l.Text))
		}
		if err := in.enter(lines, l, req, x, shard, visit); err != nil {
			return err
		}
	}
	if raw.err != nil { // a Peek may have swallowed it
		return raw.err
	}
	in.digest, in.digested = digest.Sum64(), raw.bytes
	in.models.settle(x)
	if problem := form.Problem(); problem != "" {
		return refuse("%s %s; %s", in.name, problem, in.expectedForm())
	}
	return nil
}

func (in *input) checkNumber(l jsonline.Line) error {
	if l.Number >= math.MaxInt32 {
		return refuse("%s has more than %d lines; split it", in.name, math.MaxInt32-1)
	}
	return nil
}

// enter adds a line to x, if it is of the shard.
func (in *input) enter(lines *requestLines, l jsonline.Line, req envelope.Request, x *index, shard Shard, visit visitor) error {
	otherModel := req.Fault == nil && in.models.observe(req.Model)
	if !shard.holds(req) {
		return nil
	}
	e := entry{request: req.Hash, line: uint32(l.Number), otherModel: otherModel, limited: lines.lacked.limited}
	if req.Fault != nil || !x.addUnique(req.ID, e) {
		e.state = rejected
		x.add(e)
	}
	if visit == nil {
		return nil
	}
	return visit(lines, l, req)
}

// duplicate is the fault of a later line under id, or nil if no entry of x has it.
func (in *input) duplicate(x *index, id []byte) *runner.Failure {
	first := x.find(id)
	switch {
	case first == nil:
		return nil
	case in.rows != nil:
		return openai.Refuse(codeDuplicateID, "", "row %d already has the id %s", first.line, excerpt.Quote(id))
	}
	return openai.Refuse(codeDuplicateID, "custom_id", "duplicate custom_id %s: line %d already uses it", excerpt.Quote(id), first.line)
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
	req := lines.parse(l)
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
	if in.rows != nil && !errors.Is(err, io.EOF) || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return in.changed() // it ends early or no longer unpacks
}

// verify fails if the input's path now leads to other bytes than were indexed. An
// input that was deleted contradicts nothing.
func (in *input) verify(ctx context.Context) error {
	if in.rows != nil {
		return in.rows.Verify(ctx)
	}
	file, err := os.Open(in.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("read the input: %w", err)
	}
	defer func() { _ = file.Close() }()
	digest, indexed := xxh3.New(), io.Reader(file)
	if in.limit > 0 {
		indexed = io.LimitReader(file, in.digested)
	}
	if _, err := io.CopyBuffer(digest, contextReader{ctx, indexed}, make([]byte, bufferSize)); err != nil {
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
