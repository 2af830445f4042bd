package main

import (
	"fmt"
	"io"
	"slices"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/observe/metrics"
	"lockstep/service/httpapi"
)

func serverScreen(c *caller) screen[httpapi.Status] {
	return screen[httpapi.Status]{
		read: func() (httpapi.Status, error) { return c.Status(early.Stopping) },
		print: func(w io.Writer, now httpapi.Status, earlier *httpapi.Status) {
			if c.json {
				_ = writeJSONLine(w, now) // to a buffer
				return
			}
			before := map[string]httpapi.Worker{}
			if earlier != nil {
				for _, k := range earlier.Workers {
					before[k.ID] = k
				}
				printFleetProgress(w, now, before, now.Time.Sub(earlier.Time).Seconds())
			}
			printStatus(w, now)
			printFleetRanks(w, now.Workers, before)
		},
	}
}

func printFleetProgress(w io.Writer, now httpapi.Status, before map[string]httpapi.Worker, seconds float64) {
	var unfinished, results, tokens int64
	for _, q := range now.Queues {
		unfinished += int64(q.Waiting + q.Queued + q.Running)
	}
	for _, k := range now.Workers {
		// What a new worker has done is not known to lie within these seconds, and a restarted one counts from 0.
		if was, known := before[k.ID]; known {
			results += max(k.Pace.Results-was.Pace.Results, 0)
			tokens += max(k.PromptTokens+k.OutputTokens-was.PromptTokens-was.OutputTokens, 0)
		}
	}
	fmt.Fprintf(w, "progress: %s subtasks unfinished%s\n", humanize.Comma(unfinished), timeLeft(unfinished, results, seconds))
	printThroughput(w, results, tokens, seconds)
}

// printFleetRanks compares ranks only within a replica, since workers differ in their work and their hardware.
func printFleetRanks(w io.Writer, workers []httpapi.Worker, before map[string]httpapi.Worker) {
	if !slices.ContainsFunc(workers, func(k httpapi.Worker) bool { return len(k.Pace.Busy) > 0 }) {
		return
	}
	fmt.Fprintln(w)
	rows := newTable(w, slices.Concat([]any{"WORKER", "RANK"}, paceHeadings)...)
	for _, k := range workers {
		paces := metrics.ReplicaPaces(k.Pace, before[k.ID].Pace)
		for i, verdict := range metrics.Judge(paces) {
			rows.row(slices.Concat([]any{k.ID, k.Pace.First + i}, paceCells(paces[i], verdict))...)
		}
	}
	_ = rows.Flush() // to a buffer
}
