package batchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"lockstep/runner"
)

// Line is a non-blank line of an input. Its holder may keep it.
type Line struct {
	Number  int64           // from 1, counting blank lines
	ID      string          // empty if none could be read
	Payload []byte          // as Fetch would give it; nil with a Failure
	Failure *runner.Failure // why a run would fail it without running it
}

// Read shows visit each line of a stream, in order, as a run would read it from a file. name is
// the subject of its messages, such as "the upload". An error of visit ends it, and is returned as
// it is. permanent.ErrUsage, for a damaged stream or one that is not JSONL, comes only after all lines
// have been visited, so keep nothing for good before Read returns.
func Read(ctx context.Context, name string, r io.Reader, anyObject bool, visit func(Line) error) error {
	return ReadAtMost(ctx, name, r, anyObject, 0, visit)
}

// ReadAtMost is Read, but fails with ErrTooLarge as soon as the stream has unpacked to more than maxBytes. 0 is no limit.
func ReadAtMost(ctx context.Context, name string, r io.Reader, anyObject bool, maxBytes int64, visit func(Line) error) error {
	in := &input{name: name, anyObject: anyObject, maxBytes: maxBytes}
	return in.read(ctx, r, Shard{}, func(l Line, _ []byte) error { return visit(l) })
}

// read also gives visit the model that a good line names, if that is another than the job's.
func (in *input) read(ctx context.Context, r io.Reader, shard Shard, visit func(l Line, otherModel []byte) error) error {
	var x index
	return in.scan(ctx, r, &x, shard, func(p *parser, l line, req request) error {
		next, e := Line{Number: l.number, ID: string(req.id), Failure: req.fault}, x.at(x.len-1)
		switch {
		case req.fault != nil:
		case e.state == rejected:
			next.Failure = x.duplicate(req.id)
		default:
			next.Payload = p.subtask(l, req).Payload
		}
		if next.Failure == nil && e.otherModel {
			return visit(next, bytes.Clone(req.model))
		}
		return visit(next, nil)
	})
}

// rawReader remembers the failure of a reader, which gzip's own errors would otherwise pass for.
type rawReader struct {
	io.Reader
	err error
}

func (r *rawReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		r.err = fmt.Errorf("read the input: %w", err)
	}
	return n, err
}
