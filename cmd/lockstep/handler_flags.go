package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"lockstep/internal/auth"
	"lockstep/job"
	"lockstep/job/workload"
	"lockstep/runner/handler"
	"lockstep/source/antgrid"
	"lockstep/source/batchfile"
	"lockstep/source/lightx2v"
)

const mostPrefetch = 1 << 16

// modelOnly are the flags that a handler could not honour.
var modelOnly = []string{
	"model", "revision", "tokenizer", "chat-template", "served-model-name", "seed", "max-model-len", "generation-config", "dtype", "cpu-kernels",
	"max-num-seqs", "max-num-batched-tokens", "kv-cache-memory-bytes", "quantization", "kv-cache-dtype", "gpu-kernels", "enforce-eager",
	"template", "system", "query-template", "schema", "labels", "params",
}

// handlerFlags is the flags that run a user's own program in place of a model.
type handlerFlags struct {
	workload.Handler
	set   *pflag.FlagSet
	names []string // of those that need --handler
}

func newHandlerFlags(f *pflag.FlagSet) *handlerFlags {
	h := &handlerFlags{set: f}
	h.Secrets = []string{auth.TokenVar, apiKeyVariable, lightx2v.SecretVar, dataVariable, antgrid.TokenVar, antgrid.PasswordVar}
	o := &h.Options
	f.Var(checked{"command", "", func(s string) error {
		if o.Command = s; strings.TrimSpace(s) == "" {
			return errors.New(`want a command, such as "python handler.py"`)
		}
		return nil
	}}, "handler", "shell command that each rank keeps running, in place of --model")
	o.BatchSize, o.MaxCrashes = 1, handler.DefaultMaxCrashes
	h.define(func(f *pflag.FlagSet) {
		count(f, &o.BatchSize, 1<<16, "batch-size", "most subtasks that a handler gets at once")
		duration(f, &o.Timeout, handler.DefaultTimeout, 0, "handler-timeout", "how long a batch may take")
		duration(f, &o.StartTimeout, handler.DefaultTimeout, 0, "handler-start-timeout", "how long a handler may take to load")
		duration(f, &o.Grace, handler.DefaultGrace, 0, "handler-grace", "how long a handler may take to heed a cancel, or to exit at the end")
		count(f, &o.MaxCrashes, 1<<30, "handler-max-crashes", "give up once this many subtasks in a row have crashed a handler or timed out")
	})
	return h
}

// define adds flags that need --handler.
func (h *handlerFlags) define(add func(*pflag.FlagSet)) {
	own := pflag.NewFlagSet("", pflag.ContinueOnError)
	own.SortFlags = false
	add(own)
	own.VisitAll(func(flag *pflag.Flag) { h.names = append(h.names, flag.Name) })
	h.set.AddFlagSet(own)
}

// forRun adds the flags of a handler that answers a file.
func (h *handlerFlags) forRun() {
	h.Ahead = true
	h.define(func(f *pflag.FlagSet) {
		files := &h.Options.Files
		names(f, &files.Inputs, "handler-input", "field of each line that holds the path of an input file; may be repeated")
		names(f, &files.Outputs, "handler-output", "file that the handler must write for each line; may be repeated")
		f.StringVar(&files.Dir, "output-dir", "", "`folder` that keeps those files, as FOLDER/ID/NAME (default: OUT.files)")
		f.StringVar(&h.Version, "handler-version", "", "`text` that a resumed job must repeat (default: a digest of the command and its scripts)")
	})
}

// forWorker adds the flags of a handler that works for a server.
func (h *handlerFlags) forWorker() {
	h.define(func(f *pflag.FlagSet) {
		names(f, &h.Capabilities, "capability", "by which tasks and stages ask for this handler; may be repeated")
		f.Var(checked{"N", "", func(s string) error {
			if wholeNumber(s, &h.Options.Prefetch) != nil || h.Options.Prefetch > mostPrefetch {
				return fmt.Errorf("want a whole number from 0 to %d", mostPrefetch)
			}
			return nil
		}}, "prefetch", "subtasks to take beyond one batch (default: from a Lockstep server, some while they prove quick; else none)")
	})
}

