package batchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"

	"lockstep/runner"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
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
	return in.read(ctx, r, new(index), Shard{}, func(l Line, _ []byte) error { return visit(l) })
}

// read also gives visit the model that a good line names, if that is another than the job's.
func (in *input) read(ctx context.Context, r io.Reader, x *index, shard Shard, visit func(l Line, otherModel []byte) error) error {
	return in.scan(ctx, r, x, shard, func(lines *requestLines, l jsonline.Line, req envelope.Request) error {
		next, e := Line{Number: l.Number, ID: string(req.ID), Failure: req.Fault}, x.at(x.len-1)
		switch {
		case req.Fault != nil:
		case e.state == rejected:
			next.Failure = in.duplicate(x, req.ID)
		default:
			next.Payload = lines.subtask(l, req).Payload
		}
		if next.Failure == nil && e.otherModel {
			return visit(next, bytes.Clone(req.Model))
		}
		return visit(next, nil)
	})
}

// rawReader remembers the failure of a reader, which gzip's own errors would otherwise pass for.
type rawReader struct {
	io.Reader
	bytes int64
	err   error
}

func (r *rawReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.bytes += int64(n)
	if err != nil && !errors.Is(err, io.EOF) {
		r.err = fmt.Errorf("read the input: %w", err)
	}
	return n, err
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
