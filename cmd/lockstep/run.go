package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"lockstep/job"
	"lockstep/source/batchfile"
)

func runCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run (--model MODEL | --handler COMMAND) -i IN -o OUT",
		Short: "Answer a table, or a file of OpenAI batch requests",
		Long: `Answer a file of OpenAI batch requests, with the model sharded over ranks.
With --template the input is a table in Parquet, CSV, TSV or JSONL, and the output is that table with columns of answers.
With --handler the ranks run a program of your own, on each row or JSON object.
The same command resumes a job that was interrupted, killed or partly failed.

Exit codes: 0 all succeeded; 3 finished, but some requests failed;
75 interrupted, run it again; 2 bad usage; 1 anything else.`,
		Example: `  lockstep run --model HuggingFaceTB/SmolLM2-135M-Instruct --nproc-per-node 2 -i examples/chat.jsonl -o out.jsonl
  lockstep run --model MODEL -i reviews.parquet -o judged.parquet --template judge.jinja --schema verdict.json
  lockstep run --handler "python examples/handlers/allreduce.py" --nproc-per-node 2 -i examples/handlers/vectors.jsonl -o sums.jsonl`,
		Args:       flagsOnly,
		SuggestFor: []string{"run-batch"},
	}
	cmd.SetFlagErrorFunc(explainVLLMFlag)
	var batch job.Batch

	f := cmd.Flags()
	f.SortFlags = false
	input := inputFlags{set: f}
	f.StringArrayVarP(&input.Inputs, "input-file", "i", nil,
		"JSONL `file` of requests, or - for standard input; or a table's file, folder, glob or s3:// URL, which may be repeated")
	f.StringVarP(&batch.Files.Output, "output-file", "o", "", "JSONL `file` of results, or - to stream them; or a table: .parquet, .jsonl, .csv or .tsv")
	input.addRequestFlags(&batch)
	dry := f.Bool("dry-run", false, "only check the input and count its tokens; needs no weights and no -o")
	f.BoolVar(&batch.Files.RedoChanged, "redo-changed", false, "run edited requests again, and move the answers to them and to removed ones into OUT.dropped-N")
	f.BoolVar(&batch.Files.Overwrite, "overwrite", false, "discard all earlier results; leave it out to resume")
	f.Var(&batch.Files.Shard, "shard", "answer only part I of N of the input, from 0; give each part its own output")
	f.Var(&batch.MaxFailures, "max-failures", "failed requests that still give exit code 0")
	ranks := newJobFlags(f)
	ranks.handler.forRun()
	world := worldFlags(f, 3)
	world.monitor = newMonitorFlags(f, true)

	cmd.RunE = func(*cobra.Command, []string) error {
		if batch.Files.AnyObject = ranks.handler.given(); ranks.model == "" && !ranks.handler.given() {
			return errors.New("--model is required, or else --handler")
		}
		if err := ranks.handler.check(); err != nil {
			return err
		}
		if err := cmp.Or(input.apply(&batch), refuseURL("output-file", batch.Files.Output)); err != nil {
			return err
		} else if batch.Files.Output == "" && !*dry {
			return errors.New("--output-file is required")
		}
		batch.Files.Log = out.log
		batch.Files.FileFields = ranks.handler.Options.Files.Inputs
		if ranks.model != "" {
			batch.Files.Models = []string{cmp.Or(ranks.name, ranks.model), ranks.model}
		}
		if *dry {
			for _, name := range []string{"metrics-addr", "metrics-file", "summary", "trace"} {
				if f.Changed(name) {
					return fmt.Errorf("--dry-run starts no ranks, so --%s would have nothing to report; leave one of them out", name)
				}
			}
			return dryRun(out, batch, ranks)
		}
		world.monitor.input, world.monitor.Output = batch.Files.Input, batch.Files.Output
		world.MeetingFile = batch.Files.Output + ".rendezvous"
		batch.Files.Outer = outerJobs()
		return withStreams(out, world, &batch.Files, func() error {
			if err := ranks.handler.prepare(&batch); err != nil {
				return err
			}
			return ranks.run(out, world, batch.Run, append(input.common(batch),
				common{"--shard", &batch.Files.Shard}, common{"--overwrite", batch.Files.Overwrite},
				common{"--redo-changed", batch.Files.RedoChanged}, common{"--max-failures", &batch.MaxFailures})...)
		})
	}
	return cmd
}

// outerJobs lists the Slurm job and the launcher, torchrun or `lockstep launch`, that this command runs under.
func outerJobs() (jobs []batchfile.OuterJob) {
	// An agent's ranks get a run id and a restart count of their own, so it passes these on under other names.
	const runID, restarts = "LOCKSTEP_OUTER_RUN_ID", "LOCKSTEP_OUTER_RESTART_COUNT"
	if os.Getenv(launchedBySelf) == "" {
		_ = os.Setenv(runID, os.Getenv("TORCHELASTIC_RUN_ID")) // the names are valid
		_ = os.Setenv(restarts, os.Getenv("TORCHELASTIC_RESTART_COUNT"))
	}
	if id := os.Getenv("SLURM_JOB_ID"); id != "" {
		jobs = append(jobs, batchfile.OuterJob{ID: "Slurm job " + id, Rerun: cmp.Or(os.Getenv("SLURM_RESTART_COUNT"), "0") != "0"})
	}
	if count := os.Getenv(restarts); count != "" {
		jobs = append(jobs, batchfile.OuterJob{ID: "launch " + cmp.Or(os.Getenv(runID), "none"), Rerun: count != "0"})
	}
	return jobs
}
