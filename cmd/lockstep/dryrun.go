package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/excerpt"
	"lockstep/job"
	"lockstep/job/workload"
	"lockstep/model/checkpoint"
	"lockstep/model/hub"
	"lockstep/model/modeldir"
	"lockstep/source/batchfile"
)

// dryRun checks a batch's input in this process, and prints what it finds.
func dryRun(out *console, batch job.Batch, flags *jobFlags) error {
	if err := batchfile.CheckInput(batch.Files.Input); err != nil {
		return out.failOnFiles(err)
	}
	checker, err := flags.checker(out)
	if err != nil {
		return out.failOnFiles(err)
	}
	announceTerminal(out, batch.Files.Input)
	found, err := batchfile.DryRun(early.Stopping, batch.Files, checker)
	if err != nil {
		return out.failOnFiles(err)
	}
	if _, err := os.Stdout.WriteString(describeFindings(found, checker != nil)); err != nil {
		return out.fail(err)
	}
	if found.Bad > 0 && !batch.MaxFailures.Covers(found.Bad, found.Good+found.Bad) {
		return exit(job.ExitSomeFailed)
	}
	return nil
}

// checker checks the model, of which it fetches no more than the configuration, the tokenizer and the weights' headers.
// With no model there is none.
func (j *jobFlags) checker(out *console) (checker batchfile.Checker, err error) {
	if j.model == "" {
		return nil, nil
	}
	engine := workload.Models{WeightType: j.weightType(), Answers: j.options()}
	checkTensors := func(dir string, weights *checkpoint.Checkpoint) error {
		facts, err := engine.CheckTensors(workload.Folder{Dir: dir, Ranks: max(j.replica, 1)}, weights)
		if err == nil {
			out.log.Info("model checked", facts...)
		}
		return err
	}
	update, stop := out.display.Downloads(out.log)
	defer stop()
	dir, err := hub.Resolve(early.Stopping, j.model, hub.Options{
		Revision: j.revision, Progress: update, Log: out.log, NoWeights: true, CheckHeaders: checkTensors,
		Check: func(dir string) (err error) {
			checker, err = engine.Checker(dir)
			return err
		},
	})
	if err != nil {
		return nil, err
	}
	missing := len(checkpoint.Missing(dir)) > 0
	if missing && dir != j.model {
		return checker, nil // they are on the hub, where Resolve has checked their headers
	}
	weights, err := checkpoint.Open(dir)
	if missing && err != nil && !errors.Is(err, checkpoint.ErrGGUF) {
		out.log.Warn("the model's weights were not checked, and a run needs them", "error", err)
		return checker, nil
	}
	if err != nil {
		return nil, modeldir.Refuse(err)
	}
	return checker, errors.Join(checkTensors(dir, weights), weights.Close())
}

func describeFindings(f batchfile.Findings, counted bool) string {
	var text strings.Builder
	for _, bad := range f.Listed {
		fmt.Fprintf(&text, "line %d: %s: %s\n", bad.Number, bad.Failure.Code, excerpt.Line(bad.Failure.Message))
	}
	if more := f.Bad - len(f.Listed); more > 0 {
		fmt.Fprintf(&text, "and %s more\n", humanize.Comma(int64(more)))
	}
	fmt.Fprintf(&text, "requests: %s good, %s bad\n", humanize.Comma(int64(f.Good)), humanize.Comma(int64(f.Bad)))
	if counted {
		fmt.Fprintf(&text, "prompt tokens: %s; the longest prompt has %s\noutput tokens: at most %s\n",
			humanize.Comma(f.PromptTokens), humanize.Comma(f.LongestPrompt), humanize.Comma(f.MaxOutputTokens))
	}
	return text.String()
}
