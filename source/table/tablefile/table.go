// Package tablefile reads and writes tables in Parquet, CSV, TSV and JSONL, a batch of rows at a time. It knows nothing of requests.
//
// A table may lie in several files, on disk or in S3. A row that cannot be read is still a row, and has a fault.
// An error that matches permanent.ErrUsage says what is wrong with the files. Any other is a failure of storage.
package tablefile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/memory"

	"lockstep/internal/excerpt"
	"lockstep/internal/permanent"
)

// Limits of a table, and of a batch of its rows.
const (
	maxColumns  = 10_000
	maxRowBytes = 16 << 20 // in a text format
	batchRows   = 4096
	batchBytes  = 4 << 20
	batchCells  = 1 << 20
)

var heap = memory.NewGoAllocator()

// Column is a name and a type.
type Column struct {
	arrow.Field
	// Shape is set if a batch holds the column as JSON text, with a null where a row lacks it. Field has the type in Parquet.
	Shape *Shape

	written arrow.DataType // that the library is given to write, if the column came from Parquet
}

// Batch is some rows, by column.
type Batch struct {
	Rows   int
	Arrays []arrow.Array
	Faults map[int]string // why a row could not be read, by its position
}

// Source says where a table lies.
type Source struct {
	Paths []string // of files or folders, globs, or s3:// URLs
	// Skip keeps a path, which a folder or a glob has led to, out of the table. It may be nil.
	Skip func(path string) bool
	// Wanted has names that the table is known to have, which help to find a CSV file's header.
	Wanted []string
	Limit  int // of rows; 0 is none
}

// Table is the files of a table, and its columns. It holds no file open.
type Table struct {
	Columns  []Column
	Metadata arrow.Metadata // of a Parquet table, as far as it holds for one with more columns
	Notes    []string       // on what was skipped
	parts    []part
	limit    int
}

// part is one file of a table.
type part struct {
	*file
	decoder
}

// decoder reads a file that has been surveyed.
type decoder interface {
	columns() []Column
	// read calls yield with batches of the named columns, all of which it has, until that returns false.
	read(ctx context.Context, names []string, yield func(*Batch) bool) error
}

// Open finds a table's files, and learns its columns. That reads the start of a CSV file, the end of a Parquet one, and all of JSONL.
func Open(ctx context.Context, s Source) (*Table, error) {
	files, err := locate(ctx, s)
	if err != nil {
		return nil, err
	}
	t := &Table{limit: s.Limit}
	objects := newObjectSurvey(s.Limit)
	var kind Format
	for _, f := range files {
		format, err := f.format(ctx)
		if err != nil {
			return nil, err
		}
		if len(t.parts) > 0 && format.family() != kind.family() {
			return nil, refuse("%s is %v and %s is %v; the files of a table must have one format", files[0].name, kind, f.name, format)
		}
		p := part{file: f}
		switch kind = format; format {
		case Parquet:
			p.decoder, err = t.surveyParquet(ctx, f)
		case JSONL:
			p.decoder, err = objects.survey(ctx, f)
		case CSV, TSV:
			p.decoder, err = t.surveyCSV(ctx, f, format, s.Wanted)
		}
		if err != nil {
			return nil, f.explain(ctx, err)
		}
		t.parts = append(t.parts, p)
	}
	return t, t.uniteColumns()
}

