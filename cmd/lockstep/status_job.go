package main

import (
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/observe/metrics"
)

// jobScreen shows the hosts of one job.
func jobScreen(targets []string, asJSON bool) screen[metrics.Report] {
	var hosts []func(context.Context) (metrics.Report, error)
	for _, target := range targets {
		hosts = append(hosts, metrics.Find(target))
	}
	return screen[metrics.Report]{
		read: func() (all metrics.Report, err error) {
			for _, read := range hosts {
				r, err := read(early.Stopping)
				if err != nil {
					return all, err
				}
				if err := all.Merge(r); err != nil {
					return all, err
				}
			}
			return all, nil
		},
		print: func(w io.Writer, now metrics.Report, earlier *metrics.Report) {
			if earlier == nil {
				earlier = &metrics.Report{Seconds: now.Seconds - now.LoopSeconds()}
			}
			paces := now.Judge(earlier.Ranks)
			if asJSON {
				_ = writeJSONLine(w, now) // to a buffer
				return
			}
			printProgress(w, now, *earlier)
			printRanks(w, now.Ranks, paces)
		},
	}
}

func printProgress(w io.Writer, now, earlier metrics.Report) {
	done, failed := now.Requests["succeeded"], now.Requests["failed"]
	if j := now.Job; j != nil {
		fmt.Fprintf(w, "progress: %s/%s done, %s failed%s\n", humanize.Comma(j.Kept+done), humanize.Comma(j.Requests), humanize.Comma(failed),
			timeLeft(j.Remaining, done, now.LoopSeconds()))
	} else if now.Requests != nil {
		fmt.Fprintf(w, "progress: %s done, %s failed, %s cancelled\n", humanize.Comma(done), humanize.Comma(failed), humanize.Comma(now.Requests["cancelled"]))
	}
	tally := func(r metrics.Report) (results, ticks, held int64) {
		for _, k := range r.Ranks {
			if k.Lead != nil && k.Loop != nil {
				results, ticks, held = results+k.Lead.Results, ticks+k.Ticks, held+k.Lead.Running+k.Lead.Waiting
			}
		}
		return results, ticks, held
	}
	results, ticks, held := tally(now)
	resultsBefore, ticksBefore, heldBefore := tally(earlier)
	if seconds := now.Seconds - earlier.Seconds; ticks == ticksBefore && min(held, heldBefore) > 0 {
		fmt.Fprintf(w, "throughput: none; there is work, but no tick has ended for %v\n", inSeconds(seconds))
	} else if ticks > 0 {
		printThroughput(w, results-resultsBefore, now.PromptTokens+now.OutputTokens-earlier.PromptTokens-earlier.OutputTokens, seconds)
	}
	fmt.Fprintf(w, "running for %v\n\n", inSeconds(now.Seconds))
}

func printRanks(w io.Writer, ranks []metrics.Rank, paces []metrics.Pace) {
	rows := newTable(w, slices.Concat([]any{"RANK", "STATE", "RESTARTS", "RUNNING", "WAITING", "KV", "GPU"}, paceHeadings)...)
	for i, k := range ranks {
		state, load := "down", []any{"", "", ""}
		if k.Up {
			state = "up"
		}
		if l := k.Lead; l != nil {
			if load = []any{l.Running, l.Waiting, ""}; l.KVUsage != nil {
				load[2] = fmt.Sprintf("%.0f%%", 100**l.KVUsage)
			}
		}
		rows.row(slices.Concat([]any{k.Rank, state, k.Restarts}, load, []any{k.GPU[:min(len(k.GPU), 12)]}, paceCells(paces[i], k.Verdict))...)
	}
	_ = rows.Flush() // to a buffer
}
