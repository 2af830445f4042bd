package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"lockstep/collective"
	"lockstep/device/cpu"
	"lockstep/internal/limits"
	"lockstep/internal/version"
	"lockstep/launcher/rendezvous"
	"lockstep/observe/collbench"
	"lockstep/rank"
)

func doctorCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check that this host or allocation can run a job",
		Long: `Start the ranks as "run" would, and print what each finds: its device, library versions,
the start-up checks of kernels and collectives, and measured link speeds. The exit code is 0 if all is well.`,
		Example: "  lockstep doctor\n  lockstep doctor --device cuda --nproc-per-node 2",
		Args:    cobra.NoArgs,
	}
	hardware := hardwareFlags(cmd.Flags())
	hardware.oneReplica = true
	world := worldFlags(cmd.Flags(), 0)
	cmd.RunE = func(*cobra.Command, []string) error {
		return hardware.onRanks(out, world, func(ctx context.Context, env rank.Env, agent *rendezvous.Client, b backend) int {
			return together(ctx, out, agent, world.groupConfig(env, agent), func(g collective.Group) error {
				var report bytes.Buffer
				if slices.Index(g.Hosts(), g.Hosts()[g.Rank()]) == g.Rank() { // the first on its host
					fmt.Printf("lockstep %s, %s, %s; %d permitted cores; CPU kernels: %s\n",
						version.Version, runtime.Version(), runtime.GOARCH, limits.CPUs(), strings.Join(cpu.Kernels(), ", "))
				}
				if hostCount(g) > 1 {
					name, _ := os.Hostname() // Join has needed it
					fmt.Fprintf(&report, "host\t%s, reached at %s\n", name, agent.Host())
				}
				part, err := ownPart(out, g, env, b.describe())
				if err != nil {
					return err
				}
				if err := b.examine(g, part, &report); err != nil {
					printReport(g, &report)
					return err
				}
				for turn := range g.Size() {
					if turn == g.Rank() {
						printReport(g, &report)
					}
					g.Barrier()
				}
				if rank.IsLead(g) && g.Err() == nil {
					where := ""
					if hosts := hostCount(g); hosts > 1 {
						where = fmt.Sprintf(", on %d hosts", hosts)
					}
					fmt.Printf("ready to run on %d ranks%s\n", g.Size(), where)
				}
				return g.Err()
			})
		})
	}
	return cmd
}

func hostCount(g collective.Host) int { return slices.Max(g.Hosts()) + 1 }

// timeAllReduce adds a line to the lead's report, from what a benchmark prints there.
func timeAllReduce(report io.Writer, link string, size int, bench func(collbench.Config, io.Writer) error) error {
	var line strings.Builder
	if err := bench(collbench.Config{Op: "allreduce", Bytes: size, Iters: 20}, &line); err != nil || line.Len() == 0 {
		return err
	}
	var micros float64
	_, err := fmt.Sscanf(line.String(), "allreduce %d %g", &size, &micros)
	fmt.Fprintf(report, "%s\tall-reduce of %s in %.1f µs, %s/s\n", link, humanize.IBytes(uint64(size)), micros, humanize.Bytes(uint64(float64(size)/micros*1e6)))
	return err
}

// printReport aligns a rank's tab-separated lines, and writes them at once so that they do not mix with another's.
func printReport(g collective.Host, report io.Reader) {
	var table bytes.Buffer
	w := tabwriter.NewWriter(&table, 0, 0, 2, ' ', 0)
	_, _ = io.Copy(w, report) // memory to memory
	_ = w.Flush()
	if table.Len() > 0 {
		fmt.Printf("rank %d\n  %s\n", g.Rank(), strings.ReplaceAll(strings.TrimSpace(table.String()), "\n", "\n  "))
	}
}