// uniteColumns sets Columns to those that all the files have, with the keys of their folders.
func (t *Table) uniteColumns() error {
	first := t.parts[0]
	t.Columns = first.allColumns()
	if len(t.Columns) > maxColumns {
		return refuse("%s has more than the limit of %d columns", first.name, maxColumns)
	}
	positions := map[string]int{}
	for i, c := range t.Columns {
		if _, twice := positions[c.Name]; twice {
			return refuse("%s has two columns named %s; rename one", first.name, excerpt.Quote(c.Name))
		}
		positions[c.Name] = i
	}
	for _, p := range t.parts[1:] {
		own := p.allColumns()
		if !slices.Equal(slices.Sorted(slices.Values(Names(own))), slices.Sorted(slices.Values(Names(t.Columns)))) {
			return refuse("%s has the columns %s, and %s has %s; the files of a table must have the same", first.name, List(t.Columns), p.name, List(own))
		}
		for _, c := range own {
			have := &t.Columns[positions[c.Name]]
			switch have.Nullable = have.Nullable || c.Nullable; {
			case have.Type.ID() == arrow.NULL: // as pandas writes a file in which the column is empty
				have.Type, have.written = c.Type, c.written
			case c.Type.ID() != have.Type.ID() && isText(c.Type) && isText(have.Type):
				have.Type, have.written = arrow.BinaryTypes.LargeString, nil
			case c.Type.ID() != arrow.NULL && !arrow.TypeEqual(have.Type, c.Type):
				return refuse("the column %s is %v in %s, and %v in an earlier file; give it one type", excerpt.Quote(c.Name), c.Type, p.name, have.Type)
			}
		}
	}
	return nil
}

func isText(t arrow.DataType) bool { return t.ID() == arrow.STRING || t.ID() == arrow.LARGE_STRING }

// allColumns adds a column for each key of the file's folders, as in lang=en/0.parquet, that the file itself lacks.
func (p part) allColumns() []Column {
	all := slices.Clone(p.columns())
	for _, key := range p.keys {
		if !slices.Contains(Names(all), key.name) {
			all = append(all, TextColumn(key.name))
		}
	}
	return all
}

// TextColumn is a column of strings.
func TextColumn(name string) Column { return NewColumn(name, arrow.BinaryTypes.String) }

// NewColumn is a column that may hold nulls.
func NewColumn(name string, t arrow.DataType) Column {
	return Column{Field: arrow.Field{Name: name, Type: t, Nullable: true}}
}

// Names lists the names of some columns.
func Names(columns []Column) []string {
	names := make([]string, len(columns))
	for i, c := range columns {
		names[i] = c.Name
	}
	return names
}

// List words the names of some columns for a message.
func List(columns []Column) (text string) {
	const most = 50
	for i, c := range columns[:min(len(columns), most)] {
		if i > 0 {
			text += ", "
		}
		text += excerpt.Quote(c.Name)
	}
	if len(columns) > most {
		text += fmt.Sprintf(" and %d more", len(columns)-most)
	}
	return text
}

// Paths names the table's files.
func (t *Table) Paths() []string {
	paths := make([]string, len(t.parts))
	for i, p := range t.parts {
		paths[i] = p.name
	}
	return paths
}

// Sizes has the bytes of each file.
func (t *Table) Sizes() (sizes []int64) {
	for _, p := range t.parts {
		if p.object != nil {
			sizes = append(sizes, p.object.Size)
		} else {
			sizes = append(sizes, p.info.Size())
		}
	}
	return sizes
}

// Verify fails with ErrChanged if a file on disk is no longer the one that Open found. To read from S3 checks the same.
func (t *Table) Verify() error {
	for _, p := range t.parts {
		if err := p.verify(); err != nil {
			return err
		}
	}
	return nil
}

// Read calls yield with each batch of some of the Columns, until that returns false. A batch is the caller's to keep.
func (t *Table) Read(ctx context.Context, columns []Column, yield func(*Batch) bool) error {
	left, going := t.limit, true
	for _, p := range t.parts {
		own := Names(p.columns())
		stored := slices.DeleteFunc(Names(columns), func(name string) bool { return !slices.Contains(own, name) })
		err := p.read(ctx, stored, func(b *Batch) bool {
			p.complete(b, stored, columns)
			if t.limit > 0 {
				b.truncate(min(b.Rows, left))
				left -= b.Rows
			}
			going = ctx.Err() == nil && yield(b) && (t.limit == 0 || left > 0)
			return going
		})
		if err != nil {
			return p.explain(ctx, err)
		}
		if !going {
			break
		}
	}
	return ctx.Err()
}