// names defines a flag that adds a name to a list each time that it is given.
func names(f *pflag.FlagSet, list *[]string, name, usage string) {
	f.Var(checked{"name", "", func(s string) error {
		if !regexp.MustCompile(`^\w[\w.-]{0,199}$`).MatchString(s) {
			return errors.New("want up to 200 letters, digits, dots, dashes and underscores")
		}
		if !slices.Contains(*list, s) {
			*list = append(*list, s)
		}
		return nil
	}}, name, usage)
}

func (h *handlerFlags) given() bool { return h.Options.Command != "" }

// check refuses the flags that would have no effect.
func (h *handlerFlags) check() error {
	if i := slices.IndexFunc(h.names, h.set.Changed); i >= 0 && !h.given() {
		return fmt.Errorf("--%s needs --handler", h.names[i])
	}
	if i := slices.IndexFunc(modelOnly, h.set.Changed); i >= 0 && h.given() {
		return fmt.Errorf("--%s is for a model that Lockstep runs itself, and does not go with --handler; a handler's own options go in its command", modelOnly[i])
	}
	return nil
}

// checkWorker is check for a worker.
func (h *handlerFlags) checkWorker() error {
	if h.given() && len(h.Capabilities) == 0 {
		return errors.New("--handler needs --capability NAME, by which tasks and stages ask for it")
	}
	return h.check()
}

// prepare completes a batch for its handler, if it has one.
func (h *handlerFlags) prepare(batch *job.Batch) error {
	if !h.given() {
		return nil
	}
	files, streamed := &h.Options.Files, batch.Files.Streamed()
	files.Source = cmp.Or(batch.Files.Spool.Input, batch.Files.Input)
	if info, err := os.Stat(files.Source); err == nil && info.IsDir() {
		files.Source += "/*" // a folder's mode says nothing of its files, and what comes of no file is private
	}
	results := batch.Files.ResultsPath()
	if err := h.placeOutputs(batch.Files); err != nil {
		return err
	}
	begun := !streamed && (exists(results) || exists(batchfile.PartialPath(results)))
	batch.Files.Vet = handler.NewSurvey(*files, begun).Vet
	if modules := h.Modules(batchfile.ModulesPath(results)); modules != nil && !streamed {
		h.Options.Modules, batch.Files.Modules = modules, modules
	}
	return nil
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// placeOutputs settles where the output files of a batch go.
func (h *handlerFlags) placeOutputs(batch batchfile.Options) (err error) {
	switch files := &h.Options.Files; {
	case len(files.Outputs) == 0 && files.Dir != "":
		return errors.New("--output-dir needs --handler-output, which names the files")
	case len(files.Outputs) > 0 && files.Dir == "" && batch.Streamed():
		return errors.New("the results go to a stream, so --handler-output needs --output-dir")
	case len(files.Outputs) > 0:
		files.Dir, err = filepath.Abs(cmp.Or(files.Dir, batch.Output+".files"))
		files.Job = jobName(*files, batch)
	}
	return err
}

// jobName is the way from a job's folder of files to its output, which stays the same when both are moved.
// A job whose results go to a stream is known by its input, and by the files that it writes.
func jobName(files handler.Files, batch batchfile.Options) string {
	wayTo := func(path string) string {
		path, _ = filepath.Abs(path)            // if it fails, so does the job
		way, _ := filepath.Rel(files.Dir, path) // both are absolute
		return way
	}
	if !batch.Streamed() {
		return wayTo(batch.Output)
	}
	input := "-"
	if batch.Spool.Input == "" {
		input = wayTo(batch.Input)
	}
	return fmt.Sprint(input, " ", slices.Sorted(slices.Values(files.Outputs)))
}

// common leaves out the command, in which a path may differ between hosts.
func (h *handlerFlags) common() []common {
	o := h.Options
	return []common{
		{"whether --handler is given", h.given()}, {"--batch-size", o.BatchSize}, {"--handler-timeout", o.Timeout}, {"--handler-start-timeout", o.StartTimeout},
		{"--handler-grace", o.Grace}, {"--handler-max-crashes", o.MaxCrashes}, {"--handler-input", o.Files.Inputs}, {"--handler-output", o.Files.Outputs},
		{"--output-dir", o.Files.Dir}, {"--handler-version", h.Version}, {"--capability", h.Capabilities}, {"--prefetch", o.Prefetch},
		{"whether --prefetch is given", h.set.Changed("prefetch")},
	}
}
