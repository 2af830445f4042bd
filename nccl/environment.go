//go:build cuda

package nccl

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"lockstep/collective"
)

// prepareEnvironment runs before NCCL first reads it. A variable overrides NCCL's configuration files.
func prepareEnvironment(cfg Config, host collective.Host) error {
	if os.Getenv("NCCL_COMM_BLOCKING") == "1" {
		return errors.New("NCCL_COMM_BLOCKING=1 would let a dead rank hang the others; unset it")
	}
	if os.Getenv("NCCL_GRAPH_MIXING_SUPPORT") == "0" {
		return errors.New("NCCL_GRAPH_MIXING_SUPPORT=0 forbids a collective while a graph is in flight, which Lockstep needs; unset it")
	}
	settings := map[string]string{"NCCL_GRAPH_MIXING_SUPPORT": "1"}
	// To register a captured buffer, NCCL waits for its peers in a loop that no abort ends.
	if os.Getenv("NCCL_GRAPH_REGISTER") == "" {
		settings["NCCL_GRAPH_REGISTER"] = "0"
	}
	// By default, sends and receives between eight H100s take 3 GB of each, for far more channels than logits need.
	if os.Getenv("NCCL_MAX_P2P_NCHANNELS") == "" {
		settings["NCCL_MAX_P2P_NCHANNELS"] = "4"
	}
	if cfg.ShareGPU {
		settings["NCCL_HOSTID"], settings["NCCL_NET"] = fmt.Sprint("lockstep-rank-", host.Rank()), "Socket"
		if slices.Max(host.Hosts()) == 0 {
			settings["NCCL_SOCKET_IFNAME"] = "lo"
		}
	}
	for name, value := range settings {
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	return nil
}
