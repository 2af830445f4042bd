package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"reflect"
	"strconv"
	"strings"
	"time"
)

// inStep says that srun started this process as a task.
func (e *environment) inStep() bool {
	sized := e.has("SLURM_STEP_NUM_TASKS") || e.exceeds("SLURM_NTASKS", 1)
	return e.has("SLURM_STEP_ID") && sized && !e.inSlurmScript()
}

// inSlurmScript says that this process was started by a batch script or an interactive
// shell. Those have a task's variables, but nothing runs the same command beside them.
func (e *environment) inSlurmScript() bool {
	if !e.has("SLURM_STEP_ID") {
		return e.get("ENVIRONMENT") == "BATCH"
	}
	const firstSpecialStep = 0xfffffff0 // salloc's shell is in one
	if step, err := strconv.ParseUint(e.get("SLURM_STEP_ID"), 10, 32); err != nil || step >= firstSpecialStep {
		return true
	}
	// A script inherits the step from which it was submitted. Only its place among the processes gives it away.
	return e.inPtyShell() || e.processes.hasAncestor("slurmstepd: ["+e.get("SLURM_JOB_ID")+".batch")
}

// inPtyShell says that this command comes from what a person typed into the shell of srun --pty.
// Whatever that shell submits inherits SLURM_PTY_PORT, but no terminal. A command that is itself the
// task of srun --pty has one, but no interactive shell is above it to give it a process group of its own.
func (e *environment) inPtyShell() bool {
	if !e.has("SLURM_PTY_PORT") || e.get("SLURM_PROCID") != "0" {
		return false
	}
	self, _ := e.processes.status("self")
	task, _ := e.processes.status(e.get("SLURM_TASK_PID"))
	// A notebook's kernel has left the terminal, and a command in $(...) stays in the shell's group.
	return (self.hasTerminal || task.hasTerminal) && (self.group != task.group || task.controlsJobs)
}

// copiesSlurmScript says that RANK and WORLD_SIZE only repeat what Slurm tells a
// script or a shell. enroot's hook sets them so for any container.
func (e *environment) copiesSlurmScript() bool {
	return e.get("RANK") == "0" && e.get("WORLD_SIZE") == e.get("SLURM_NTASKS") && e.inSlurmScript()
}

// inheritedByStep says that the step's task started with the same variables of another launcher
// as this process has. That launcher then runs outside srun, and they are the same for all tasks.
func (e *environment) inheritedByStep() bool {
	here := *e
	atStart := environment{get: e.processes.environ(e.get("SLURM_TASK_PID")), processes: e.processes}
	return reflect.DeepEqual(here.innerTask(), atStart.innerTask())
}

// withinStep returns inner if there is such a task, and else the step's.
func (e *environment) withinStep(inner *Task) *Task {
	if inner == nil {
		return e.slurmTask()
	}
	outer := environment{get: e.get} // its faults are no concern of the inner launcher's tasks
	step := outer.slurmTask()
	if outer.err == nil && (step.Count > inner.Count || inner.OneHost() && !step.OneHost()) {
		inner.Outer = step
	}
	return inner
}

// SlurmNodes is how many nodes the Slurm job has in which this process runs, or 0.
func SlurmNodes(getenv func(string) string) int {
	nodes, _ := strconv.Atoi(getenv("SLURM_JOB_NUM_NODES")) // 0 outside Slurm
	return nodes
}

func (e *environment) slurmTask() *Task {
	t := e.task(Srun, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "")
	// A requeued job keeps its id, and counts its steps from 0 again.
	t.Job = e.get("SLURM_JOB_ID") + "." + e.get("SLURM_STEP_ID") + "." + cmp.Or(e.get("SLURM_RESTART_COUNT"), "0")
	names, err := expandHosts(e.get("SLURM_STEP_NODELIST"))
	if err != nil {
		e.failf("SLURM_STEP_NODELIST=%q %w", e.get("SLURM_STEP_NODELIST"), err)
		return t
	}
	counts, total := expandCounts(e.get("SLURM_STEP_TASKS_PER_NODE"))
	if len(counts) != len(names) || total != t.Count {
		e.failf("SLURM_STEP_TASKS_PER_NODE=%q does not put %d tasks on %d nodes", e.get("SLURM_STEP_TASKS_PER_NODE"), t.Count, len(names))
		return t
	}
	for i, name := range names {
		t.Nodes = append(t.Nodes, Node{name, counts[i]})
	}
	node := e.number("SLURM_NODEID", 0, len(names)-1)
	t.Node, t.Local, t.Master = names[node], counts[node], names[0]
	t.First = e.number("SLURM_LOCALID", 0, t.Local-1) == 0 && node == 0
	return t
}

