package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/service/httpapi"
)

func statusCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "status [--watch] [JOB]...",
		Short: "Show the progress and the ranks of a job, or a server's queues and workers",
		Long: `Show a server's queues, workers and ranks, or else a running job's progress and ranks.
JOB is the output file of a run, or the --metrics-addr of a run, a worker or a launch.
A run that is not going on on this host is shown from its files alone.
Give an address for each host to see them together. A rank that holds the others back is marked.`,
		Example: `  lockstep status --watch out.jsonl
  lockstep status --watch node1:9400 node2:9400
  lockstep status --server http://head:8000
  lockstep serve --model Qwen/Qwen3-0.6B & lockstep status --wait`,
	}
	watch, every := cmd.Flags().BoolP("watch", "w", false, "keep showing it, until Ctrl-C or the end of the job"), 2*time.Second
	duration(cmd.Flags(), &every, every, 100*time.Millisecond, "interval", "time between the updates of --watch")
	wait := cmd.Flags().Bool("wait", false, "first wait until the server is ready; fail if what holds its address does not have your token")
	cmd.Args = func(_ *cobra.Command, jobs []string) error {
		if len(jobs) > 0 && cmd.Flags().Changed("server") {
			return errors.New("give a job or --server, not both")
		} else if len(jobs) > 0 && *wait {
			return errors.New("--wait is for a server; to follow a job, use --watch")
		} else if !*watch && cmd.Flags().Changed("interval") {
			return errors.New("--interval needs --watch")
		}
		return nil
	}
	return calling(cmd, out, func(c *caller, jobs []string) error {
		if !*watch {
			every = 0
		}
		if len(jobs) > 0 {
			return showJob(c, jobs, every)
		}
		if *wait {
			if err := c.AwaitReady(early.Stopping); err != nil {
				return err
			}
		}
		err := serverScreen(c).show(c, every)
		if errors.Is(err, syscall.ECONNREFUSED) && !cmd.Flags().Changed("server") {
			out.log.Info("to see a run rather than a server, name its output file or its --metrics-addr")
		}
		return err
	})
}

// printStatus leaves errors to w, which must keep the first.
func printStatus(w io.Writer, s httpapi.Status) {
	fmt.Fprintf(w, "models: %s\npipelines: %s\n\n", orNone(s.Models), orNone(s.Pipelines))
	if len(s.Queues) == 0 {
		fmt.Fprintln(w, "nothing is queued")
	} else {
		rows := newTable(w, "QUEUE", "RUNNER", "PRIORITY", "WAITING", "QUEUED", "RUNNING", "WORKERS")
		for _, q := range s.Queues {
			name := q.Batch
			if q.Pipeline != "" {
				name = q.Pipeline + "/" + q.Stage
			}
			rows.row(name, q.Runner, q.Priority, q.Waiting, q.Queued, q.Running, q.Workers)
		}
		_ = rows.Flush()
	}
	for _, q := range s.Queues {
		if q.Reason != "" {
			fmt.Fprintf(w, "%s waits: %s\n", printable(q.Batch), printable(q.Reason))
		}
	}
	if fmt.Fprintln(w); len(s.Workers) == 0 {
		fmt.Fprintln(w, "there are no workers")
		return
	}
	rows := newTable(w, "WORKER", "STATE", "RUNS", "RANKS", "SEEN", "LOAD", "LAG", "CPU", "MEMORY", "GPU")
	for _, k := range s.Workers {
		gpu := ""
		if k.GPUMemory > 0 {
			gpu = fmt.Sprintf("%.0f%%, %s", k.GPUPercent, humanize.IBytes(uint64(k.GPUMemory)))
		}
		rows.row(k.ID, k.State, cmp.Or(k.Orders.Model, k.Model, k.Handler), k.Ranks, fmt.Sprint(brief(s.Time.Sub(k.Seen)), " ago"),
			fmt.Sprintf("%d/%d", k.Leases, k.Slots), brief(k.Lag), fmt.Sprintf("%.0f%%", k.CPUPercent), humanize.IBytes(uint64(k.Vitals.Memory)), gpu)
	}
	_ = rows.Flush()
}

func orNone(list []string) string { return cmp.Or(printable(strings.Join(list, ", ")), "none") }
