package main

import (
	"fmt"
	"os"
	"strings"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/excerpt"
	"lockstep/job"
	"lockstep/source/batchfile"
)

// dryRun checks a batch's input in this process, and prints what it finds.
func dryRun(out *console, batch job.Batch, flags *jobFlags) error {
	if err := batchfile.CheckInput(batch.Files.Input); err != nil {
		return out.failOnFiles(err)
	}
	checker, needs, err := flags.checkModel(out)
	if err != nil {
		return out.failOnFiles(err)
	}
	announceTerminal(out, batch.Files.Input)
	found, err := batchfile.DryRun(early.Stopping, batch.Files, checker)
	if err != nil {
		return out.failOnFiles(err)
	}
	if _, err := os.Stdout.WriteString(describeFindings(found, checker != nil) + needs); err != nil {
		return out.fail(err)
	}
	if found.Bad > 0 && !batch.MaxFailures.Covers(found.Bad, found.Good+found.Bad) {
		return exit(job.ExitSomeFailed)
	}
	return nil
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
