//go:build cluster && cuda

package e2e

import (
	"testing"

	"lockstep/test/fixture"
)

func TestClusterCUDARanksSpanHosts(t *testing.T) {
	t.Parallel()
	hosts := linkedHosts(t)
	gpus := [2][]string{{"CUDA_VISIBLE_DEVICES=3"}, {"CUDA_VISIBLE_DEVICES=0,1"}}
	ref := fixture.Of(t, "llama-f32")
	j := newJob(t, fixture.Dir("llama-f32"), referenceLines(ref)...)
	nodes := onBoth(hosts, gpus, append([]string{"run"}, j.flags(
		"--device=cuda", "--kv-cache-memory-bytes=8MB", "--max-num-batched-tokens=256", "--tensor-parallel-size=3")...)...)
	nodes[1].expect(0, "tensor_parallel_size=3")
	nodes[0].expect(0)
	_, err := ref.MatchFloat32(j.answers())
	fixture.Must(t, err)

	nodes = onBoth(hosts, gpus, "doctor", "--device=cuda")
	nodes[0].expectPrinted(`(?s)rank 0\n.*NCCL`)
	nodes[1].expectPrinted(`ready to run on 3 ranks, on 2 hosts`)
}
