//go:build cluster

package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"
)

// The variables are those of Kubeflow's PyTorchJob, before and after it learnt of several ranks in a pod.
func TestClusterPodsFormOneWorld(t *testing.T) {
	t.Parallel()
	const older = "RANK=POD WORLD_SIZE=2"
	const newer = "RANK=POD WORLD_SIZE=4 PET_NODE_RANK=POD PET_NNODES=2 PET_NPROC_PER_NODE=2 PET_MASTER_ADDR=192.0.2.1 PET_MASTER_PORT=23456"
	hosts := linkedHosts(t)
	inPods := func(vars string, args ...string) (pods [2]*process) {
		for i, h := range hosts {
			number := strings.NewReplacer("=POD", fmt.Sprint("=", i))
			command := []string{binary}
			for _, arg := range args {
				command = append(command, number.Replace(arg))
			}
			pods[i] = h.start(strings.Fields(number.Replace(vars)+" MASTER_ADDR=192.0.2.1 MASTER_PORT=23456"), command...)
		}
		return pods
	}
	for _, c := range []struct{ vars, flags string }{
		{older, "--nproc-per-node=2"},
		{newer, ""},
		{"RANK=POD WORLD_SIZE=4", "--nproc-per-node=2 --nnodes=2"},
		{"RANK=0 WORLD_SIZE=1", "--nproc-per-node=2 --nnodes=2 --node-rank=POD --rdzv-endpoint=192.0.2.1:29400"},
	} {
		flags := strings.Fields(c.flags)
		for i, p := range inPods(c.vars, slices.Concat([]string{"launch"}, flags, []string{"sh", "-c", "echo $RANK/$WORLD_SIZE"})...) {
			got := slices.Sorted(strings.FieldsSeq(p.expect(0).stdout.String()))
			if !slices.Equal(got, []string{fmt.Sprint(2*i, "/4"), fmt.Sprint(2*i+1, "/4")}) {
				t.Errorf("%v: pod %d had the ranks %q", c, i, got)
			}
		}
		pods := inPods(c.vars, append([]string{"doctor", "--device=cpu"}, flags...)...)
		pods[1].expectPrinted("ready to run on 4 ranks, on 2 hosts")
		pods[0].expect(0)
	}
}
