package main

import (
	"context"
	"errors"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"lockstep/collective"
	"lockstep/launcher/rendezvous"
	"lockstep/observe/collbench"
	"lockstep/rank"
)

func benchCommand(out *console) *cobra.Command {
	bench := &cobra.Command{
		Use: "bench", Short: "Measure this host or allocation", Example: "  lockstep bench model llama-3.1-8b\n  lockstep bench collective", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return errors.New("name a benchmark: collective or model") },
	}
	bench.AddCommand(benchCollectiveCommand(out), benchModelCommand(out))
	return bench
}

func benchCollectiveCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "collective",
		Short:   "Time the collectives between CPU ranks, on one host or several",
		Long:    "Time the collectives, and print a line for each figure: NAME BYTES MICROSECONDS.",
		Example: "  lockstep bench collective\n  lockstep bench collective --op allreduce --bytes 64KiB --iters 1000",
		Args:    cobra.NoArgs,
	}
	var config collbench.Config
	var ranks int
	count(cmd.Flags(), &ranks, maxRanks, "nproc-per-node", "ranks to start (default 2)")
	cmd.Flags().StringVar(&config.Op, "op", "", "only this `op`: barrier, broadcast, allgather or allreduce")
	size(cmd.Flags(), &config.Bytes, "bytes", "only this size (default: 4KiB to 16MiB)")
	count(cmd.Flags(), &config.Iters, 1<<40, "iters", "calls to time (default: enough for a steady figure)")
	transport := choice(cmd.Flags(), "transport", "auto shares memory within a host; tcp treats each rank as a host", "auto", "tcp")
	world := worldFlags(cmd.Flags(), 0)
	cmd.RunE = func(*cobra.Command, []string) error {
		if err := config.Validate(); err != nil {
			return err
		}
		return world.onRanks(out, ranks, 2, func(ctx context.Context, env rank.Env, agent *rendezvous.Client) int {
			machine := ""
			if *transport == "tcp" {
				env.LocalSize, machine = 1, strconv.Itoa(env.Rank)
			}
			group := world.groupConfig(env, agent)
			group.Machine = machine
			return together(ctx, out, agent, group, func(g collective.Group) error { return collbench.Run(g, config, os.Stdout) })
		})
	}
	return cmd
}
