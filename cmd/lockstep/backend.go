package main

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/device/cpu"
	"lockstep/device/cuda/tuning"
	"lockstep/device/nvidia/inventory"
	"lockstep/job"
	"lockstep/job/placement"
	"lockstep/job/workload"
	"lockstep/launcher/rendezvous"
	"lockstep/rank"
	"lockstep/runner/generate"
)

// backend is a kind of device, with the group that goes with it.
type backend interface {
	// ranks is how many to start on this host, given how many the user asked for and the size of a replica. Either may be 0.
	ranks(asked, replica int) (int, error)
	limits() generate.Limits
	describe() workload.Hardware
	// examine makes the checks of a start-up and times the links. Every rank calls it, and describes its own part.
	examine(host collective.Group, part placement.Part, report io.Writer) error
}

// errNoCUDA is what a build without the cuda tag has in place of that back end.
var errNoCUDA = errors.New("this binary was built without CUDA; take the one in the cuda archive, or build one with scripts/build")

// hardware is the flags that say what the ranks run on.
type hardware struct {
	device, dtype, kernels *string
	gpuKernels             *string
	ranks, threads         int
	replica                int // --tensor-parallel-size, if the command has it
	shareGPUs, eager       bool
	deterministic          bool
	candidates             []tuning.Candidate
	trialTimeout           time.Duration
	oneReplica             bool // the command joins all its ranks
	forceCandidates        bool
	external               bool // a handler computes, with libraries of its own
}

func hardwareFlags(f *pflag.FlagSet) *hardware {
	h := &hardware{}
	h.device = choice(f, "device", "where the model runs; auto is cuda if there is a GPU", "auto", "cpu", "cuda")
	h.dtype = choice(f, "dtype", "arithmetic; auto multiplies in the weights' type where the device can; bfloat16 and float16 are auto, on weights of that type",
		"auto", "float32", "bfloat16", "float16", "float", "half")
	count(f, &h.ranks, maxRanks, "nproc-per-node", "ranks to start (default: one for each GPU, or one)")
	count(f, &h.threads, 4096, "threads", "threads for each CPU rank (default: its part of the permitted cores)")
	h.kernels = choice(f, "cpu-kernels", "instruction set, among those that this processor has", append([]string{cpu.Auto}, cpu.Kernels()...)...)
	h.gpuKernels = choice(f, "gpu-kernels", "for finding a fault: no-overlap starts a kernel only after the last, and plain also leaves out the tensor-core kernels",
		"auto", "no-overlap", "plain")
	f.BoolVar(&h.eager, "enforce-eager", false, "record no CUDA graphs")
	f.BoolVar(&h.deterministic, "deterministic", false, "give the same bits on a GPU whatever the batch and the number of ranks, more slowly; a CPU always does")
	h.candidateFlags(f)
	f.BoolVar(&h.shareGPUs, "share-gpus", false, "let several ranks use one GPU, slowly, for testing")
	return h
}

func (h *hardware) candidateFlags(f *pflag.FlagSet) {
	h.candidates, _ = tuning.Parse(nil) // the default
	words := []string{"all", "none"}
	for _, c := range tuning.All {
		words = append(words, string(c))
	}
	f.Var(chosen{checked{"list", "", func(list string) (err error) {
		h.candidates, err = tuning.Parse(strings.Split(list, ","))
		return err
	}}, words}, "gpu-candidates", "faster ways to run ops, which no real GPU has proven, to try at start-up: "+strings.Join(words, ", ")+"; no-NAME leaves one out")
	h.trialTimeout = 3 * time.Minute
	duration(f, &h.trialTimeout, h.trialTimeout, time.Second, "gpu-trial-timeout", "time after which a candidate's trial counts as failed")
	f.BoolVar(&h.forceCandidates, "force-gpu-candidates", false, "use those that pass their trial even where they are no faster, for testing")
}

// gpuLimits has the limits of a GPU. A deterministic one shards as a CPU does, so that no sum crosses ranks.
func (h *hardware) gpuLimits() generate.Limits {
	l := generate.GPULimits
	l.ReduceProjections = !h.deterministic
	return l
}

// wide reports whether all arithmetic is in float32. "float" is vLLM's other name for it.
func (h *hardware) wide() bool { return *h.dtype == "float32" || *h.dtype == "float" }

// arithmetic is --dtype in a job's identity, where equal settings have one name.
func (h *hardware) arithmetic() string {
	if h.wide() {
		return "float32"
	}
	return "auto"
}

// weightType is the type that --dtype requires of the weights, or 0 for any.
func (h *hardware) weightType() device.DType {
	return map[string]device.DType{"bfloat16": device.BF16, "float16": device.F16, "half": device.F16}[*h.dtype]
}

// onRanks picks the back end, which comes out the same in the launcher and in each rank, and runs body on the ranks.
func (h *hardware) onRanks(out *console, w *world, body func(context.Context, rank.Env, *rendezvous.Client, backend) int) error {
	env, isRank, err := ownEnv()
	if err != nil {
		return err
	}
	if isRank && *h.device != "cpu" {
		inventory.TakeInstance(env.LocalRank)
	}
	var b backend = cpuBackend{h}
	if *h.device == "cuda" || *h.device == "auto" && inventory.Present() {
		switch gpu, err := newCUDABackend(h, out.log); {
		case err == nil:
			b = gpu
		case *h.device == "cuda":
			out.log.Error(err.Error())
			return exit(job.ExitUsage)
		case h.external:
		case !errors.Is(err, errNoCUDA):
			out.log.Error("this host has a GPU, but " + err.Error() + "; to run without it, pass --device cpu")
			return exit(job.ExitUsage)
		case os.Getenv(launchedBySelf) == "" && env.Rank == 0:
			out.log.Warn("running on the CPU: this host has a GPU, but " + err.Error())
		}
	}
	if *h.device == "cpu" && os.Getenv(launchedBySelf) == "" && env.LocalRank == 0 && !h.external && inventory.Present() {
		out.log.Info("this host's GPUs stay idle, because of --device cpu")
	}
	if _, onCPU := b.(cpuBackend); w.monitor != nil {
		w.monitor.onCPU = onCPU && !h.external
	}
	ranks := h.ranks
	if !isRank {
		// Another launcher's task needs a GPU for its own rank only, and may see no more.
		if ranks, err = w.ownRanks(ranks, 0); err != nil {
			return err
		}
		if ranks, err = b.ranks(ranks, h.replica); err != nil {
			return err
		}
	}
	return w.onRanks(out, h.ranks, ranks, func(ctx context.Context, env rank.Env, agent *rendezvous.Client) int {
		return body(ctx, env, agent, b)
	})
}

// ownPart is what this rank of a group may use. Every rank calls it.
func ownPart(out *console, g collective.Host, env rank.Env, h workload.Hardware) (placement.Part, error) {
	gpus, err := h.GPUs()
	if err != nil {
		return placement.Part{}, err
	}
	resources, err := placement.OwnResources(env, gpus)
	if err != nil {
		return placement.Part{}, err
	}
	parts, notes, err := placement.DivideOver(g, resources, h.ShareGPUs)
	if err != nil {
		return placement.Part{}, err
	}
	for i := 0; i < len(notes) && rank.IsLead(g); i++ {
		out.log.Warn(notes[i])
	}
	return parts[g.Rank()], nil
}
