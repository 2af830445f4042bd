package tablefile

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	_ "github.com/apache/arrow-go/v18/arrow/extensions" // registers the types of UUIDs and JSON
	"github.com/apache/arrow-go/v18/arrow/flight"
	"github.com/apache/arrow-go/v18/parquet"
	"github.com/apache/arrow-go/v18/parquet/compress"
	parquetfile "github.com/apache/arrow-go/v18/parquet/file"
	"github.com/apache/arrow-go/v18/parquet/pqarrow"
)

// A row group is held in memory until it has so many bytes or rows.
const (
	rowGroupBytes = 64 << 20
	rowGroupRows  = 1 << 17
)

// keptMetadata has the keys that stay true when columns are added. Spark's own schema, for one, would hide those.
var keptMetadata = []string{"pandas", "geo"}

type parquetDecoder struct {
	file   *file
	fields []Column
}

func (t *Table) surveyParquet(ctx context.Context, f *file) (decoder, error) {
	d := &parquetDecoder{file: f}
	return d, d.with(ctx, func(r *pqarrow.FileReader) error {
		for _, field := range r.Manifest.Fields {
			d.fields = append(d.fields, columnOf(field, r.ParquetReader().MetaData().Schema))
		}
		if len(t.parts) == 0 {
			kept := map[string]string{}
			for _, key := range keptMetadata {
				if value := r.ParquetReader().MetaData().KeyValueMetadata().FindValue(key); value != nil {
					kept[key] = *value
				}
			}
			t.Metadata = arrow.MetadataFrom(kept)
		}
		return nil
	})
}

func (d *parquetDecoder) columns() []Column { return d.fields }

func (d *parquetDecoder) with(ctx context.Context, use func(*pqarrow.FileReader) error) (err error) {
	raw, err := d.file.open(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = raw.Close() }()
	defer asError(&err)
	properties := parquet.NewReaderProperties(heap)
	properties.BufferedStreamEnabled, properties.BufferSize = true, int64(d.file.blockSize())
	file, err := parquetfile.NewParquetReader(raw.SectionReader, parquetfile.WithReadProps(properties))
	if err != nil {
		return err
	}
	r, err := pqarrow.NewFileReader(file, pqarrow.ArrowReadProperties{}, heap)
	if err != nil {
		return err
	}
	return use(r)
}

// asError is deferred around the library, which panics on some damage and on some types.
func asError(err *error) {
	switch cause := recover().(type) {
	case nil:
	case error:
		*err = cause
	default:
		*err = fmt.Errorf("%v", cause)
	}
}

func (d *parquetDecoder) read(ctx context.Context, names []string, yield func(*Batch) bool) error {
	return d.with(ctx, func(r *pqarrow.FileReader) error {
		var leaves []int
		for _, field := range r.Manifest.Fields {
			if slices.Contains(names, field.Field.Name) {
				makeReadable(field)
				leaves = appendLeaves(leaves, field)
			}
		}
		retyped := func(b *Batch) bool {
			for i, name := range names {
				b.Arrays[i] = as(b.Arrays[i], d.fields[slices.IndexFunc(d.fields, func(c Column) bool { return c.Name == name })].Type)
			}
			return yield(b)
		}
		var rowBytes int64
		for group := range r.ParquetReader().NumRowGroups() {
			if going, err := readGroup(ctx, r, group, leaves, names, &rowBytes, retyped); err != nil || !going {
				return err
			}
		}
		return nil
	})
}

func appendLeaves(leaves []int, field pqarrow.SchemaField) []int {
	if len(field.Children) == 0 {
		return append(leaves, field.ColIndex)
	}
	for _, child := range field.Children {
		leaves = appendLeaves(leaves, child)
	}
	return leaves
}

// probe measures the first rows of a group. A dictionary makes a repeated text far smaller in the file than in a batch.
func probe(ctx context.Context, r *pqarrow.FileReader, group int, leaves []int) (rowBytes int64, err error) {
	r.Props.BatchSize = 16
	records, err := r.GetRecordReader(ctx, leaves, []int{group})
	if err != nil {
		return 0, err
	}
	defer records.Release()
	if !records.Next() {
		return 1, nil // the reading tells why
	}
	return bytesPerRow(records.RecordBatch()), nil
}

