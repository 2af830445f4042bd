// Package cluster reads from the environment which task of which job this
// process is, under torchrun or its like, mpirun, srun or Kubeflow.
//
// Variables that contradict each other are an error that names them.
package cluster

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// The launchers.
const (
	Torchrun = "torchrun" // or any other that sets RANK, WORLD_SIZE and LOCAL_WORLD_SIZE
	Mpirun   = "mpirun"
	Srun     = "srun"
	// Scheduler starts one task on each node, or in each pod, and may say how many ranks it is to have.
	// Kubeflow does, by the PET_ variables that it sets for torchrun.
	Scheduler = "the scheduler"
	// Unknown sets RANK and WORLD_SIZE, but does not say whether they count ranks or nodes.
	Unknown = "whatever set RANK and WORLD_SIZE"
)

// Task is one of the processes that a launcher started together.
type Task struct {
	Launcher     string
	Index, Count int
	Local        int    // tasks on this node, or 0 if the launcher does not say
	Node         string // the same for the tasks of one node, and for no others
	Job          string // the same for all the tasks; it differs between jobs if the launcher can tell
	First        bool   // true of one task, which is on Master
	Master       string // a host, if the launcher names one
	Nodes        []Node // under srun
	Ranks        int    // that the Scheduler wants of this task, or 0 for as many as the host suits
	// Outer is the Slurm task in which this launcher runs, if it leaves out some of that step's tasks or nodes.
	Outer *Task
}

// Node is a host of a Slurm step.
type Node struct {
	Name  string
	Tasks int
}

// OneHost says that all the tasks are on this host.
func (t *Task) OneHost() bool { return t.Local == t.Count || t.Count == 1 }

// Named says that Job tells this job from any other on its hosts.
func (t *Task) Named() bool { return t.Job != "" && t.Job[0] != ':' }

// Detect returns nil if this process is no launcher's task. Launchers nest, and
// pass on the variables of the outer ones, so the innermost is the one that counts.
func Detect(getenv func(string) string) (*Task, error) {
	return (&environment{get: getenv, processes: processes{os.DirFS("/proc")}}).detect()
}

func (e *environment) detect() (*Task, error) {
	var t *Task
	if e.inStep() && e.inheritedByStep() {
		t = e.slurmTask()
	} else if t = e.innerTask(); e.inStep() {
		t = e.withinStep(t)
	}
	// Hooks and job scripts copy these from the launchers above, and lose what those say about hosts.
	if e.err == nil && (t == nil || t.Count == 1 && t.Launcher != Torchrun) {
		t = cmp.Or(e.scheduledTask(), t)
	}
	if e.err != nil {
		return nil, fmt.Errorf("this process seems to be a task of %s, but %w", t.Launcher, e.err)
	}
	return t, nil
}

// innerTask is that of a launcher which can run inside a Slurm step, or nil.
func (e *environment) innerTask() *Task {
	var t *Task
	switch {
	case e.has("RANK") && e.has("WORLD_SIZE") && e.has("LOCAL_WORLD_SIZE"):
		t = e.task(Torchrun, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
		t.Node, t.Master = cmp.Or(e.get("GROUP_RANK"), t.Node), e.get("MASTER_ADDR")
		// Not the restart count, which torchrun keeps for each node apart.
		t.Job = e.get("TORCHELASTIC_RUN_ID") + ":" + e.get("MASTER_PORT")
	case e.has("OMPI_COMM_WORLD_RANK"):
		t = e.task(Mpirun, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
		t.Job = cmp.Or(e.get("PMIX_NAMESPACE"), e.get("OMPI_MCA_ess_base_jobid"))
	case e.has("MV2_COMM_WORLD_RANK"):
		t = e.task(Mpirun, "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
	case e.has("PMI_RANK") && (e.has("MPI_LOCALNRANKS") || !e.inStep()): // srun --mpi=pmi2 sets it too
		t = e.task(Mpirun, "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
	}
	return t
}

// scheduledTask is that of a Scheduler or an Unknown launcher, or nil.
func (e *environment) scheduledTask() *Task {
	var t *Task
	switch {
	case e.has("PET_NODE_RANK") && e.has("PET_NNODES"):
		// Kubeflow's RANK is then the pod's, but its WORLD_SIZE may count the ranks of all pods.
		t = e.task(Scheduler, "PET_NODE_RANK", "PET_NNODES", "")
		t.Node, t.Local = strconv.Itoa(t.Index), 1
		if e.exceeds("PET_NPROC_PER_NODE", 0) { // it may also be a word, such as auto
			t.Ranks = e.number("PET_NPROC_PER_NODE", 1, maxTasks)
		}
	case e.has("RANK") && e.has("WORLD_SIZE") && !e.copiesSlurmScript():
		t = e.task(Unknown, "RANK", "WORLD_SIZE", "")
	default:
		return nil
	}
	t.Job = ":" + cmp.Or(e.get("PET_MASTER_PORT"), e.get("MASTER_PORT"))
	t.Master = cmp.Or(e.get("PET_MASTER_ADDR"), e.get("MASTER_ADDR"))
	if t.First && t.Master == "localhost" && e.has("KUBERNETES_SERVICE_HOST") {
		t.Master = hostname() // older operators say this to the first pod, which the others must reach all the same
	}
	return t
}

func hostname() string {
	host, _ := os.Hostname() // without one, the tasks count as one node
	return host
}

// environment keeps the first error in reading it.
type environment struct {
	get       func(string) string
	processes processes
	err       error
}

func (e *environment) has(name string) bool { return e.get(name) != "" }

// exceeds says that a variable is a number above n.
func (e *environment) exceeds(name string, n int) bool {
	value, err := strconv.Atoi(e.get(name))
	return err == nil && value > n
}

func (e *environment) failf(format string, args ...any) {
	e.err = cmp.Or(e.err, fmt.Errorf(format, args...))
}

func (e *environment) number(name string, least, most int) int {
	text := e.get(name)
	if low, high, _ := strings.Cut(text, ":"); name == "PET_NNODES" && low == high {
		text = low // torchrun's MIN:MAX
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		e.failf("%s=%q is not a whole number from %d to %d", name, e.get(name), least, most)
		return least
	}
	return n
}

// maxTasks bounds what a damaged variable can make this package allocate.
const maxTasks = 1 << 20

func (e *environment) task(launcher, index, count, local string) *Task {
	t := &Task{Launcher: launcher, Node: hostname(), Count: e.number(count, 1, maxTasks)}
	t.Index = e.number(index, 0, t.Count-1)
	t.First = t.Index == 0
	if local != "" && e.has(local) {
		t.Local = e.number(local, 1, t.Count)
	}
	return t
}
