package table

import (
	"context"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/tidwall/gjson"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"lockstep/source/batchfile"
	"lockstep/text/grammar"
)

// DefaultFlags is the flags that give every request of a job parameters, whether its input is a table or a file of requests.
type DefaultFlags struct {
	Params string // JSON
	Schema string // a file
	Labels []string
}

// Defaults is what DefaultFlags come to.
type Defaults struct {
	Params batchfile.Params
	object gjson.Result
	schema []byte
	labels []string
}

// Load reads and checks the flags.
func (f DefaultFlags) Load(ctx context.Context) (*Defaults, error) {
	var members []string
	if f.Params != "" {
		if _, err := batchfile.ParseParams([]byte(f.Params)); err != nil {
			return nil, refuse("--params: %w", err)
		}
		for key, value := range gjson.Parse(f.Params).ForEach {
			members = append(members, key.Raw+":"+value.Raw)
		}
	}
	if f.Schema != "" {
		text, err := readText("--schema", f.Schema)
		if err != nil {
			return nil, err
		}
		schema := jsontext.Value(text)
		if err := schema.Compact(); err != nil {
			return nil, refuse("--schema: %s is not valid JSON: %w", f.Schema, err)
		} else if err := grammar.Check(ctx, string(schema)); err != nil {
			return nil, refuse("--schema: %s: %w", f.Schema, err)
		}
		members = append(members, `"response_format":{"type":"json_schema","json_schema":{"name":"answer","schema":`+string(schema)+"}}")
	}
	if f.Labels != nil {
		labels := make([]string, len(f.Labels))
		for i, label := range f.Labels {
			labels[i] = strings.TrimSpace(label)
		}
		list, _ := json.Marshal(labels) // they are strings
		members = append(members, `"labels":`+string(list))
	}
	object := "{" + strings.Join(members, ",") + "}"
	params, err := batchfile.ParseParams([]byte(object))
	if err != nil {
		return nil, refuse("--params sets what --schema or --labels does: %w", err)
	}
	d := &Defaults{Params: params, object: gjson.Parse(object)}
	d.schema = []byte(d.object.Get("response_format.json_schema.schema").Raw)
	for _, label := range d.object.Get("labels").Array() {
		d.labels = append(d.labels, label.Str)
	}
	return d, nil
}

// withoutColumn has the parameters that a row's template sets, or that ask for more than a table has a column for.
var withoutColumn = []string{
	"messages", "prompt", "input", "text_1", "text_2", "allow_special_tokens", "encoding_format",
	"n", "logprobs", "top_logprobs", "prompt_logprobs", "echo", "return_token_ids", "stream",
}

func (d *Defaults) checkForTable() error {
	for key, value := range d.object.ForEach {
		neutral := key.Str == "n" && value.Num == 1 || value.Type == gjson.False && key.Str != "allow_special_tokens"
		if slices.Contains(withoutColumn, key.Str) && !neutral {
			return refuse("--params: a table's job cannot take %q; for that, write a file of requests", key.Str)
		}
	}
	return nil
}

// readText reads a file that somebody may have saved from an editor.
func readText(flag, path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", refuse("%s takes a file: %w", flag, err)
	}
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(data))
	if err != nil || !utf8.ValidString(text) || strings.Contains(text, "\x00") {
		return "", refuse("%s: %s is not UTF-8 text; save it as that", flag, path)
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), nil
}
