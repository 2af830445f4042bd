package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/job"
	"lockstep/service/httpapi"
	"lockstep/service/store"
)

func taskCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "task",
		Short: "Submit tasks to a server, and follow them",
		Long: `Submit tasks of pipelines and handlers to a server, and follow them. These commands need the server's token.

Exit codes: 0 done; 3 a task that was waited for, or whose result was asked for, has not succeeded;
75 interrupted, and the tasks go on; 2 bad usage; 1 anything else.`,
		Example: `  id=$(lockstep task submit --handler upscale '{"factor": 2}')
  lockstep task result --wait $id`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}
	cmd.AddCommand(taskSubmitCommand(out), taskGetCommand(out), taskListCommand(out), taskResultCommand(out),
		taskChangeCommand(out, "cancel", "Stop tasks, whether they are queued or running"),
		taskChangeCommand(out, "resume", "Queue again the stages of failed or cancelled tasks that did not succeed"))
	return cmd
}

// taskIDs checks that the arguments are ids, and puts them in ids.
func taskIDs(ids *[]int64) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		for _, arg := range args {
			id, err := strconv.ParseInt(arg, 10, 56)
			if err != nil || id < 1 {
				return fmt.Errorf("%q is not a task's id, which is a number that `lockstep task list` shows", arg)
			}
			*ids = append(*ids, id)
		}
		if len(args) == 0 {
			return errors.New("give the id of at least one task")
		}
		return nil
	}
}

func taskGetCommand(out *console) *cobra.Command {
	var ids []int64
	cmd := &cobra.Command{Use: "get ID...", Short: "Show tasks, stage by stage", Example: "  lockstep task get --wait 17", Args: taskIDs(&ids)}
	wait := cmd.Flags().Bool("wait", false, "wait until they have ended")
	return calling(cmd, out, func(c *caller, _ []string) error {
		var tasks []httpapi.Task
		var outcome error
		err := c.Tasks(early.Stopping, ids, *wait, func(t httpapi.Task) error {
			if *wait && t.Status != store.Succeeded {
				outcome = exit(job.ExitSomeFailed)
			}
			if c.json {
				return c.printJSON(t)
			}
			tasks = append(tasks, t)
			return nil
		})
		if err == nil && !c.json {
			err = c.printStages(tasks)
		}
		return cmp.Or(err, outcome)
	})
}

func (c *caller) printStages(tasks []httpapi.Task) error {
	rows := newTable(c.stdout, "ID", "STAGE", "RUNNER", "STATUS", "ATTEMPT", "WORKER", "TIME", "NOTE")
	for _, t := range tasks {
		for _, s := range t.Stages {
			rows.row(t.ID, s.Name, s.Runner, s.Status, s.Attempt, s.Worker, elapsed(s.Started, s.Ended, s.Status), cmp.Or(string(s.Progress), cause(s.Error)))
		}
	}
	return rows.Flush()
}

func elapsed(from, to time.Time, status store.Status) any {
	if !status.Ended() {
		to = time.Now()
	}
	if from.IsZero() || to.IsZero() {
		return ""
	}
	return brief(to.Sub(from))
}

// cause is the start of a failure's message; --json has all of it.
func cause(f *httpapi.Failure) string {
	if f == nil {
		return ""
	}
	return fmt.Sprintf("%s: %.200s", f.Code, f.Message)
}

func taskListCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List tasks, newest first", Example: "  lockstep task list --status failed --limit 100", Args: cobra.NoArgs}
	status := choice(cmd.Flags(), "status", "only tasks with this status", "any", "queued", "running", "succeeded", "failed", "cancelled")
	limit := 20
	count(cmd.Flags(), &limit, math.MaxInt32, "limit", "most tasks to list")
	return calling(cmd, out, func(c *caller, _ []string) error {
		if *status == "any" {
			*status = ""
		}
		tasks, more, err := c.List(early.Stopping, *status, limit)
		if err != nil {
			return err
		} else if more {
			out.log.Info("there are older tasks; raise --limit to see them")
		}
		return c.printTasks(tasks)
	})
}

func (c *caller) printTasks(tasks []httpapi.Task) error {
	if c.json {
		for _, t := range tasks {
			if err := c.printJSON(t); err != nil {
				return err
			}
		}
		return nil
	}
	rows := newTable(c.stdout, "ID", "RUNS", "STATUS", "SUBMITTED", "TIME", "KEY", "ERROR")
	for _, t := range tasks {
		rows.row(t.ID, cmp.Or(t.Pipeline, string(t.Stages[0].Runner)), t.Status, t.Created.Local().Format(time.DateTime),
			elapsed(t.Created, t.Ended, t.Status), t.Key, cause(t.Error))
	}
	return rows.Flush()
}

func taskChangeCommand(out *console, verb, short string) *cobra.Command {
	var ids []int64
	cmd := &cobra.Command{Use: verb + " ID...", Short: short, Example: "  lockstep task " + verb + " 17 18", Args: taskIDs(&ids)}
	return calling(cmd, out, func(c *caller, _ []string) (outcome error) {
		var tasks []httpapi.Task
		for _, id := range ids {
			t, err := c.Change(early.Stopping, id, verb)
			if errors.As(err, new(*httpapi.Error)) { // a refusal of one leaves the others to do
				outcome = out.fail(err)
			} else if err != nil {
				return err
			} else {
				tasks = append(tasks, t)
			}
		}
		if tasks == nil {
			return outcome
		}
		return cmp.Or(c.printTasks(tasks), outcome)
	})
}