func bytesPerRow(b arrow.RecordBatch) int64 {
	var size uint64
	for _, column := range b.Columns() {
		if column.DataType().ID() != arrow.DICTIONARY { // whose values the batches share
			size += column.Data().SizeInBytes()
		}
	}
	return 1 + int64(size)/max(b.NumRows(), 1)
}

// readGroup keeps rowBytes at the size of the rows that were last seen. It is 0 before any were.
func readGroup(ctx context.Context, r *pqarrow.FileReader, group int, leaves []int, names []string, rowBytes *int64, yield func(*Batch) bool) (going bool, err error) {
	about := r.ParquetReader().MetaData().RowGroup(group)
	left := about.NumRows()
	if left == 0 || len(leaves) == 0 {
		for going = true; going && left > 0; left -= batchRows {
			going = yield(&Batch{Rows: int(min(left, batchRows))})
		}
		return going, nil
	}
	if *rowBytes == 0 {
		if *rowBytes, err = probe(ctx, r, group, leaves); err != nil {
			return false, err
		}
	}
	r.Props.BatchSize = min(max(batchBytes/max(about.TotalByteSize()/left, *rowBytes), 16), batchRows)
	records, err := r.GetRecordReader(ctx, leaves, []int{group})
	if err != nil {
		return false, err
	}
	defer records.Release()
	for records.Next() {
		record := records.RecordBatch()
		record.Retain() // for good: the collector frees it
		*rowBytes = bytesPerRow(record)
		b := &Batch{Rows: int(record.NumRows())}
		for _, name := range names {
			b.Arrays = append(b.Arrays, record.Column(record.Schema().FieldIndices(name)[0]))
		}
		if left -= record.NumRows(); !yield(b) {
			return false, nil
		}
	}
	if err := records.Err(); err != nil && !errors.Is(err, io.EOF) {
		return false, err
	} else if left != 0 {
		return false, fmt.Errorf("row group %d lacks %d of its rows", group, left)
	}
	return true, nil
}

type parquetEncoder struct {
	columns []Column
	schema  *arrow.Schema
	out     *pqarrow.FileWriter
}

func newParquetEncoder(w io.Writer, columns []Column, metadata arrow.Metadata) (_ encoder, err error) {
	defer asError(&err)
	var declared, written []arrow.Field
	for _, c := range columns {
		f := c.Field
		declared, f.Type = append(declared, f), cmp.Or(c.written, c.Type)
		written = append(written, f)
	}
	keys := metadata.ToMap()
	keys["ARROW:schema"] = base64.StdEncoding.EncodeToString(flight.SerializeSchema(arrow.NewSchema(declared, &metadata), heap))
	e := &parquetEncoder{columns: columns, schema: arrow.NewSchema(written, new(arrow.MetadataFrom(keys)))}
	properties := parquet.NewWriterProperties(parquet.WithCompression(compress.Codecs.Snappy), parquet.WithMaxRowGroupLength(rowGroupRows))
	e.out, err = pqarrow.NewFileWriter(e.schema, struct{ io.Writer }{w}, properties, pqarrow.DefaultWriterProps())
	return e, err
}

func (e *parquetEncoder) write(b *Batch) (err error) {
	defer asError(&err)
	arrays := slices.Clone(b.Arrays)
	for i, c := range e.columns {
		if texts, ok := arrays[i].(*array.String); ok && c.Shape != nil {
			arrays[i] = c.Shape.parse(texts)
		}
		arrays[i] = as(arrays[i], e.schema.Field(i).Type)
	}
	if e.out.RowGroupTotalBytesWritten() >= rowGroupBytes {
		e.out.NewBufferedRowGroup()
	}
	return e.out.WriteBuffered(array.NewRecordBatch(e.schema, arrays, int64(b.Rows)))
}

func (e *parquetEncoder) close() (err error) {
	defer asError(&err)
	return e.out.Close()
}
