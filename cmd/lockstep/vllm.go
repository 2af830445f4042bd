package main

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// vllmFlags says what to do about those of vLLM's flags that Lockstep lacks and that have a way round.
var vllmFlags = map[string]string{
	"gpu-memory-utilization":       "the KV cache takes most of the free memory, or --kv-cache-memory-bytes",
	"data-parallel-size":           "give --nproc-per-node; the ranks form replicas of --tensor-parallel-size",
	"enable-metrics":               "give --metrics-addr",
	"enable-prefix-caching":        "leave it out, since prefixes are always cached",
	"enable-chunked-prefill":       "leave it out, since long prompts always enter in chunks",
	"enable-prompt-tokens-details": "leave it out, since usage always has them",
	"chat-template":                "put the template in the model's folder, as chat_template.jinja",
	"download-dir":                 "set HF_HUB_CACHE",
	"trust-remote-code":            "leave it out, since a model's own code never runs",
}

// explainVLLMFlag adds the way round to the error of an unknown flag.
func explainVLLMFlag(_ *cobra.Command, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok {
		return err
	}
	if unknown.GetSpecifiedShortnames() == "tp" {
		return errors.New("unknown flag: -tp; write --tensor-parallel-size")
	}
	if way, ok := vllmFlags[strings.ReplaceAll(unknown.GetSpecifiedName(), "_", "-")]; ok {
		return fmt.Errorf("%w; %s", err, way)
	}
	return err
}

// flagsOnly is the Args of a command that takes --model, which `vllm serve` takes as an argument.
func flagsOnly(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return fmt.Errorf("%q follows no flag; write a model as --model NAME, and put a --handler command in quotes", args[0])
	}
	return nil
}

// refuseURL keeps an address, which vLLM would fetch or upload to, from passing for a path.
func refuseURL(flag, path string) error {
	if regexp.MustCompile(`^\w+://`).MatchString(path) {
		return fmt.Errorf("--%s takes a path, not a URL; copy the file, or give - and use a pipe", flag)
	}
	return nil
}
