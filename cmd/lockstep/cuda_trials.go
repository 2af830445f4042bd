//go:build cuda

package main

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"lockstep/collective"
	"lockstep/device/cuda"
	"lockstep/device/cuda/tuning"
	"lockstep/job/workload"
	"lockstep/rank"
)

// tune has the lead try the candidates before any rank takes its GPU, and gives every rank the same choices, or nil.
func (b cudaBackend) tune(host collective.Group, o cuda.Options, s workload.Sizes) (tuning.Chooser, error) {
	if len(b.candidates) == 0 || o.Float32 || o.Plain || s.Shapes == nil {
		return nil, nil
	}
	identity, err := cuda.Identify(o.Ordinal)
	if err != nil {
		return nil, err
	}
	identities, err := collective.Gather(host, identity)
	if err != nil {
		return nil, err
	}
	var results []tuning.Result
	switch {
	case !rank.IsLead(host):
	case len(slices.Compact(identities)) > 1:
		b.log.Warn("the ranks of a replica differ in their GPUs or libraries, so they use no candidates")
	default:
		r := tuning.Request{
			Identity: identity, MaxRows: o.MaxRows, MaxDraws: o.MaxDraws, MaxContext: o.MaxContext, Deterministic: o.Deterministic, NoOverlap: o.NoOverlap,
		}
		for i := range host.Size() {
			r.Ranks = append(r.Ranks, s.Shapes(i))
		}
		results = b.try(host, r, o.Ordinal)
	}
	// The other ranks wait here, where the lead may take as long as it likes.
	if results, err = collective.Tell(host, results, rank.Lead(host)); err != nil {
		return nil, err
	}
	table := tuning.NewTable(results, b.forceCandidates)
	if rank.IsLead(host) {
		b.log.Info("shapes for which each GPU candidate serves", table.Facts(b.candidates)...)
	}
	return table, nil
}

func (b cudaBackend) try(host collective.Host, r tuning.Request, ordinal int) (results []tuning.Result) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		select {
		case <-host.Done():
			cancel()
		case <-ctx.Done():
		}
	}()
	trials := tuning.Trials{Command: []string{"/proc/self/exe", "gpu-trial", strconv.Itoa(ordinal)}, Deadline: b.trialTimeout, Log: b.log}
	if cache, err := os.UserCacheDir(); err == nil {
		trials.Cache = filepath.Join(cache, "lockstep", "gpu-trials")
	}
	for _, r.Candidate = range b.candidates {
		results = append(results, trials.Run(ctx, r)...)
	}
	return results
}

// gpuCommands is what only Lockstep itself runs.
func gpuCommands(out *console) []*cobra.Command {
	return []*cobra.Command{{
		Use: "gpu-trial ORDINAL", Short: "Try the GPU candidate that the standard input describes", Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			var r tuning.Request
			ordinal, err := strconv.Atoi(args[0])
			if err == nil {
				err = json.NewDecoder(os.Stdin).Decode(&r)
			}
			if err != nil {
				return err
			}
			results := json.NewEncoder(os.Stdout)
			// A result that cannot be written is one that no parent waits for.
			if err := cuda.Try(r, ordinal, func(r tuning.Result) { _ = results.Encode(r) }); err != nil {
				return out.fail(err)
			}
			return nil
		},
	}}
}
