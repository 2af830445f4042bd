package tablefile

import (
	"bufio"
	"cmp"
	"io"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
)

// Writer writes a table to a stream. The same batches give the same bytes.
type Writer struct {
	encoder
	buffer *bufio.Writer
	packer io.WriteCloser // nil if it is not compressed
}

type encoder interface {
	write(*Batch) error
	close() error
}

// CheckName refuses a name that gives no format to write.
func CheckName(name string) error {
	if format, compression := FormatOf(name); format == 0 || format == Parquet && compression != "" {
		return refuse("the output %s must end in .parquet, or in .jsonl, .csv or .tsv, which .gz or .zst may follow", name)
	}
	return nil
}

// NewWriter writes the format that a name has, which passed CheckName.
func NewWriter(out io.Writer, name string, columns []Column, metadata arrow.Metadata) (w *Writer, err error) {
	format, compression := FormatOf(name)
	w = &Writer{}
	switch compression {
	case gzipEnding:
		w.packer = gzip.NewWriter(out)
		out = w.packer
	case zstdEnding:
		if w.packer, err = zstd.NewWriter(out, zstd.WithEncoderConcurrency(1)); err != nil {
			return nil, err
		}
		out = w.packer
	}
	switch w.buffer = bufio.NewWriterSize(out, diskBlock); format {
	case Parquet:
		w.encoder, err = newParquetEncoder(w.buffer, columns, metadata)
	case JSONL:
		w.encoder = &objectEncoder{out: w.buffer, columns: columns}
	case CSV, TSV:
		w.encoder, err = newCSVEncoder(w.buffer, columns, format)
	}
	return w, err
}

// Write adds a batch of all the columns.
func (w *Writer) Write(b *Batch) error { return w.write(b) }

// Close ends the table, and leaves the stream open.
func (w *Writer) Close() error {
	if err := cmp.Or(w.close(), w.buffer.Flush()); err != nil || w.packer == nil {
		return err
	}
	return w.packer.Close()
}
