package table

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
	"github.com/zeebo/xxh3"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/source/table/tablefile"
	"lockstep/text/jinja"
	"lockstep/text/openai"
)

// Codes of the faults that only a row can have.
const (
	codeBadRow   = "invalid_row"
	codeTemplate = "template_error"
)

// queryColumn holds a reranker's query, unless that has a template.
const queryColumn = "query"

// textsApart lies between the texts of a row that has two. It is not in valid UTF-8.
const textsApart = "\xff"

// requests is the batchfile.Rows of a table.
type requests struct {
	table     *tablefile.Table
	columns   []tablefile.Column // that are read
	id        int                // the position among them of the id, or -1
	templates []template         // none for a handler
	asRow     bool               // a template reads rowVariable
	frame     []string           // of a payload, around its texts
	seed      uint64             // of the hashes, which stored answers depend on
}

func newRequests(j *Job, task runner.Task) (*requests, error) {
	r := &requests{table: j.input, columns: j.input.Columns}
	if !j.files.AnyObject {
		if err := r.bind(j, task); err != nil {
			return nil, err
		}
	}
	r.id = slices.IndexFunc(r.columns, func(c tablefile.Column) bool { return c.Name == j.IDColumn && j.IDColumn != "" })
	return r, nil
}

func (r *requests) bind(j *Job, task runner.Task) error {
	p, all := j.prompt, j.input.Columns
	switch {
	case task.Unusable != nil:
		return refuse("%w", task.Unusable)
	case j.System != "" && task.URL != openai.ChatURL:
		return refuse("--system is for a model with a chat template; put its text in --template")
	case j.QueryTemplate != "" && task.URL != openai.ScoreURL:
		return refuse("--query-template is for a reranker, and this model takes one text; put its text in --template")
	case j.QueryTemplate == "" && task.URL == openai.ScoreURL:
		if !slices.Contains(tablefile.Names(all), queryColumn) {
			return refuse("a reranker needs a query for each row; name a column %q, or pass --query-template; the table has %s", queryColumn, tablefile.List(all))
		}
		if err := p.add("of the query", "{{ "+queryColumn+" }}"); err != nil {
			return err
		}
	}
	r.templates, r.frame = p.templates, frameOf(task.URL, p.system)
	r.seed = xxh3.HashString(strings.Join(r.frame, textsApart))
	r.columns = slices.DeleteFunc(slices.Clone(all), func(c tablefile.Column) bool {
		return c.Name != j.IDColumn && !slices.ContainsFunc(r.templates, func(t template) bool { return t.uses(c.Name, all) })
	})
	r.asRow = slices.ContainsFunc(r.templates, func(t template) bool { return t.Mentions(rowVariable) }) && !slices.Contains(tablefile.Names(all), rowVariable)

	sample := r.Payload(batchfile.Row{Text: []byte(strings.Join(slices.Repeat([]string{"text"}, len(r.templates)), textsApart))})
	if failure := openai.Check(j.defaults.Params.AddTo(sample)); failure != nil {
		return refuse("--params, --schema or --labels does not suit this model, whose requests go to %s: %s", task.URL, failure.Message)
	}
	return nil
}

// frameOf returns the JSON that goes around the quoted texts of a row.
func frameOf(url, system string) []string {
	const plain = `,"allow_special_tokens":false}}`
	start := `{"url":"` + url + `","body":{`
	switch url {
	case openai.ChatURL:
		if start += `"messages":[`; system != "" {
			quoted, _ := jsontext.AppendQuote(nil, system) // it is valid UTF-8
			start += `{"role":"system","content":` + string(quoted) + "},"
		}
		return []string{start + `{"role":"user","content":`, "}]}}"}
	case openai.CompletionsURL:
		return []string{start + `"prompt":`, plain}
	case openai.ScoreURL:
		return []string{start + `"text_2":`, `,"text_1":`, plain}
	case openai.EmbeddingsURL:
		return []string{start + `"input":`, `,"encoding_format":"base64"` + plain}
	}
	return []string{start + `"input":`, plain}
}

func (r *requests) Payload(row batchfile.Row) []byte {
	if r.frame == nil {
		return slices.Clone(row.Text)
	}
	payload := append(make([]byte, 0, len(r.frame[0])+len(row.Text)*9/8+128), r.frame[0]...)
	for i, text := range strings.Split(string(row.Text), textsApart) {
		payload, _ = jsontext.AppendQuote(payload, text) // it is valid UTF-8
		payload = append(payload, r.frame[i+1]...)
	}
	return payload
}

func (r *requests) Verify(context.Context) error { return r.table.Verify() }

func (r *requests) Numbered() bool { return r.id < 0 }

func (r *requests) Paths() []string { return r.table.Paths() }

