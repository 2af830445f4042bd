package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"regexp"
	"time"

	"github.com/spf13/cobra"

	"lockstep/internal/auth"
	"lockstep/internal/retry"
	"lockstep/job"
	"lockstep/source/feed/native"
	"lockstep/source/staging"
)

const (
	defaultOutage = 10 * time.Minute
	// workerRestarts is more than a run's, since a few subtasks in a row may each crash a sound worker.
	workerRestarts = 10
)

func workerCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "worker --server URL [--model MODEL | --handler COMMAND --capability NAME]",
		Short: "Add a group of ranks to a server's queue",
		Long: `Take work from a server, with the model sharded over ranks as in "run". Without --model or
--handler, the server chooses one, and may change it. The worker needs the server's ` + auth.TokenVar + `.

Exit codes: 0 drained, stopped or idle; 75 interrupted by a signal;
2 bad usage, or refused by the server; 1 anything else.`,
		Example: `  lockstep worker --server http://head:8000 --model HuggingFaceTB/SmolLM2-135M-Instruct
  lockstep worker --server http://head:8000 --handler "python dit.py" --capability dit --nproc-per-node 2
  srun lockstep worker --server http://head:8000 --idle-exit 10m --grace 25s
  lockstep worker --protocol lightx2v --server http://head:8080 --data_url /shared/data --handler "python dit.py" \
    --task t2v --model_cls wan2.1-1.3B --stage multi_stage --worker dit
  lockstep worker --protocol antgrid --server ws://head:3000/ws --allow-model chatglm=Qwen/Qwen3-0.6B`,
		Args: cobra.NoArgs,
	}
	var worker job.Worker
	var scratchIn string
	servers := &native.Feed{Outage: defaultOutage}

	f := cmd.Flags()
	f.SortFlags = false
	f.StringArrayVar(&servers.Servers, "server", nil, "the server's `URL`; repeat it for several on one database")
	f.Var(checked{"name", "", func(s string) error { return workerName(s, &worker.Name) }},
		"name", "by which the server knows this worker; a second of that name replaces it (default: the host's, and a random part)")
	duration(f, &worker.IdleExit, 0, 0, "idle-exit", "exit after this long without work (default: never)")
	duration(f, &worker.Grace, 0, 0, "grace", "after a signal, how long the work in hand may go on (default: hand it back at once)")
	duration(f, &servers.Outage, defaultOutage, 0, "server-timeout", "give up after this long without a server")
	f.StringVar(&scratchIn, "scratch-dir", "", "`folder` for subtasks' files, which all ranks of a replica must reach (default $TMPDIR)")
	ranks := newJobFlags(f)
	ranks.handler.forWorker()
	world := worldFlags(f, workerRestarts)
	world.monitor = newMonitorFlags(f, true)
	protocol := protocolFlags(f)

	cmd.RunE = func(*cobra.Command, []string) (err error) {
		worker.Feed, err = protocol.feed(servers.Servers, ranks, retry.Policy{Outage: servers.Outage, Log: out.log})
		if err == nil && worker.Feed == nil {
			worker.Feed, err = servers, cmp.Or(checkServers(servers.Servers), ranks.handler.checkWorker())
			ranks.handler.Options.Adapt = !f.Changed("prefetch")
		}
		if err != nil {
			return err
		}
		if ranks.model == "" && (ranks.name != "" || ranks.revision != "") {
			return errors.New("--served-model-name and --revision need --model, since the server may choose any of its models")
		}
		servers.Log, world.grace = out.log, worker.Grace
		return withScratch(out, scratchIn, &worker.Scratch, func() error {
			return ranks.run(out, world, worker.Run, common{"--protocol", *protocol.name},
				common{"--server", servers.Servers}, common{"--name", worker.Name}, common{"whether --model is given", ranks.model != ""},
				common{"--idle-exit", worker.IdleExit}, common{"--grace", worker.Grace})
		})
	}
	cmd.AddCommand(orderCommand(out, "drain"), orderCommand(out, "stop"))
	return cmd
}

func checkServers(servers []string) error {
	if len(servers) == 0 {
		return errors.New("--server is required")
	}
	for _, server := range servers {
		if _, err := auth.Address(server); err != nil {
			return fmt.Errorf("--server: %w", err)
		}
	}
	return nil
}

func workerName(s string, name *string) error {
	if *name = s; !regexp.MustCompile(`^\w[\w.-]{0,99}$`).MatchString(s) {
		return errors.New("want up to 100 letters, digits, dots, dashes and underscores")
	}
	return nil
}

// scratchVariable gives the ranks their launcher's scratch folder.
const scratchVariable = "LOCKSTEP_SCRATCH"

// withScratch sets scratch to a private folder in parent while run lasts. The launching
// process makes and removes it, so that a rank's crash leaves nothing behind.
func withScratch(out *console, parent string, scratch *string, run func() error) error {
	if *scratch = os.Getenv(scratchVariable); *scratch != "" && os.Getenv(launchedBySelf) != "" {
		return run()
	}
	dir, remove, err := staging.NewScratch(parent)
	if err != nil {
		return fmt.Errorf("cannot make a scratch folder; check --scratch-dir or TMPDIR: %w", err)
	}
	defer func() {
		if err := remove(); err != nil {
			out.log.Warn("cannot remove the scratch folder", "error", err)
		}
	}()
	*scratch = dir
	if err := os.Setenv(scratchVariable, dir); err != nil {
		return out.fail(err)
	}
	return run()
}