// expandCounts reads a list such as 2(x3),1. It gives nothing if that is malformed.
func expandCounts(list string) (counts []int, total int) {
	for item := range strings.SplitSeq(list, ",") {
		tasks, times, repeated := strings.Cut(item, "(x")
		times, closed := strings.CutSuffix(times, ")")
		if !repeated {
			times = "1"
		}
		n, err := strconv.ParseUint(tasks, 10, 20)
		repeats, err2 := strconv.ParseUint(times, 10, 20)
		if err != nil || err2 != nil || repeated != closed || n == 0 || len(counts)+int(repeats) > maxTasks {
			return nil, 0
		}
		for range repeats {
			counts, total = append(counts, int(n)), total+int(n)
		}
	}
	return counts, total
}

var errHostList = errors.New("is not a list of hosts such as a[1-3,07],b")

// expandHosts reads one of Slurm's host lists.
func expandHosts(list string) (hosts []string, err error) {
	names := []string{""} // the expansions of the present item so far
	for rest := list + ","; rest != ""; {
		at := strings.IndexAny(rest, ",[]")
		text, mark := rest[:at], rest[at]
		rest = rest[at+1:]
		suffixes := []string{""}
		if mark != ',' {
			ranges, after, closed := strings.Cut(rest, "]")
			suffixes, rest = expandRanges(ranges), after
			if mark == ']' || !closed {
				return nil, errHostList
			}
		}
		const maxName = 255
		if len(suffixes) == 0 || len(hosts)+len(names)*len(suffixes) > maxHosts || len(names[0])+len(text) > maxName {
			return nil, errHostList
		}
		var longer []string
		for _, name := range names {
			for _, suffix := range suffixes {
				longer = append(longer, name+text+suffix)
			}
		}
		names = longer
		if mark == ',' {
			if names[0] == "" {
				return nil, errHostList
			}
			hosts, names = append(hosts, names...), []string{""}
		}
	}
	return hosts, nil
}

const maxHosts = 1 << 16

// expandRanges reads a list such as 1-3,07, keeping leading zeros. It gives nothing if that is malformed.
func expandRanges(list string) (numbers []string) {
	for item := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, err := strconv.ParseUint(from, 10, 48)
		last, err2 := strconv.ParseUint(to, 10, 48)
		if err != nil || err2 != nil || last < first || uint64(len(numbers))+last-first >= maxHosts {
			return nil
		}
		for n := first; n <= last; n++ {
			numbers = append(numbers, fmt.Sprintf("%0*d", len(from), n))
		}
	}
	return numbers
}

// MasterAddress is where Master is reached. Slurm's names for nodes are labels,
// which need not resolve. Only then is the controller asked, since every task would ask it at once.
func (t *Task) MasterAddress(ctx context.Context) (string, error) {
	if t.Launcher != Srun {
		return t.Master, nil
	}
	lookup, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	if _, err := net.DefaultResolver.LookupHost(lookup, t.Master); err == nil {
		return t.Master, nil
	}
	out, err := exec.CommandContext(ctx, "scontrol", "--oneliner", "show", "node", t.Master).Output()
	for field := range strings.FieldsSeq(string(out)) {
		if address, ok := strings.CutPrefix(field, "NodeAddr="); ok {
			return address, nil
		}
	}
	return "", fmt.Errorf("the step's first node, %s, does not resolve, and scontrol does not give its address (%w); pass --rdzv-endpoint",
		t.Master, cmp.Or(err, errors.New("no NodeAddr")))
}
