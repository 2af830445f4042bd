package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"lockstep/collective"
	"lockstep/job"
	"lockstep/job/workload"
	"lockstep/launcher/rendezvous"
	"lockstep/model/modeldir"
	"lockstep/model/preset"
	"lockstep/model/roofline"
	"lockstep/rank"
	"lockstep/runner/generate"
)

// defaultLoads are, on a GPU, the lengths for which TensorRT-LLM publishes figures, and one stream.
var defaultLoads = map[string][]roofline.Load{
	"cuda": {
		{Requests: 3000, Input: 128, Output: 128}, {Requests: 1000, Input: 1000, Output: 1000},
		{Requests: 500, Input: 2048, Output: 128}, {Requests: 1, Input: 8, Output: 500},
	},
	"cpu": {{Requests: 16, Input: 64, Output: 16}, {Requests: 1, Input: 8, Output: 16}},
}

// modelBench is the arguments of `bench model`.
type modelBench struct {
	*hardware
	shape        string
	loads        []roofline.Load
	quantization *quantizationFlags
	limits       generate.Limits
	maxModelLen  int
	asJSON       bool
}

func benchModelCommand(out *console) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "model SHAPE",
		Short: "Time a model's shape on random weights, with no download",
		Long: `Time one replica of a model, sharded over all the ranks, with its queue kept full. SHAPE is a folder with a config.json, or else one of:
  ` + strings.Join(preset.Names(), ", ") + `
It prints the output tokens a second of each load and, on GPUs, their share of the roofline.`,
		Example: "  lockstep bench model llama-3.1-70b\n  lockstep bench model llama-3.1-8b --nproc-per-node 1 -q fp8 --kv-cache-dtype fp8 --load 3000:128:128",
		Args:    cobra.ExactArgs(1), ValidArgs: preset.Names(),
	}
	f := cmd.Flags()
	m := &modelBench{hardware: hardwareFlags(f), quantization: newQuantizationFlags(f)}
	m.oneReplica = true
	limitFlags(f, &m.limits)
	count(f, &m.maxModelLen, 1<<24, "max-model-len", "most tokens in prompt and output together (default: the model's limit)")
	f.Var(checked{"N:IN:OUT[:SHARED]", "", m.addLoad}, "load",
		"requests, their tokens in and out, and how many of those in all start with; may be repeated (default: three batches and one stream)")
	f.BoolVar(&m.asJSON, "json", false, "print a line of JSON for each load")
	world := worldFlags(f, 0)
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		m.shape = args[0]
		if _, err := os.Stat(m.shape); err != nil && !slices.Contains(preset.Names(), m.shape) {
			return fmt.Errorf("%q is neither a folder nor one of %s", m.shape, strings.Join(preset.Names(), ", "))
		}
		if err := m.checkSharing(m.limits); err != nil {
			return err
		}
		return m.onRanks(out, world, func(ctx context.Context, env rank.Env, agent *rendezvous.Client, b backend) int {
			bench, err := m.open(b, env.Size)
			if err != nil {
				if env.Rank == env.Size-1 {
					out.log.Error(err.Error())
				}
				return job.ExitUsage
			}
			return together(ctx, out, agent, world.groupConfig(env, agent), func(g collective.Group) error {
				err := m.time(out, g, env, b.describe(), bench)
				if err != nil {
					g.Abort(err)
				}
				return errors.Join(err, bench.Close())
			})
		})
	}
	return cmd
}

func (m *modelBench) addLoad(text string) error {
	var l roofline.Load
	parts, fields := strings.Split(text, ":"), []*int{&l.Requests, &l.Input, &l.Output, &l.Shared}
	if len(parts) < 3 || len(parts) > len(fields) {
		return errors.New("write it as 3000:128:128, or with a shared prefix as 256:2128:256:2000")
	}
	for i, part := range parts {
		if err := wholeNumber(part, fields[i]); err != nil {
			return err
		}
	}
	if min(l.Requests, l.Input, l.Output) < 1 || max(l.Requests, l.Input, l.Output) > 1<<24 || l.Shared < 0 || l.Shared >= l.Input {
		return errors.New("the first three numbers must be from 1 to 16777216, and the shared tokens fewer than those in")
	}
	m.loads = append(m.loads, l)
	return nil
}

func (m *modelBench) open(b backend, ranks int) (*workload.Bench, error) {
	dir, h := m.shape, b.describe()
	if _, err := os.Stat(dir); err != nil {
		if dir, err = os.MkdirTemp("", "lockstep-bench-"); err != nil {
			return nil, err
		}
		defer os.RemoveAll(dir)
		if err := preset.Write(m.shape, dir); err != nil {
			return nil, err
		}
	}
	if m.loads == nil {
		m.loads = defaultLoads[h.Kind]
	}
	answers := generate.Options{Options: modeldir.Options{MaxModelLen: m.maxModelLen, Quantization: m.quantization.asked()}}
	return workload.Models{Hardware: h, WeightType: m.weightType(), Answers: answers, Limits: m.limits.Or(b.limits())}.OpenBench(dir, ranks, m.loads)
}

func (m *modelBench) time(out *console, g collective.Group, env rank.Env, h workload.Hardware, bench *workload.Bench) error {
	start := time.Now()
	part, err := ownPart(out, g, env, h)
	if err != nil {
		return err
	}
	facts, err := bench.Load(g, part)
	if err != nil {
		return err
	}
	if limit := bench.Machine; limit.Bandwidth > 0 {
		facts = append(facts, "copies", humanize.Bytes(uint64(limit.Bandwidth))+"/s", "bfloat16", flops(limit.Flops), "fp8", flops(limit.FP8Flops))
	}
	if rank.IsLead(g) {
		out.log.Info("model made", append(facts, "ranks", g.Size(), "took", time.Since(start).Round(10*time.Millisecond))...)
	}
	for i, load := range m.loads {
		figure, err := bench.Time(load)
		if err == nil && rank.IsLead(g) {
			err = m.print(figure, i == 0, g.Size())
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (m *modelBench) print(f workload.Figure, first bool, ranks int) error {
	if m.asJSON {
		return json.NewEncoder(os.Stdout).Encode(f)
	}
	const row = "%8v %7v %7v %7v %9v %10v %10v %10v %9v %8v %10v\n"
	if first {
		fmt.Printf(row, "requests", "in", "out", "shared", "seconds", "out tok/s", "per rank", "middle", "roofline", "at once", "preempted")
	}
	rate := func(r float64) string { return humanize.CommafWithDigits(r, 1) }
	share := "-"
	if f.Share > 0 {
		share = fmt.Sprintf("%.0f%%", 100*f.Share)
	}
	_, err := fmt.Printf(row, f.Requests, f.Input, f.Output, f.Shared, fmt.Sprintf("%.2f", f.Seconds),
		rate(f.Rate), rate(f.Rate/float64(ranks)), rate(f.MiddleRate), share, f.MostRunning, f.Preemptions)
	return err
}

func flops(perSecond float64) string { return humanize.SIWithDigits(perSecond, 1, "FLOP/s") }
