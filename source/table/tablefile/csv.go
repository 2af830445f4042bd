package tablefile

import (
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

// csvDecoder reads CSV or TSV. Every cell is text, and an empty one is null.
type csvDecoder struct {
	file *file
	dialect
}

func (t *Table) surveyCSV(ctx context.Context, f *file, format Format, wanted []string) (decoder, error) {
	text, err := f.openText(ctx)
	if err != nil {
		return nil, err
	}
	sample, err := io.ReadAll(io.LimitReader(text, sampleBytes))
	if err = errors.Join(err, text.Close()); err != nil {
		return nil, err
	}
	d, err := detectDialect(string(sample), format, wanted)
	if err != nil {
		return nil, refuse("%s %w", f.name, err)
	}
	if d.titles > 0 {
		t.Notes = append(t.Notes, fmt.Sprintf("the header of %s is on line %d; the text above it is skipped", f.name, d.headerLine))
	}
	return csvDecoder{f, d}, nil
}

func (d csvDecoder) columns() (columns []Column) {
	for _, name := range d.names {
		columns = append(columns, TextColumn(name))
	}
	return columns
}

func (d csvDecoder) read(ctx context.Context, names []string, yield func(*Batch) bool) error {
	text, err := d.file.openText(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = text.Close() }()
	records, batch := newRecords(text, d.dialect), newTextBatch(len(names))
	positions := make([]int, len(names))
	for i, name := range names {
		positions[i] = slices.Index(d.names, name)
	}
	broken := false // the last row had a fault of quoting, so that this one may be the rest of it
	return batch.fill(func() (size int, fault string, err error) {
		var r record
		for r.line <= d.headerLine {
			if r, err = records.next(); err != nil {
				return 0, "", err
			}
		}
		for i, at := range positions {
			if at < len(r.cells) && r.cells[at] != "" {
				batch.builders[i].Append(strings.ToValidUTF8(r.cells[at], "\ufffd"))
				size += len(r.cells[at])
			}
		}
		if broken && r.fault == "" && len(r.cells) < len(d.names) {
			r.fault = "seems to be the rest of the row before it"
		}
		broken = r.fault != ""
		if cause := d.check(r); cause != "" {
			fault = fmt.Sprintf("line %d of %s %s", r.line, d.file.name, cause)
		}
		return size, fault, nil
	}, yield)
}

func (d csvDecoder) check(r record) (cause string) {
	switch {
	case r.fault != "":
		return r.fault
	case r.width() > len(d.names):
		return fmt.Sprintf("has %d cells, and the header has %d; put quotes around a cell that holds %q", r.width(), len(d.names), d.delimiter)
	case slices.ContainsFunc(r.cells, func(cell string) bool { return !utf8.ValidString(cell) }):
		return notUTF8
	}
	return ""
}

const notUTF8 = `is not valid UTF-8; save the file as "CSV UTF-8"`

// csvEncoder writes for spreadsheets.
type csvEncoder struct {
	out     *csv.Writer
	columns []Column
	cells   []string
	scratch []byte
}

func newCSVEncoder(w io.Writer, columns []Column, format Format) (encoder, error) {
	// Without a byte order mark, Excel takes the text for the system's code page.
	if _, err := io.WriteString(w, "\ufeff"); err != nil {
		return nil, err
	}
	e := &csvEncoder{out: csv.NewWriter(w), columns: columns}
	if format == TSV {
		e.out.Comma = '\t'
	}
	for _, c := range columns {
		e.cells = append(e.cells, defuse(c.Name))
	}
	return e, e.out.Write(e.cells)
}

func (e *csvEncoder) write(b *Batch) error {
	for row := range b.Rows {
		for i := range e.columns {
			c := &e.columns[i]
			cell, isText := c.Text(b.Arrays[i], row)
			if !isText {
				e.scratch = c.AppendJSON(e.scratch[:0], b.Arrays[i], row)
				if v := gjson.ParseBytes(e.scratch); v.Type == gjson.String || v.Type == gjson.Null {
					cell = v.Str
				} else {
					cell = v.Raw
				}
			}
			e.cells[i] = defuse(cell)
		}
		if err := e.out.Write(e.cells); err != nil {
			return err
		}
	}
	return nil
}

func (e *csvEncoder) close() error {
	e.out.Flush()
	return e.out.Error()
}

var signedNumber = regexp.MustCompile(`^[-+]\d*[.,]?\d+([eE][-+]?\d+)?$`)

// defuse puts an apostrophe before text that a spreadsheet would run as a formula.
func defuse(cell string) string {
	start := strings.TrimLeft(cell, " \t\r\n")
	if start == "" || !strings.Contains("=+-@", start[:1]) || signedNumber.MatchString(cell) {
		return cell
	}
	return "'" + cell
}
