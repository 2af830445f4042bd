package batchfile

import (
	"context"
	"errors"
	"io"

	"github.com/zeebo/xxh3"

	"lockstep/runner"
	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
)

// Rows is an input that makes a request of each of its rows, in place of a file of requests. Row N counts as line N.
type Rows interface {
	// Read starts at the first row. Several readers may be open at once.
	Read(ctx context.Context) RowReader
	// Payload is the request that a good row stands for, as Fetch describes it.
	Payload(Row) []byte
	// Verify fails with a permanent error if the rows are no longer those that were read.
	Verify(ctx context.Context) error
	// Numbered reports whether the ID of each row is its number.
	Numbered() bool
	// Paths names the files that the rows come from.
	Paths() []string
}

// RowReader is one pass over Rows.
type RowReader interface {
	// Next returns io.EOF after the last row. A row is valid until the next is read.
	Next() (Row, error)
	Close()
}

// Row is the part of a request that differs from row to row.
type Row struct {
	ID    []byte // valid UTF-8; nil only with a Fault
	Text  []byte // for Payload. With Options.AnyObject it is the payload
	Hash  uint64 // of the ID and all that Payload returns
	Fault *runner.Failure
}

// rowLines reads Rows.
type rowLines struct {
	RowReader
	rows   Rows
	row    Row
	number int64
}

func (r *rowLines) next() (l jsonline.Line, err error) {
	if r.row, err = r.Next(); err != nil {
		return l, err
	}
	r.number++
	return jsonline.Line{Text: r.row.Text, Number: r.number}, nil
}

func (r *rowLines) parse(jsonline.Line) envelope.Request {
	return envelope.Request{ID: r.row.ID, Hash: r.row.Hash, Fault: r.row.Fault}
}

func (r *rowLines) subtask(jsonline.Line, envelope.Request) runner.Subtask {
	return runner.Subtask{ID: string(r.row.ID), Payload: r.rows.Payload(r.row)}
}

// scanRows is scan for Rows.
func (in *input) scanRows(ctx context.Context, x *index, shard Shard, visit visitor) error {
	lines := in.readRows(ctx)
	defer lines.Close()
	x.numbered, in.faulty = in.rows.Numbered(), map[uint64]bool{}
	for {
		l, err := lines.next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := in.checkNumber(l); err != nil {
			return err
		}
		req := lines.parse(l)
		if req.Fault != nil && req.ID != nil {
			in.faulty[xxh3.Hash(req.ID)] = true
		}
		if err := in.enter(lines, l, req, x, shard, visit); err != nil {
			return err
		}
	}
}

func (in *input) readRows(ctx context.Context) *requestLines {
	return &requestLines{lineSource: &rowLines{RowReader: in.rows.Read(ctx), rows: in.rows}, params: in.params}
}
