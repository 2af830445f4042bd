package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
	"github.com/spf13/cobra"
	"github.com/tidwall/gjson"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/service/httpapi"
	"lockstep/source/batchfile"
)

// submission is the flags of `task submit`.
type submission struct {
	httpapi.Submission
	key, file string
	inputs    map[string]string // paths, by name
	fields    []string          // of each task's params, which hold the paths of its own inputs
}

func taskSubmitCommand(out *console) *cobra.Command {
	s := &submission{inputs: map[string]string{}}
	cmd := &cobra.Command{
		Use:   "submit --pipeline NAME|--handler NAME [PARAMS | -i FILE]",
		Short: "Queue a task, or one for each line of a file, and print their ids",
		Example: `  lockstep task submit --pipeline i2v --input image=cat.png '{"prompt": "it yawns"}'
  lockstep task submit --handler upscale -i params.jsonl --key monday | xargs lockstep task result --wait
  lockstep task submit --pipeline i2v --input-field image -i shots.jsonl`,
		Args: cobra.MatchAll(cobra.MaximumNArgs(1), func(_ *cobra.Command, args []string) error { return s.read(args) }),
	}
	f := cmd.Flags()
	f.StringVar(&s.Pipeline, "pipeline", "", "`name` of one of the server's pipelines")
	f.StringVar(&s.Handler, "handler", "", "`name` that a handler's workers announce")
	f.StringVarP(&s.file, "input-file", "i", "", "JSONL `file` with the params of a task on each line, or - for standard input")
	f.Var(checked{"NAME=PATH", "", s.addInput}, "input", "upload a file as one of the pipeline's inputs; may be repeated")
	names(f, &s.fields, "input-field", "field of each line that holds the path of the input of that name, which is uploaded; may be repeated")
	f.StringVar(&s.key, "key", "", "with the same `key`, the command can be run again and queues nothing twice")
	f.IntVar(&s.Priority, "priority", 0, "from -999 to 999; higher runs sooner")
	return calling(cmd, out, s.submit)
}

func (s *submission) addInput(flag string) error {
	name, path, _ := strings.Cut(flag, "=")
	if name == "" || path == "" || s.inputs[name] != "" {
		return errors.New("want NAME=PATH, with each name once")
	}
	s.inputs[name] = path
	return checkUpload(path)
}

func checkUpload(path string) error {
	info, err := os.Stat(path)
	if err == nil && info.IsDir() {
		return errors.New("it is a folder; name a file")
	}
	return err
}

// addTask adds a task whose Inputs are paths, until submit has uploaded them.
func (s *submission) addTask(params []byte, key string) error {
	task := httpapi.NewTask{Params: params, Key: key, Inputs: maps.Clone(s.inputs)}
	for _, name := range s.fields {
		path := gjson.GetBytes(params, gjson.Escape(name)).Str
		if path == "" {
			return fmt.Errorf("the field %q must hold the path of a file", name)
		}
		if err := checkUpload(path); err != nil {
			return fmt.Errorf("input %q: %s", name, printable(err.Error()))
		}
		task.Inputs[name] = path
	}
	s.Tasks = append(s.Tasks, task)
	return nil
}

// read makes all the tasks before any is sent, so that a bad line queues nothing.
func (s *submission) read(args []string) error {
	switch {
	case (s.Pipeline == "") == (s.Handler == ""):
		return errors.New("give either --pipeline or --handler")
	case s.file != "" && len(args) > 0:
		return errors.New("give either the params or -i")
	case s.Handler != "" && len(s.fields) > 0:
		return errors.New("--input-field needs --pipeline, which declares the inputs")
	case slices.ContainsFunc(s.fields, func(name string) bool { return s.inputs[name] != "" }):
		return errors.New("give each input either with --input or with --input-field")
	case s.file == "":
		params := bytes.TrimSpace([]byte(append(args, "{}")[0]))
		if !jsontext.Value(params).IsValid() || params[0] != '{' {
			return errors.New(`the params must be a JSON object, such as '{"prompt": "Hello"}'; for a file of them, use -i`)
		}
		return s.addTask(params, s.key)
	}
	input, name := io.Reader(os.Stdin), "standard input"
	if s.file != "-" {
		file, err := os.Open(s.file)
		if err != nil {
			return err
		}
		defer file.Close()
		input, name = file, s.file
	}
	var bad error // a fault of the whole file, which comes last, says more
	err := batchfile.Read(early.Stopping, name, input, true, func(l batchfile.Line) error {
		if bad != nil {
			return nil
		}
		key := ""
		if s.key != "" {
			key = s.key + "/" + l.ID
		}
		if l.Failure != nil {
			bad = l.Failure
		} else {
			bad = s.addTask(l.Payload, key)
		}
		if bad != nil {
			bad = fmt.Errorf("%s, line %d: %w", name, l.Number, bad)
		}
		return nil
	})
	if err != nil {
		return err
	}
	return bad
}

// upload stores each file once, however many tasks name it, and puts its id in place of its path.
func (s *submission) upload(c *caller) (err error) {
	ids := map[string]string{}
	for _, task := range s.Tasks {
		for name, path := range task.Inputs {
			if ids[path] == "" {
				if ids[path], err = c.Upload(early.Stopping, path, s.key); err != nil {
					return fmt.Errorf("upload %s: %w", path, err)
				}
			}
			task.Inputs[name] = ids[path]
		}
	}
	return nil
}

func (s *submission) submit(c *caller, _ []string) error {
	if err := s.upload(c); err != nil {
		return err
	}
	receipt, err := c.Submit(early.Stopping, s.Submission)
	form := map[bool]string{false: "%d\n", true: `{"id":%d}` + "\n"}[c.json]
	for _, id := range receipt.IDs {
		fmt.Fprintf(c.stdout, form, id)
	}
	for _, runner := range receipt.Unserved {
		c.out.log.Warn("no worker has this runner at present, so the work waits for one", "runner", runner)
	}
	if err != nil && len(receipt.IDs) > 0 {
		return fmt.Errorf("only the first %d of %d tasks are known to be queued: %w", len(receipt.IDs), len(s.Tasks), err)
	}
	return err
}
