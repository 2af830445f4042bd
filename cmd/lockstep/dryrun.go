package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/excerpt"
	"lockstep/internal/permanent"
	"lockstep/job"
	"lockstep/runner"
	"lockstep/source/batchfile"
	"lockstep/text/openai"
)

// dryRun checks a batch's input in this process, and prints what it finds.
func dryRun(out *console, batch job.Batch, flags *jobFlags) error {
	found, checker, needs, err := examine(out, batch, flags)
	if err != nil {
		return out.failOnFiles(err)
	}
	unit, first := "line", ""
	if batch.Table != nil {
		unit, first = "row", describeFirst(found.First, checker)
	}
	if _, err := os.Stdout.WriteString(first + describeFindings(found, unit, checker != nil) + needs); err != nil {
		return out.fail(err)
	}
	if found.Bad > 0 && !batch.MaxFailures.Covers(found.Bad, found.Good+found.Bad) {
		return exit(job.ExitSomeFailed)
	}
	return nil
}

func examine(out *console, batch job.Batch, flags *jobFlags) (found batchfile.Findings, checker batchfile.Checker, needs string, err error) {
	ctx := early.Stopping
	announceTerminal(out, batch.Files.Input)
	if batch.Table == nil {
		err = batchfile.CheckInput(batch.Files.Input)
	} else if batchfile.IsStream(batch.Files.Input) {
		err = permanent.Usage(errors.New("a dry run reads a table more than once, so -i must name a file"))
	}
	if err != nil {
		return found, nil, "", err
	}
	rows, err := batch.Prepare(ctx)
	if err == nil {
		checker, needs, err = flags.checkModel(out)
	}
	switch {
	case err != nil:
	case rows == nil:
		found, err = batchfile.DryRun(ctx, batch.Files, checker)
	case checker != nil:
		found, err = rows.DryRun(ctx, checker.Task(), checker)
	default:
		found, err = rows.DryRun(ctx, runner.Task{URL: openai.ChatURL}, nil)
	}
	return found, checker, needs, err
}

// describeFirst shows what the model or the handler would read for a table's first good row.
func describeFirst(payload []byte, checker batchfile.Checker) string {
	if payload == nil {
		return ""
	}
	prompt := string(payload)
	if checker != nil {
		prompt = checker.Prompt(payload)
	}
	text := "the first prompt:\n"
	for line := range strings.SplitSeq(prompt, "\n") {
		text += "  | " + excerpt.Line(line) + "\n"
	}
	return text
}

func describeFindings(f batchfile.Findings, unit string, counted bool) string {
	var text strings.Builder
	for _, bad := range f.Listed {
		fmt.Fprintf(&text, "%s %d: %s: %s\n", unit, bad.Number, bad.Failure.Code, excerpt.Line(bad.Failure.Message))
	}
	if more := f.Bad - len(f.Listed); more > 0 {
		fmt.Fprintf(&text, "and %s more\n", humanize.Comma(int64(more)))
	}
	fmt.Fprintf(&text, "requests: %s good, %s bad\n", humanize.Comma(int64(f.Good)), humanize.Comma(int64(f.Bad)))
	if f.Answered > 0 {
		fmt.Fprintf(&text, "left to do: %s, if the %s stored answers are of this model and these settings\n", humanize.Comma(int64(max(f.Good-f.Answered, 0))), humanize.Comma(int64(f.Answered)))
	}
	if counted {
		fmt.Fprintf(&text, "prompt tokens: %s; the longest prompt has %s\noutput tokens: at most %s\n",
			humanize.Comma(f.PromptTokens), humanize.Comma(f.LongestPrompt), humanize.Comma(f.MaxOutputTokens))
	}
	return text.String()
}
