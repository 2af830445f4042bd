package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"lockstep/job"
	"lockstep/source/batchfile"
	"lockstep/source/table"
	"lockstep/source/table/tablefile"
)

// inputFlags is the flags of `run` that say what its input is, and how that becomes requests.
type inputFlags struct {
	table.Options
	set *pflag.FlagSet
}

func (in *inputFlags) addRequestFlags(batch *job.Batch) {
	f := in.set
	f.StringVar(&in.Template, "template", "", "Jinja `file` that makes a prompt of each row of a table, as in {{ review }}")
	f.StringVar(&in.System, "system", "", "text `file` with the system message of every row")
	f.StringVar(&in.QueryTemplate, "query-template", "", "Jinja `file` that makes a reranker's query of each row (default: the column query)")
	f.StringVar(&batch.Defaults.Schema, "schema", "", "`file` with the JSON schema of every answer; a table gets a column for each property")
	f.StringSliceVar(&batch.Defaults.Labels, "labels", nil, "give the probability of each of these `labels` as the whole answer, as in yes,no")
	f.StringVar(&batch.Defaults.Params, "params", "", "`JSON` with defaults for every request, such as '{\"max_tokens\": 200}'")
	f.StringVar(&in.IDColumn, "id-column", "", "the `column` by which a resume knows a row (default: its number)")
	f.StringVar(&in.ColumnPrefix, "column-prefix", "", "`text` to put before the name of each column that is added")
	count(f, &batch.Files.Limit, 1<<31-2, "limit", "answer only the first so many rows or requests; a full run keeps those answers")
}

// isTable is true with a template, and for a handler whose input or output can only be a table.
func (in *inputFlags) isTable(files batchfile.Options) bool {
	if !files.AnyObject {
		return in.Template != ""
	}
	tabular := func(path string) bool {
		format, _ := tablefile.FormatOf(path)
		return format != 0 && format != tablefile.JSONL
	}
	return len(in.Inputs) > 1 || !tablefile.IsOneFile(in.Inputs[0]) || tabular(in.Inputs[0]) || tabular(files.Output) || in.IDColumn != "" || in.ColumnPrefix != ""
}

// apply names a batch's input, and refuses the flags that would have no effect on it.
func (in *inputFlags) apply(batch *job.Batch) error {
	files := &batch.Files
	if in.Inputs = slices.Compact(in.Inputs); len(in.Inputs) == 0 || slices.Contains(in.Inputs, "") {
		return errors.New("--input-file is required")
	}
	if files.Input = in.Inputs[0]; !in.isTable(*files) {
		return in.checkRequestFile()
	}
	for _, path := range in.Inputs {
		if err := refuseURL("input-file", path); err != nil && !strings.HasPrefix(path, "s3://") {
			return err
		}
	}
	if more := len(in.Inputs) - 1; more > 0 {
		files.Input = fmt.Sprintf("%s and %d more", files.Input, more)
	}
	if batchfile.IsStream(files.Output) {
		return errors.New("a table's job keeps its answers beside its output, so -o must name a file")
	} else if files.Output != "" {
		files.Store = table.StorePath(files.Output)
	}
	batch.Table = &in.Options
	return nil
}

func (in *inputFlags) checkRequestFile() error {
	for _, name := range []string{"system", "query-template", "id-column", "column-prefix"} {
		if in.set.Changed(name) {
			return fmt.Errorf("--%s is for a table, and needs --template", name)
		}
	}
	if len(in.Inputs) > 1 {
		return errors.New("-i takes several files only for a table, with --template; to answer several files of requests, pipe them in with cat and -i -")
	}
	return refuseURL("input-file", in.Inputs[0])
}

// common leaves out the contents of the files, which only the last rank reads.
func (in *inputFlags) common(batch job.Batch) []common {
	return []common{
		{"--input-file", in.Inputs[1:]}, {"--template", in.Template}, {"--system", in.System}, {"--query-template", in.QueryTemplate},
		{"--schema", batch.Defaults.Schema}, {"--labels", batch.Defaults.Labels}, {"--params", batch.Defaults.Params},
		{"--id-column", in.IDColumn}, {"--column-prefix", in.ColumnPrefix}, {"--limit", batch.Files.Limit},
	}
}
