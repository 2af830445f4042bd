package table

import (
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"slices"
	"strconv"

	"github.com/apache/arrow-go/v18/arrow"
	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/apache/arrow-go/v18/arrow/memory"
	"github.com/tidwall/gjson"

	"lockstep/internal/excerpt"
	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/source/table/tablefile"
	"lockstep/text/openai"
)

// Codes of the errors of answers that were stored as successes.
const (
	codeCutShort  = "answer_cut_short"
	codeWrongType = "answer_out_of_range"
)

// answerColumn is a column that a job adds.
type answerColumn struct {
	tablefile.Column
	path     string // to its value in a response, or in the answer if it is a property of the schema
	property bool
}

// answerColumns has the column of errors first.
type answerColumns []answerColumn

func newAnswerColumns(j *Job, task runner.Task) (added answerColumns, err error) {
	add := func(name string, t arrow.DataType, path string) {
		added = append(added, answerColumn{Column: tablefile.NewColumn(name, t), path: path})
	}
	addLabels := func(labels []string, best, probability string) {
		add("label", arrow.BinaryTypes.String, best)
		for i, label := range labels {
			add("p_"+label, arrow.PrimitiveTypes.Float64, fmt.Sprintf(probability, i))
		}
	}
	add("error", arrow.BinaryTypes.String, "")
	answer := map[string]string{openai.ChatURL: "choices.0.message.content", openai.CompletionsURL: "choices.0.text"}[task.URL]
	switch {
	case j.files.AnyObject:
		added = append(added, answerColumn{Column: new(tablefile.Shape).Column("output"), path: "@this"})
	case task.URL == openai.EmbeddingsURL:
		add("embedding", arrow.ListOfField(arrow.Field{Name: "element", Type: arrow.PrimitiveTypes.Float32, Nullable: true}), "data.0.embedding")
	case task.URL == openai.ScoreURL:
		add("score", arrow.PrimitiveTypes.Float64, "data.0.score")
	case task.URL == openai.ClassifyURL:
		addLabels(task.Labels, "data.0.label", "data.0.probs.%d")
	case j.defaults.labels != nil:
		addLabels(j.defaults.labels, answer, "choices.0.labels.%d.probability")
	default:
		add("output", arrow.BinaryTypes.String, answer)
		add("finish_reason", arrow.BinaryTypes.String, "choices.0.finish_reason")
		add("prompt_tokens", arrow.PrimitiveTypes.Int64, "usage.prompt_tokens")
		add("completion_tokens", arrow.PrimitiveTypes.Int64, "usage.completion_tokens")
		for _, c := range tablefile.Properties(j.defaults.schema) {
			added = append(added, answerColumn{Column: c, path: gjson.Escape(c.Name), property: true})
		}
		if len(j.defaults.schema) > 0 {
			added[0].path = answer
		}
	}
	return added, added.name(j.ColumnPrefix, j.input.Columns)
}

// name applies a prefix, and refuses two columns of one name.
func (a answerColumns) name(prefix string, input []tablefile.Column) error {
	taken := tablefile.Names(input)
	for i := range a {
		name := prefix + a[i].Name
		switch at := slices.Index(taken, name); {
		case at >= len(input):
			return refuse("the output would have two columns named %s; rename that property of the schema", excerpt.Quote(name))
		case at >= 0:
			return refuse("the input has a column %s, and the job adds one of that name; pass --column-prefix, such as --column-prefix model_", excerpt.Quote(name))
		}
		a[i].Name, taken = name, append(taken, name)
	}
	return nil
}

// survey finds the type of a handler's outputs.
func (a answerColumns) survey(ctx context.Context, results *batchfile.File) error {
	output := &a[1]
	if output.Shape == nil {
		return nil
	}
	var shape tablefile.Shape
	err := results.Results(ctx, func(r batchfile.Result) error {
		shape.Observe(gjson.Parse(r.Body))
		return nil
	})
	output.Column = shape.Column(output.Name)
	return err
}

func (a answerColumns) columns() (columns []tablefile.Column) {
	for _, c := range a {
		columns = append(columns, c.Column)
	}
	return columns
}

func (a answerColumns) builders() (builders []array.Builder) {
	for _, c := range a {
		if c.Shape != nil {
			c.Type = arrow.BinaryTypes.String
		}
		builders = append(builders, array.NewBuilder(memory.NewGoAllocator(), c.Type))
	}
	return builders
}

// append adds a row. It reports false for a success that it gives an error.
func (a answerColumns) append(builders []array.Builder, r batchfile.Result) (usable bool) {
	var answer string
	succeeded := r.Code == ""
	if path := a[0].path; succeeded && path != "" { // it follows a schema
		answer = gjson.Get(r.Body, path).Str
		if r.Code, r.Message = a.check(answer, r.Body); r.Code != "" {
			answer = ""
		}
	}
	if r.Code == "" {
		builders[0].AppendNull()
	} else {
		appendValue(builders[0], gjson.Result{Type: gjson.String, Str: r.Code + ": " + r.Message})
	}
	for i, c := range a[1:] {
		from := r.Body
		if c.property {
			from = answer
		}
		v := gjson.Get(from, c.path)
		if c.Shape != nil {
			v = gjson.Result{Type: gjson.String, Str: gjson.Get(cmp.Or(v.Raw, "null"), "@ugly").Raw}
		}
		appendValue(builders[i+1], v)
	}
	return !succeeded || r.Code == ""
}

// check says why an answer to a schema cannot fill its columns.
func (a answerColumns) check(answer, body string) (code, message string) {
	if gjson.Get(body, "choices.0.finish_reason").Str == openai.FinishLength {
		return codeCutShort, "the answer ended after " + gjson.Get(body, "usage.completion_tokens").Raw + " tokens; raise max_tokens in --params, and run the job again"
	} else if !gjson.Valid(answer) {
		return codeCutShort, "a stop string ended the answer; leave stop out of --params"
	}
	for _, c := range a {
		if v := gjson.Get(answer, c.path); c.property && !c.Shape.Holds(v) {
			return codeWrongType, fmt.Sprintf("the column %s, of type %v, cannot hold %.80s; bound that property in the schema", strconv.Quote(c.Name), c.Type, v.Raw)
		}
	}
	return "", ""
}

func appendValue(b array.Builder, v gjson.Result) {
	if v.Type == gjson.Null {
		b.AppendNull()
		return
	}
	switch b := b.(type) {
	case *array.StringBuilder:
		b.Append(v.Str)
	case *array.Int64Builder:
		b.Append(v.Int())
	case *array.Float64Builder:
		b.Append(v.Num)
	case *array.ListBuilder:
		raw, _ := base64.StdEncoding.DecodeString(v.Str) // the runner wrote it
		b.Append(true)
		if floats, ok := b.ValueBuilder().(*array.Float32Builder); ok {
			floats.AppendValues(arrow.Float32Traits.CastFromBytes(raw), nil)
		}
	}
}