// Read decodes a batch ahead, on another core.
func (r *requests) Read(ctx context.Context) batchfile.RowReader {
	ctx, cancel := context.WithCancel(ctx)
	batches := make(chan *tablefile.Batch)
	reader := &rowReader{requests: r, ctx: ctx, cancel: cancel, batches: batches, batch: &tablefile.Batch{}, variables: map[string]jinja.Value{}}
	go func() {
		defer close(batches)
		reader.err = r.table.Read(ctx, r.columns, func(b *tablefile.Batch) bool {
			select {
			case batches <- b:
			case <-ctx.Done():
			}
			return true
		})
	}()
	return reader
}

type rowReader struct {
	*requests
	ctx     context.Context //nolint:containedctx // it lasts as long as the reader
	cancel  func()
	batches <-chan *tablefile.Batch
	err     error // once batches is closed

	batch            *tablefile.Batch
	next             int // in the batch
	number           int64
	variables        map[string]jinja.Value
	name, text, cell []byte
}

func (r *rowReader) Close() { r.cancel() }

func (r *rowReader) Next() (batchfile.Row, error) {
	for r.next == r.batch.Rows {
		batch, more := <-r.batches
		if !more {
			return batchfile.Row{}, cmp.Or(r.err, io.EOF)
		}
		r.batch, r.next = batch, 0
	}
	at := r.next
	r.next, r.number = r.next+1, r.number+1

	var row batchfile.Row
	row.ID, row.Fault = r.identify(at)
	if cause := r.batch.Faults[at]; cause != "" {
		row.Fault = openai.Refuse(codeBadRow, "", "%s", cause)
	} else if row.Fault == nil {
		row.Text, row.Fault = r.render(at)
	}
	if row.Fault != nil {
		row.Text, row.Hash = nil, xxh3.HashStringSeed(row.Fault.Message, uint64(r.number))
		return row, r.ctx.Err() // which may be why the template failed
	}
	row.Hash = xxh3.HashSeed(row.Text, r.seed^xxh3.Hash(row.ID))
	return row, nil
}

func (r *rowReader) identify(at int) ([]byte, *runner.Failure) {
	if r.id < 0 {
		r.name = strconv.AppendInt(r.name[:0], r.number, 10)
		return r.name, nil
	}
	r.name = r.columns[r.id].AppendJSON(r.name[:0], r.batch.Arrays[r.id], at)
	if r.name[0] == '"' || r.name[0] == 'n' {
		r.name = append(r.name[:0], gjson.ParseBytes(r.name).Str...)
	}
	if len(r.name) == 0 {
		return nil, openai.Refuse(codeBadRow, "", "its id, in the column %s, is empty", excerpt.Quote(r.columns[r.id].Name))
	}
	return r.name, nil
}

func (r *rowReader) render(at int) ([]byte, *runner.Failure) {
	if r.templates == nil {
		r.text = tablefile.AppendObject(r.text[:0], r.columns, r.batch, at)
		return r.text, nil
	}
	if err := r.setVariables(at); err != nil {
		return nil, openai.Refuse(codeBadRow, "", "%v", err)
	}
	r.text = r.text[:0]
	for i, t := range r.templates {
		text, err := t.Render(r.ctx, r.variables)
		if err != nil {
			return nil, openai.Refuse(codeTemplate, "", "%v%s", err, r.nulls())
		} else if !utf8.ValidString(text) {
			return nil, openai.Refuse(codeBadRow, "", "its text is not valid UTF-8")
		}
		if i > 0 {
			r.text = append(r.text, textsApart...)
		}
		r.text = append(r.text, text...)
	}
	return r.text, nil
}

func (r *rowReader) setVariables(at int) (err error) {
	var row *jinja.Dict
	if r.asRow {
		row = jinja.NewDict(len(r.columns))
		r.variables[rowVariable] = row
	}
	for i := range r.columns {
		c := &r.columns[i]
		var value jinja.Value
		if text, ok := c.Text(r.batch.Arrays[i], at); ok {
			value = text
		} else {
			r.cell = c.AppendJSON(r.cell[:0], r.batch.Arrays[i], at)
			if value, err = jinja.FromJSON(r.cell); err != nil && jsontext.Value(r.cell).Kind() == '0' {
				value = string(r.cell) // an integer too large to compute with still prints
			} else if err != nil {
				return fmt.Errorf("the column %s %w", excerpt.Quote(c.Name), err)
			}
		}
		if r.variables[c.Name] = value; row != nil {
			row.Set(c.Name, value)
		}
	}
	return nil
}

// nulls names the row's empty columns, which are the usual cause when a template fails.
func (r *rowReader) nulls() string {
	empty := slices.DeleteFunc(slices.Clone(r.columns), func(c tablefile.Column) bool { return r.variables[c.Name] != nil })
	if len(empty) == 0 {
		return ""
	}
	return " (empty in this row: " + tablefile.List(empty) + ")"
}
