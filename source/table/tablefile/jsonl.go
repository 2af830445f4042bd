package tablefile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"

	"lockstep/source/internal/jsonline"
)

// objectSurvey learns the columns of all the JSONL files of a table: every key, in the order of their first appearance.
type objectSurvey struct {
	keys        Shape
	rows, limit int
}

func newObjectSurvey(limit int) *objectSurvey { return &objectSurvey{limit: limit} }

func (s *objectSurvey) survey(ctx context.Context, f *file) (decoder, error) {
	objects, err := openObjects(ctx, f)
	if err != nil {
		return nil, err
	}
	defer func() { _ = objects.text.Close() }()
	good, firstFault := 0, ""
	for ; s.limit == 0 || s.rows < s.limit; s.rows++ {
		_, fault, err := objects.next(func(key, value []byte) { s.keys.field(string(key)).Observe(gjson.ParseBytes(value)) })
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if fault == "" {
			good++
		} else if firstFault == "" {
			firstFault = fault
		}
		if len(s.keys.fields) > maxColumns {
			return nil, refuse("%s has more than the limit of %d columns", f.name, maxColumns)
		} else if objects.spread {
			return nil, refuse("%s is JSON spread over several lines; convert it with `jq -c .`", f.name)
		}
	}
	if good == 0 && firstFault != "" {
		return nil, refuse("%s has no JSON object on a line of its own: %s", f.name, firstFault)
	}
	return objectDecoder{f, s}, nil
}

type objectDecoder struct {
	file *file
	all  *objectSurvey
}

func (d objectDecoder) columns() (columns []Column) {
	for _, f := range d.all.keys.fields {
		columns = append(columns, f.Column(f.name))
	}
	return columns
}

func (d objectDecoder) read(ctx context.Context, names []string, yield func(*Batch) bool) error {
	objects, err := openObjects(ctx, d.file)
	if err != nil {
		return err
	}
	defer func() { _ = objects.text.Close() }()
	batch, positions := newTextBatch(len(names)), map[string]int{}
	for i, name := range names {
		positions[name] = i
	}
	return batch.fill(func() (int, string, error) {
		return objects.next(func(key, value []byte) {
			if i, wanted := positions[string(key)]; wanted {
				batch.builders[i].BinaryBuilder.Append(value)
			}
		})
	}, yield)
}

// objects reads a JSON object from each line that is not blank.
type objects struct {
	name    string
	text    io.Closer
	lines   *jsonline.Reader
	decoder jsonline.Decoder
	members [][2][]byte
	seen    int  // lines that are not blank
	spread  bool // the first of them is only a brace
}

func openObjects(ctx context.Context, f *file) (*objects, error) {
	text, err := f.openText(ctx)
	if err != nil {
		return nil, err
	}
	fed, err := jsonline.WithLineFeeds(text, maxRowBytes)
	if err != nil {
		return nil, errors.Join(err, text.Close())
	}
	return &objects{name: f.name, text: text, lines: jsonline.NewReader(fed, maxRowBytes)}, nil
}

// next shows visit the members of the next row, unless that has a fault.
func (o *objects) next(visit func(key, value []byte)) (size int, fault string, err error) {
	var l jsonline.Line
	for l.Blank() {
		if l, err = o.lines.Next(); err != nil {
			return 0, "", err
		}
		l.Text = bytes.TrimSpace(bytes.TrimPrefix(l.Text, []byte("\ufeff"))) // joining files with cat leaves those
	}
	o.seen++
	o.spread = o.spread || o.seen == 1 && string(l.Text) == "{"
	if cause := o.parse(l); cause != "" {
		return 0, fmt.Sprintf("line %d of %s %s", l.Number, o.name, cause), nil
	}
	for _, m := range o.members {
		visit(m[0], m[1])
	}
	return len(l.Text), "", nil
}

func (o *objects) parse(l jsonline.Line) (cause string) {
	if l.TooLong {
		return fmt.Sprintf("is longer than the limit of %d MiB", maxRowBytes>>20)
	}
	o.members = o.members[:0]
	o.decoder.Reset(l.Text)
	err := o.decoder.Members(func(key []byte) error {
		value, err := o.decoder.Raw()
		o.members = append(o.members, [2][]byte{key, value})
		return err
	})
	if err == nil {
		err = o.decoder.End()
	}
	syntax, isSyntax := errors.AsType[*jsontext.SyntacticError](err)
	switch {
	case err == nil:
		return ""
	case !utf8.Valid(l.Text):
		return "is not valid UTF-8; save the file as UTF-8"
	case isSyntax:
		return fmt.Sprintf("is not valid JSON, at byte %d: %v", syntax.ByteOffset+1, syntax.Err)
	}
	return "is not one JSON object"
}

// objectEncoder writes JSONL.
type objectEncoder struct {
	out     io.Writer
	columns []Column
	line    []byte
}

func (e *objectEncoder) write(b *Batch) error {
	for row := range b.Rows {
		e.line = jsonline.EscapeBreaks(AppendObject(e.line[:0], e.columns, b, row), 0)
		if _, err := e.out.Write(append(e.line, '\n')); err != nil {
			return err
		}
	}
	return nil
}

func (*objectEncoder) close() error { return nil }
