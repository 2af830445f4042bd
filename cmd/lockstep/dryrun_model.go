package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/dustin/go-humanize"

	"lockstep/cmd/lockstep/internal/early"
	"lockstep/job/workload"
	"lockstep/model/checkpoint"
	"lockstep/model/hub"
	"lockstep/model/modeldir"
	"lockstep/runner/generate"
	"lockstep/source/batchfile"
)

// commonGPUs has the gigabytes by which common GPUs are sold, and about the bytes that each has free.
var commonGPUs = []struct{ gigabytes, free int }{{24, 21 << 30}, {48, 43 << 30}, {80, 78 << 30}, {141, 138 << 30}}

// checkModel fetches no more of the model than its configuration, its tokenizer and its weights' headers. It returns
// what checks requests, which is nil if there is no tokenizer, and lines that say what the model needs.
func (j *jobFlags) checkModel(out *console) (checker batchfile.Checker, needs string, err error) {
	if j.model == "" {
		return nil, "", nil
	}
	update, stop := out.display.Downloads(out.log)
	defer stop()
	f := workload.Folder{Ranks: max(j.replica, 1)}
	measure := func(_ string, headers *checkpoint.Checkpoint) (err error) {
		needs, err = j.describeNeeds(out, f, headers)
		return err
	}
	options := hub.Options{
		Revision: j.revision, Progress: update, Log: out.log, NoWeights: true, CheckHeaders: measure,
		Check: func(dir string) (err error) {
			f.Dir = dir
			if dir == j.model && f.Tokenizer == "" && !modeldir.HasTokenizer(dir) && len(checkpoint.Missing(dir)) > 0 {
				out.log.Warn("the model's folder has no tokenizer, which a run needs, so requests are checked only for their form", "folder", dir)
				return nil
			}
			checker, err = workload.Models{Answers: j.options()}.Checker(f)
			return err
		},
	}
	if f.Tokenizer, err = hub.ResolveTokenizer(early.Stopping, j.tokenizer, options); err != nil {
		return nil, "", err
	}
	if f.Dir, err = hub.Resolve(early.Stopping, j.model, options); err != nil || needs != "" {
		return checker, needs, err
	}
	weights, err := checkpoint.Open(f.Dir)
	if err != nil && len(checkpoint.Missing(f.Dir)) > 0 && !errors.Is(err, checkpoint.ErrGGUF) {
		out.log.Warn("the model's weights were not checked, and a run needs them; their size is estimated from the config", "error", err)
		weights, err = checkpoint.Assume(f.Dir), nil
	}
	if err != nil {
		return nil, "", modeldir.Refuse(err)
	}
	err = measure(f.Dir, weights)
	return checker, needs, errors.Join(err, weights.Close())
}

// describeNeeds checks the tensors, and says how much memory the model needs on a CPU, and how many GPUs.
func (j *jobFlags) describeNeeds(out *console, f workload.Folder, headers *checkpoint.Checkpoint) (string, error) {
	on := func(h workload.Hardware, limits generate.Limits) (workload.Needs, error) {
		return workload.Models{Hardware: h, WeightType: j.weightType(), Answers: j.options(), Limits: j.limits.Or(limits)}.Needs(f, headers)
	}
	cpu, err := on(workload.Hardware{Widened: generate.Widened{Cache: j.wide()}}, generate.CPULimits)
	if err != nil {
		return "", err
	}
	gpu, err := on(workload.Hardware{Widened: generate.Widened{Weights: j.wide(), Cache: j.wide()}}, j.gpuLimits())
	if err != nil {
		return "", err
	}
	out.log.Info("model checked", cpu.Facts...)

	var counts []string
	for _, kind := range commonGPUs {
		for ranks := 1; ranks <= gpu.MostRanks; ranks++ {
			if gpu.Bytes(ranks) <= kind.free {
				counts = append(counts, fmt.Sprintf("%d of %d GB", ranks, kind.gigabytes))
				break
			}
		}
	}
	if counts == nil {
		counts = []string{fmt.Sprintf("%d with %s each", gpu.MostRanks, modeldir.IBytes(gpu.Bytes(gpu.MostRanks)))}
	}
	gpus := strings.Join(counts, ", or ")
	if gpu.Tables > 0 {
		gpus += fmt.Sprintf("; and %s of the host's memory, for tables", modeldir.IBytes(gpu.Tables))
	}
	return fmt.Sprintf("weights: %s\nmemory on a CPU: %s, for sequences of up to %s tokens\nGPUs for one replica: %s\n",
		modeldir.IBytes(cpu.Weights), modeldir.IBytes(cpu.Bytes(1)), humanize.Comma(int64(cpu.MaxModelLen)), gpus), nil
}
