//go:build cluster

package e2e

import (
	"fmt"
	"slices"
	"testing"
)

// onBoth runs a command on two linked hosts, with one rank on the first and two on the second.
func onBoth(hosts [2]*host, env [2][]string, args ...string) (nodes [2]*process) {
	for i, h := range hosts {
		nodes[i] = h.start(env[i], slices.Concat([]string{binary}, args, []string{
			"--nnodes=2", fmt.Sprint("--node-rank=", i), "--rdzv-endpoint=" + addresses[0], fmt.Sprint("--nproc-per-node=", 1+i),
		})...)
	}
	return nodes
}

func TestClusterDoctorAndBenchSpanHosts(t *testing.T) {
	t.Parallel()
	hosts := linkedHosts(t)
	nodes := onBoth(hosts, [2][]string{}, "doctor", "--device=cpu")
	nodes[0].expectPrinted(`(?s)^lockstep .*rank 0\n +host +alpha, reached at 192.0.2.1\n`)
	nodes[1].expectPrinted(`(?s)^lockstep .*rank 1\n +host +beta.*rank 2\n.*TCP +all-reduce.*ready to run on 3 ranks, on 2 hosts\n$`)
	nodes = onBoth(hosts, [2][]string{}, "bench", "collective", "--bytes=1MiB", "--iters=2")
	nodes[0].expectPrinted(`^$`)
	nodes[1].expectPrinted(`allreduce 1048576 [\d.]+\n$`)
}
