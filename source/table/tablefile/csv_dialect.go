package tablefile

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"
)

// The header is looked for in the first rows of a sample, and is judged by the rows after it.
const (
	sampleBytes   = 1 << 20
	sampleRecords = 200
	mostTitles    = 20
	// likelyShare of those rows must fit a header, for it to beat the reading as a single column.
	likelyShare = 0.8
)

// noDelimiter reads each row as one cell.
const noDelimiter = '\x1f'

// dialect is how a CSV file was saved.
type dialect struct {
	delimiter  rune
	spaced     bool // a space follows each delimiter, as people type
	lineEnd    byte
	headerLine int
	titles     int // rows above the header
	names      []string
}

// reading is a way to take a sample, with how well that fits it.
type reading struct {
	dialect
	hasWanted bool
	fit       float64
}

func compareReadings(a, b reading) int {
	if a.hasWanted != b.hasWanted {
		return map[bool]int{true: 1, false: -1}[a.hasWanted]
	}
	return cmp.Compare(a.fit, b.fit)
}

// detectDialect prefers a header that has the wanted names, and then the delimiter that gives the most rows its number of cells.
// Its errors follow the file's name.
func detectDialect(sample string, format Format, wanted []string) (dialect, error) {
	lineEnd := byte('\n')
	if first := strings.IndexAny(sample, "\r\n"); first >= 0 && sample[first] == '\r' && !strings.HasPrefix(sample[first:], "\r\n") {
		lineEnd = '\r'
	}
	delimiters, skipped := []rune{',', ';', '\t', '|', noDelimiter}, 0
	if firstLine, _, _ := strings.Cut(sample, string(lineEnd)); strings.HasPrefix(firstLine, "sep=") { // Excel's hint
		if hint := []rune(strings.TrimSuffix(firstLine[len("sep="):], "\r")); len(hint) == 1 && hint[0] != '"' {
			delimiters, skipped = hint, 1
		}
	}
	var readings []reading
	for _, delimiter := range delimiters {
		if rows := sampleRows(sample, dialect{delimiter: delimiter, lineEnd: lineEnd, headerLine: skipped}); len(rows) > 0 {
			r := read(rows, delimiter, wanted)
			if r.spaced { // which changes where quotes start
				r = read(sampleRows(sample, dialect{delimiter: delimiter, spaced: true, lineEnd: lineEnd, headerLine: skipped}), delimiter, wanted)
				r.spaced = true
			}
			if r.lineEnd = lineEnd; len(r.names) > 1 || delimiter == noDelimiter || len(delimiters) == 1 || r.hasWanted && r.titles > 0 {
				readings = append(readings, r)
			}
		}
	}
	if len(readings) == 0 {
		return dialect{}, errors.New("is empty")
	}
	best := slices.MaxFunc(readings, compareReadings)
	for _, r := range readings {
		if compareReadings(r, best) != 0 || len(r.names) < 2 || len(best.names) < 2 || r.delimiter == best.delimiter {
			continue
		}
		if format != TSV || r.delimiter != '\t' {
			return dialect{}, fmt.Errorf("could be split at %q or at %q; add a first line such as sep=%c", best.delimiter, r.delimiter, r.delimiter)
		}
		best = r
		break
	}
	if !utf8.ValidString(strings.Join(best.names, "")) {
		return dialect{}, errors.New(notUTF8)
	}
	return best.dialect, nil
}

func sampleRows(sample string, d dialect) (rows []record) {
	for records := newRecords(strings.NewReader(sample), d); len(rows) < sampleRecords; {
		r, err := records.next()
		if err != nil {
			break
		}
		if r.cells = slices.Clone(r.cells); r.line > d.headerLine && len(r.cells) > 0 {
			rows = append(rows, r)
		}
	}
	return rows
}

// read finds the header among rows that were split at a delimiter.
func read(rows []record, delimiter rune, wanted []string) reading {
	r := reading{dialect: dialect{delimiter: delimiter}}
	candidates := rows[:min(len(rows), mostTitles+1)]
	usual := usualCells(rows)
	r.titles = slices.IndexFunc(candidates, func(row record) bool {
		names := row.names()
		lone := len(names) == 1 && usual > 1 && slices.ContainsFunc(rows, func(r record) bool { return r.filled() > 1 })
		return len(wanted) > 0 && !lone && !slices.ContainsFunc(wanted, func(name string) bool { return !slices.Contains(names, name) })
	})
	if r.hasWanted = r.titles >= 0 && areTitles(rows[:r.titles], rows[r.titles]); !r.hasWanted {
		// A title fills few of a row's cells, and not its last.
		fullest := slices.MaxFunc(candidates, func(a, b record) int { return a.filled() - b.filled() }).filled()
		r.titles = max(slices.IndexFunc(candidates, func(row record) bool { return 2*row.filled() > min(fullest, usual) || row.width() == usual }), 0)
	}
	header, below := rows[r.titles], rows[r.titles:]
	r.headerLine, r.names, r.fit = header.line, header.names(), likelyShare
	for _, row := range below { // a column at the end may have cells and no name
		for len(row.cells) <= len(header.cells) && len(r.names) < row.width() {
			r.names = append(r.names, unnamed(len(r.names)))
		}
	}
	r.spaced = delimiter != '\t' && header.width() > 1 &&
		!slices.ContainsFunc(header.cells[1:header.width()], func(cell string) bool { return !strings.HasPrefix(cell, " ") })
	if delimiter != noDelimiter {
		fitting := 0
		for _, row := range below {
			if row.fault == "" && row.width() <= len(r.names) && len(row.cells) >= len(r.names) {
				fitting++
			}
		}
		// A header of several cells that has the wanted names is no accident, whatever follows it.
		if r.fit = float64(fitting) / float64(len(below)); r.hasWanted || r.titles == 0 && r.fit > 0.5 {
			r.fit += likelyShare
		}
	}
	return r
}

// areTitles reports whether the rows above a header can be told from a table whose data happens to spell the wanted names.
func areTitles(above []record, header record) bool {
	if len(above) > 0 && header.width() == 1 {
		return header.line > above[len(above)-1].line+1
	}
	return !slices.ContainsFunc(above, func(row record) bool { return row.width() >= header.width() })
}

// usualCells is the commonest number of cells in a row, and the highest if there are several.
func usualCells(rows []record) (usual int) {
	counts := map[int]int{}
	for _, r := range rows {
		n := len(r.cells)
		if counts[n]++; counts[n] > counts[usual] || counts[n] == counts[usual] && n > usual {
			usual = n
		}
	}
	return usual
}

func (r record) filled() (n int) {
	for _, cell := range r.cells {
		if strings.TrimSpace(cell) != "" {
			n++
		}
	}
	return n
}

// unnamed is what pandas calls a column without a name.
func unnamed(position int) string { return fmt.Sprint("Unnamed: ", position) }

// names reads a row as a header.
func (r record) names() []string {
	names := make([]string, r.width())
	for i := range names {
		names[i] = cmp.Or(strings.TrimSpace(r.cells[i]), unnamed(i))
	}
	return names
}