// complete turns a batch of the stored columns into one of the wanted ones.
func (p part) complete(b *Batch, stored []string, wanted []Column) {
	arrays := make([]arrow.Array, len(wanted))
	for i, c := range wanted {
		if len(stored) == 0 || stored[0] != c.Name {
			arrays[i] = p.keyArray(c.Name, b.Rows)
			continue
		}
		arrays[i], b.Arrays, stored = b.Arrays[0], b.Arrays[1:], stored[1:]
		if arrays[i].DataType().ID() == arrow.NULL {
			arrays[i] = array.MakeArrayOfNull(heap, c.Type, b.Rows)
		} else if texts, ok := arrays[i].(*array.String); ok && c.Type.ID() == arrow.LARGE_STRING {
			arrays[i] = widen(texts)
		}
	}
	b.Arrays = arrays
}

func widen(texts *array.String) arrow.Array {
	b := array.NewLargeStringBuilder(heap)
	for row := range texts.Len() {
		if texts.IsNull(row) {
			b.AppendNull()
		} else {
			b.Append(texts.Value(row))
		}
	}
	return b.NewArray()
}

func (b *Batch) truncate(rows int) {
	if rows == b.Rows {
		return
	}
	b.Rows = rows
	for i, a := range b.Arrays {
		b.Arrays[i] = array.NewSlice(a, 0, int64(rows))
	}
}

// Keep leaves only the rows at some positions, which ascend and are at least one. It drops the faults.
func (b *Batch) Keep(positions []int) (err error) {
	if b.Faults = nil; len(positions) == b.Rows {
		return nil
	}
	b.Rows = len(positions)
	for i, a := range b.Arrays {
		pieces := make([]arrow.Array, len(positions))
		for n, row := range positions {
			pieces[n] = array.NewSlice(a, int64(row), int64(row+1))
		}
		if b.Arrays[i], err = array.Concatenate(pieces, heap); err != nil {
			return fmt.Errorf("select rows of type %v: %w", a.DataType(), err)
		}
	}
	return nil
}

// textBatch builds batches in which every column is text.
type textBatch struct {
	builders []*array.StringBuilder
	batch    Batch
	bytes    int
}

func newTextBatch(columns int) *textBatch {
	t := &textBatch{builders: make([]*array.StringBuilder, columns)}
	for i := range t.builders {
		t.builders[i] = array.NewStringBuilder(heap)
	}
	return t
}

// endRow follows the values of a row, and gives it a null for each that it lacks. It reports whether the batch is full.
func (t *textBatch) endRow(bytes int, fault string) bool {
	if fault != "" {
		if t.batch.Faults == nil {
			t.batch.Faults = map[int]string{}
		}
		t.batch.Faults[t.batch.Rows] = fault
	}
	t.batch.Rows++
	for _, b := range t.builders {
		if b.Len() < t.batch.Rows {
			b.AppendNull()
		}
	}
	t.bytes += bytes
	return t.batch.Rows == batchRows || t.bytes >= batchBytes || t.batch.Rows*len(t.builders) >= batchCells
}

func (t *textBatch) take() *Batch {
	b := t.batch
	for _, builder := range t.builders {
		b.Arrays = append(b.Arrays, builder.NewArray())
	}
	t.batch, t.bytes = Batch{}, 0
	return &b
}

// fill yields the rows that next adds, until that fails with io.EOF.
func (t *textBatch) fill(next func() (bytes int, fault string, err error), yield func(*Batch) bool) error {
	for {
		bytes, fault, err := next()
		if errors.Is(err, io.EOF) {
			if t.batch.Rows > 0 {
				yield(t.take())
			}
			return nil
		}
		if err != nil || t.endRow(bytes, fault) && !yield(t.take()) {
			return err
		}
	}
}

func refuse(format string, args ...any) error { return permanent.Usage(fmt.Errorf(format, args...)) }
