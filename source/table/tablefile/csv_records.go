package tablefile

import (
	"bufio"
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

// record is a row of a CSV file. Its cells are valid until the next is read.
type record struct {
	cells []string
	line  int // on which it starts, from 1
	fault string
}

// width leaves out the empty cells at its end.
func (r record) width() int {
	n := len(r.cells)
	for n > 0 && strings.TrimSpace(r.cells[n-1]) == "" {
		n--
	}
	return n
}

// records reads a CSV file in which a stray quote costs one line at most.
type records struct {
	lines  *lineFeeder
	strict *csv.Reader
}

func newRecords(text io.Reader, d dialect) *records {
	r := &records{lines: &lineFeeder{text: bufio.NewReaderSize(text, diskBlock), end: d.lineEnd}}
	r.strict = csv.NewReader(r.lines)
	r.strict.Comma, r.strict.FieldsPerRecord, r.strict.ReuseRecord, r.strict.TrimLeadingSpace = d.delimiter, -1, true, d.spaced
	return r
}

// next skips the rows in which every cell is empty.
func (r *records) next() (record, error) {
	for {
		r.lines.begin()
		cells, err := r.strict.Read()
		rec := record{cells: cells, line: r.lines.first}
		if _, malformed := errors.AsType[*csv.ParseError](err); malformed || r.lines.tooLong || r.joinsRows(cells) {
			rec = r.recover(r.lines.rewind())
		} else if err != nil {
			return rec, err
		}
		if rec.fault != "" || rec.width() > 0 {
			return rec, nil
		}
	}
}

// joinsRows reports whether two stray quotes have made one record of lines that each have all its tabs.
func (r *records) joinsRows(cells []string) bool {
	if r.strict.Comma != '\t' || len(r.lines.starts) < 2 || len(cells) < 2 {
		return false
	}
	for line := range bytes.Lines(r.lines.held[:r.lines.given]) {
		if bytes.Count(line, []byte("\t")) != len(cells)-1 {
			return false
		}
	}
	return true
}

// recover reads the first line of a record that breaks the rules of quoting, as a row of its own.
func (r *records) recover(line string) record {
	rec := record{line: r.lines.first}
	if len(line) > maxRowBytes {
		rec.fault = fmt.Sprintf("is longer than the limit of %d MiB", maxRowBytes>>20)
		return rec
	}
	line = strings.TrimRight(line, "\r\n")
	lenient := csv.NewReader(strings.NewReader(line + "\n"))
	lenient.Comma, lenient.TrimLeadingSpace, lenient.LazyQuotes = r.strict.Comma, r.strict.TrimLeadingSpace, true
	if rec.cells, _ = lenient.Read(); len(rec.cells) > 0 && !strings.HasSuffix(rec.cells[len(rec.cells)-1], "\n") {
		return rec // the quote is inside a cell, as in 5" disk
	}
	// A cell starts with a quote. If that is closed, as in "Great" film, the file does not quote its cells.
	rec.cells = strings.Split(line, string(r.strict.Comma))
	if slices.ContainsFunc(rec.cells, func(cell string) bool { return strings.HasPrefix(cell, `"`) && strings.Count(cell, `"`)%2 == 1 }) {
		rec.fault = `opens a quote that is not closed at the end of its cell; write a quote inside a cell as ""`
	}
	return rec
}

// lineFeeder hands a csv.Reader one line at a time, so that it can take back those of a bad record.
type lineFeeder struct {
	text *bufio.Reader
	end  byte // of a line

	held    []byte // the record so far, and then lines that were taken back
	starts  []int  // of the record's lines in held
	given   int    // bytes of held that were handed out
	lineEnd int    // in held, of the line in hand
	number  int    // of the line in hand
	first   int    // the number of the record's first line
	tooLong bool
}

// begin starts a record.
func (f *lineFeeder) begin() {
	if f.given == len(f.held) {
		f.held = f.held[:0]
	} else {
		f.held = f.held[f.given:]
	}
	f.starts, f.given, f.lineEnd, f.tooLong = f.starts[:0], 0, 0, false
}

// rewind returns the first line of the record, and goes on from its second.
func (f *lineFeeder) rewind() string {
	if f.given, f.number = f.lineEnd, f.first; len(f.starts) > 1 {
		f.given = f.starts[1]
	}
	return string(f.held[:f.given])
}

func (f *lineFeeder) Read(p []byte) (int, error) {
	if f.given == f.lineEnd {
		if err := f.nextLine(); err != nil {
			return 0, err
		}
	}
	n := copy(p, f.held[f.given:f.lineEnd])
	f.given += n
	return n, nil
}

func (f *lineFeeder) nextLine() error {
	if len(f.starts) == 1 && strings.Trim(string(f.held[:min(f.given, 3)]), "\r\n") == "" {
		f.begin() // the csv.Reader skips empty lines
	}
	if f.tooLong = f.given > maxRowBytes; f.tooLong {
		return io.EOF
	}
	if f.given == len(f.held) {
		if err := f.readLine(); err != nil {
			return err
		}
	}
	if f.number++; len(f.starts) == 0 {
		f.first = f.number
	}
	f.starts, f.lineEnd = append(f.starts, f.given), f.given+slices.Index(f.held[f.given:], '\n')+1
	if f.tooLong = f.lineEnd-f.given > maxRowBytes; f.tooLong {
		return io.EOF
	}
	return nil
}

// readLine adds a line to held, with an LF at its end. It drops what is far past the limit.
func (f *lineFeeder) readLine() error {
	for {
		piece, err := f.text.ReadSlice(f.end)
		if err == nil {
			piece = piece[:len(piece)-1]
		}
		if len(f.held)-f.given <= maxRowBytes {
			f.held = append(f.held, piece...)
		}
		if err == nil || errors.Is(err, io.EOF) && len(f.held) > f.given {
			f.held = append(f.held, '\n')
			return nil
		} else if !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
}
