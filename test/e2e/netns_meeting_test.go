//go:build cluster

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

// The tasks have Open MPI's variables, which name no address. They are dealt to the hosts in turn, and rank 0 comes last.
func TestClusterTasksOnTwoHostsMeetThroughAFile(t *testing.T) {
	t.Parallel()
	hosts := linkedHosts(t)
	j, unbroken := twinJobs(t, 20)
	fixture.Must(t, os.WriteFile(j.out+".rendezvous", []byte(`{"Job":"mpirun 7","Addresses":["192.0.2.1:1"]}`), 0o600))
	var tasks []*process
	for _, task := range []int{2, 1, 0} {
		env := fmt.Sprintf("PMIX_NAMESPACE=7 OMPI_COMM_WORLD_RANK=%d OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=%d", task, 2-task%2)
		tasks = append(tasks, hosts[task%2].start(strings.Fields(env), slices.Concat([]string{binary, "run"}, j.flags("--tensor-parallel-size=3"))...))
	}
	for _, p := range tasks {
		p.expect(0)
	}
	tasks[1].expect(0, "tensor_parallel_size=3") // alone on the second host, it is the last rank
	j.equals(unbroken)
}

// Node 0's name is loopback to itself, as on Debian, yet the other host must reach it.
func TestClusterStaticNodesLeaveMasterPortFree(t *testing.T) {
	t.Parallel()
	hosts := linkedHosts(t)
	var nodes []*process
	for node, address := range []string{"127.0.1.1", addresses[0]} {
		names := writeScript(t, "hosts", address+" "+hostNames[0]+"\n")
		hosts[node].run("mount", "--bind", names, "/etc/hosts")
		nodes = append(nodes, hosts[node].start(nil, binary, "launch", "--nnodes=2", fmt.Sprint("--node-rank=", node), "--master-addr", hostNames[0],
			"sh", "-c", `echo $RANK $MASTER_ADDR:$MASTER_PORT $(ss -Htan "sport = :$MASTER_PORT")`))
	}
	for node, p := range nodes {
		p.expect(0).expectOutput(fmt.Sprint(node, " alpha:29500"))
	}
}
