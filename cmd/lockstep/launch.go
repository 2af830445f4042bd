package main

import (
	"context"
	"errors"
	"os"
	"syscall"

	"github.com/spf13/cobra"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/launcher"
)

func launchCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "launch [flags] PROGRAM [ARGS]",
		Short: "Run any program as several ranks, as torchrun does",
		Long: `Run copies of a program, on one host or several, with torchrun's flags, variables and logs.
A .py file or -m MODULE runs under Python, and anything else directly.
A flag's default can be set in the environment: PET_NPROC_PER_NODE for --nproc-per-node.

If a rank fails the others are stopped, and the exit code is that of the first to fail.
No descendant outlives the launcher.`,
		Example: `  lockstep launch --nproc-per-node 2 sh -c 'echo rank $RANK of $WORLD_SIZE'
  lockstep launch --nnodes 2 --node-rank 0 --master-addr host0 --nproc-per-node gpu train.py`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("name the PROGRAM to run, after the flags")
			}
			return nil
		},
	}
	flags := newLaunchFlags(cmd.Flags())
	monitor := newMonitorFlags(cmd.Flags(), false)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := flags.config(args, out.log)
		if err != nil {
			return err
		}
		cfg.Stdin, cfg.Stdout, cfg.Stderr, cfg.Logger = os.Stdin, os.Stdout, os.Stderr, out.log
		cfg.LastAct, cfg.Signals = true, early.Take()
		return monitor.around(out, &cfg, func() error { return launchProgram(cmd.Context(), out, cfg) })
	}
	return cmd
}

func launchProgram(ctx context.Context, out *console, cfg launcher.Config) error {
	self := isSelf(cfg.Program)
	if self {
		// The ranks are agents, and one that exits with 1 may only have lost another, so that is no verdict.
		cfg.StopSignal, cfg.Verdicts, cfg.Final = syscall.SIGTERM, finalCodes, finalCodes
	}
	err := launcher.Run(ctx, cfg)
	if err == nil || errors.As(err, new(*launcher.UsageError)) {
		return err
	}
	if path := os.Getenv("TORCHELASTIC_ERROR_FILE"); path != "" {
		if err := launcher.WriteErrorFile(path, err); err != nil {
			out.log.Warn("cannot write TORCHELASTIC_ERROR_FILE", "error", err)
		}
	}
	if self {
		return out.conclude(err)
	}
	failed := out.fail(err)
	if coded := interface{ ExitCode() int }(nil); errors.As(err, &coded) {
		return exit(coded.ExitCode())
	}
	return failed
}
