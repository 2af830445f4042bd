package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/pflag"

	"lockstep/collective"
	"lockstep/device/cpu"
	"lockstep/internal/version"
	"lockstep/job"
	"lockstep/job/workload"
	"lockstep/launcher/rendezvous"
	"lockstep/rank"
	"lockstep/runner/generate"
	"lockstep/source/batchfile"
)

// jobFlags is the flags of `run` and `worker` that say what the ranks run, and on what.
type jobFlags struct {
	*hardware
	model, revision, name string
	tokenizer             string
	answers               generate.Options
	defaults              *string
	quantization          *quantizationFlags
	limits                generate.Limits
	handler               *handlerFlags
}

func newJobFlags(f *pflag.FlagSet) *jobFlags {
	j := &jobFlags{}
	f.StringVar(&j.model, "model", "", "Hugging Face `name` or folder")
	f.StringVar(&j.revision, "revision", "", "branch, tag or `commit` of a Hugging Face model (default main)")
	f.StringVar(&j.tokenizer, "tokenizer", "", "Hugging Face `name` or folder whose tokenizer and chat template replace the model's")
	f.StringVar(&j.answers.ChatTemplate, "chat-template", "", "Jinja `file` that replaces the chat template")
	f.StringVar(&j.name, "served-model-name", "", "the model's `name` in responses (default: as in --model)")
	f.Int64Var(&j.answers.Seed, "seed", 0, "with its custom_id, seeds a request that has no seed")
	count(f, &j.answers.MaxModelLen, 1<<24, "max-model-len", "most tokens in prompt and output together, or in an input to embed (default: the model's limit)")
	j.defaults = choice(f, "generation-config", "vllm leaves out the sampling defaults in generation_config.json", "auto", "vllm")

	j.hardware = hardwareFlags(f)
	j.quantization = newQuantizationFlags(f)
	count(f, &j.replica, maxRanks, "tensor-parallel-size", "ranks that share one copy of the model (default: on GPUs, what is expected to be fastest; to generate on a CPU, those of a host)")
	limitFlags(f, &j.limits)
	j.handler = newHandlerFlags(f)
	return j
}

func limitFlags(f *pflag.FlagSet, l *generate.Limits) {
	count(f, &l.MaxSeqs, 1<<14, "max-num-seqs", "most requests running at once (default: 128 on a CPU, 1024 on a GPU)")
	count(f, &l.MaxBatchedTokens, 1<<17, "max-num-batched-tokens", "most tokens in one step (default: 512 on a CPU, 8192 on a GPU)")
	size(f, &l.KVBytes, "kv-cache-memory-bytes", "KV cache for each rank (default: most of the memory that is left)")
}

// checkSharing refuses ranks that would compete for a GPU's memory.
func (h *hardware) checkSharing(l generate.Limits) error {
	if h.shareGPUs && l.KVBytes == 0 && !h.external {
		return errors.New("--share-gpus needs --kv-cache-memory-bytes, or each rank would take all that is free")
	}
	return nil
}

// options is how a model answers, but for its name.
func (j *jobFlags) options() generate.Options {
	o := j.answers
	o.NeutralDefaults = *j.defaults == "vllm"
	o.Quantization = j.quantization.asked()
	return o
}

// engine picks what the ranks run.
func (j *jobFlags) engine(h workload.Hardware, limits generate.Limits) workload.Engine {
	if j.handler.given() {
		j.handler.Threads = j.threads
		return j.handler.Handler
	}
	arithmetic := []batchfile.Setting{{Name: "dtype", Value: j.arithmetic()}}
	if *j.kernels != cpu.Auto {
		arithmetic = append(arithmetic, batchfile.Setting{Name: "cpu-kernels", Value: *j.kernels})
	}
	if j.deterministic && h.Kind == "cuda" {
		arithmetic = append(arithmetic, batchfile.Setting{Name: "deterministic", Value: "true"})
	}
	return workload.Models{Hardware: h, Arithmetic: arithmetic, WeightType: j.weightType(), Answers: j.options(), Limits: limits}
}

// common is something that must be the same on every host. The model's path, threads and the number of ranks need not.
type common struct {
	name  string
	value any
}

// run has each rank do its part, launching the ranks first if this process is not one.
func (j *jobFlags) run(out *console, w *world, part func(context.Context, job.World, job.Options) int, more ...common) error {
	if j.external = j.handler.given(); j.external && len(j.handler.Capabilities) > 0 {
		j.name = j.handler.Capabilities[0]
	}
	if err := j.checkSharing(j.limits); err != nil {
		return err
	}
	return j.onRanks(out, w, func(ctx context.Context, env rank.Env, agent *rendezvous.Client, b backend) int {
		h, limits := b.describe(), j.limits.Or(b.limits())
		recorder := record(out, env.Rank, &h)
		o := job.Options{
			Engine: j.engine(h, limits), Hardware: h, Model: j.model, Revision: j.revision, Tokenizer: j.tokenizer, Name: j.name, ReplicaSize: j.replica,
			Patience: cmp.Or(w.stallTimeout, collective.DefaultStallTimeout), Log: out.log, Display: out.display, Recorder: recorder,
		}
		for _, c := range slices.Concat(j.handler.common(), []common{
			{"the version of Lockstep", version.Version}, {"--device", h.Kind}, {"--dtype", j.arithmetic()}, {"--cpu-kernels", *j.kernels},
			{"--revision", j.revision}, {"--served-model-name", j.name}, {"--seed", j.answers.Seed}, {"--max-model-len", j.answers.MaxModelLen},
			{"--generation-config", *j.defaults}, {"--tensor-parallel-size", j.replica}, {"--max-num-seqs", limits.MaxSeqs},
			{"--max-num-batched-tokens", limits.MaxBatchedTokens}, {"--kv-cache-memory-bytes", limits.KVBytes},
			{"--quantization", j.quantization.asked().Method}, {"--kv-cache-dtype", j.quantization.cacheType()},
			{"--share-gpus", j.shareGPUs}, {"--gpu-kernels", *j.gpuKernels}, {"--enforce-eager", j.eager}, {"--collective-timeout", o.Patience},
			{"--deterministic", j.deterministic}, {"--gpu-candidates", j.candidates}, {"--force-gpu-candidates", j.forceCandidates},
		}, more) {
			o.Common = append(o.Common, batchfile.Setting{Name: c.name, Value: fmt.Sprint(c.value)})
		}
		return part(ctx, job.World{Env: env, Agent: agent, Group: w.groupConfig(env, agent)}, o)
	})
}
