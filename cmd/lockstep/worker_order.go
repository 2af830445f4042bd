package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/internal/auth"
	"lockstep/source/worker"
)

// orderCommand is `worker drain` or `worker stop`.
func orderCommand(out *console, verb string) *cobra.Command {
	cmd := &cobra.Command{
		Use: verb + " ID|--all",
		Short: map[string]string{
			"drain": "Have workers finish what they hold, and exit",
			"stop":  "Have workers hand back what they hold, and exit",
		}[verb],
		Example: fmt.Sprintf("  lockstep worker %[1]s node7-k3m2xq\n  lockstep worker %[1]s --all --server http://head:8000", verb),
		Args:    cobra.MaximumNArgs(1),
	}
	server := serverFlag(cmd.Flags())
	all := cmd.Flags().Bool("all", false, "every worker of the server")
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		// To the server, no ID means all.
		if *all == (len(args) == 1) || slices.Contains(args, "") {
			return errors.New("give either a worker's ID, as `lockstep status` lists them, or --all")
		}
		if _, err := auth.Address(*server); err != nil {
			return fmt.Errorf("--server: %w", err)
		}
		token, err := auth.Token()
		if err != nil {
			return out.fail(err)
		}
		n, err := worker.Order(early.Stopping, *server, token, append(args, "")[0], verb == "stop")
		if err != nil {
			return out.fail(withWayToServer(err))
		}
		fmt.Printf("workers told to %s: %d\n", verb, n)
		return nil
	}
	return cmd
}
