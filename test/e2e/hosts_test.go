package e2e

import (
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// launchNodes starts three nodes of one rank each, and returns them by rank once each has set its traps.
func launchNodes(t *testing.T, traps string) (nodes []*process) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Must(t, err)
	fixture.Must(t, l.Close())
	for range 3 {
		nodes = append(nodes, start(t, nil, "launch", "--nnodes=3", "--rdzv-backend=c10d", "--rdzv-endpoint", l.Addr().String(),
			"sh", "-c", traps+"\necho rank $RANK is ready as $$ >&2\nwhile :; do sleep 300 & wait; done"))
	}
	byRank := make([]*process, len(nodes))
	for _, p := range nodes {
		waitFor(t, "a rank", func() bool { return p.ended() || strings.Contains(p.log(), "is ready") })
		var rank int
		if _, err := fmt.Sscanf(p.log(), "rank %d is ready", &rank); err != nil {
			t.Fatal(p.log())
		}
		byRank[rank] = p
	}
	return byRank
}

func TestASignalToAnyNodeReachesAllRanks(t *testing.T) {
	for _, target := range []int{0, 2} {
		nodes := launchNodes(t, "trap 'echo got it >&2; exit 75' USR1")
		fixture.Must(t, nodes[target].Process.Signal(syscall.SIGUSR1))
		for _, p := range nodes {
			p.expect(75, "got it", "stopped by SIGUSR1")
		}
	}
}

func TestEveryNodeNamesTheFirstCause(t *testing.T) {
	nodes := launchNodes(t, "trap 'echo the real reason >&2; exit 7' USR2; trap 'exit 1' TERM")
	var pid int
	_, err := fmt.Sscanf(nodes[1].log(), "rank 1 is ready as %d", &pid)
	fixture.Must(t, err)
	fixture.Must(t, syscall.Kill(pid, syscall.SIGUSR2))
	for _, p := range nodes {
		if log := p.expect(7, "the real reason").log(); !strings.HasSuffix(log, "exited with code 7\n") || !strings.Contains(log, fmt.Sprintf("rank 1 (pid %d on ", pid)) {
			t.Error(log)
		}
	}
}

func TestAKilledNodeIsNamedByTheOthers(t *testing.T) {
	for _, victim := range []int{0, 2} {
		nodes := launchNodes(t, "")
		fixture.Must(t, nodes[victim].Process.Kill())
		nodes[victim].expect(-1)
		for _, p := range slices.Delete(nodes, victim, victim+1) {
			p.expect(1, fmt.Sprintf("lost node %d (", victim))
		}
	}
}

func TestLaunchDoesNotRestartAFinishedRun(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), append(sampledLines(fixture.Of(t, tiny), 3), []byte("not a request"))...)
	p := start(t, nil, "launch", "--nproc-per-node=2", "--max-restarts=2", binary, "run", "--model", j.model, "-i", j.in, "-o", j.out)
	if log := p.expect(3, "tensor_parallel_size=2").log(); strings.Contains(log, "restarting") || len(j.answers()) != 3 {
		t.Error(log)
	}
}

// The tasks of two jobs share a node. The token file cannot be made, and is not needed.
func TestTasksOfOneHostFindEachOther(t *testing.T) {
	var tasks []*process
	for task := range 4 {
		tasks = append(tasks, start(t, strings.Fields(fmt.Sprintf(
			"XDG_CONFIG_HOME=/dev/null LOCKSTEP_TOKEN= SLURM_JOB_ID=%d SLURM_STEP_ID=%d SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n1 "+
				"SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0 SLURM_PROCID=%d SLURM_LOCALID=%[3]d", os.Getpid(), task%2, 1-task/2)), "doctor", "--device=cpu"))
	}
	var out string
	for _, p := range tasks {
		out += p.expect(0).stdout.String()
	}
	if strings.Count(out, "ready to run on 2 ranks") != 2 {
		t.Error(out)
	}
}

func TestAFrozenLeadOfABenchmarkIsNamed(t *testing.T) {
	p := start(t, nil, "bench", "collective", "--op=barrier", "--iters=1000000000000", "--collective-timeout=2s")
	lead := p.rank(1)
	waitFor(t, "the group to form", func() bool { // from then on the follower has the shared memory
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", p.rank(0)))
		return strings.Contains(string(maps), "memfd:lockstep")
	})
	time.Sleep(500 * time.Millisecond) // for the barrier that ends the joining
	fixture.Must(t, syscall.Kill(lead, syscall.SIGSTOP))
	p.expect(1, fmt.Sprintf("rank 1 (pid %d on ", lead), "frozen")
}

func TestALauncherWithinARankJoinsTheOthersOnlyIfAsked(t *testing.T) {
	nested := func(flags ...string) *process {
		return start(t, nil, slices.Concat([]string{"launch", "--nproc-per-node=2", binary, "launch"}, flags, []string{"sh", "-c", "echo $RANK/$WORLD_SIZE"})...)
	}
	nested().expect(0, "within one of 2 ranks, and makes a job of its own").expectPrinted(`^0/1\n0/1\n$`)
	if got := slices.Sorted(strings.FieldsSeq(nested("--nnodes=2").expect(0).stdout.String())); !slices.Equal(got, []string{"0/2", "1/2"}) {
		t.Errorf("the ranks were %q", got)
	}
}

func TestAWaitForLeftOverVariablesNamesThem(t *testing.T) {
	env := []string{"RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=127.0.0.1"}
	start(t, env, "launch", "--rdzv-conf=join_timeout=1", "true").expect(1, "RANK and WORLD_SIZE make this task 0 of 2", "--nnodes 1", "never came")
	start(t, env, "launch", "--nnodes=1", "true").expect(0)
}
