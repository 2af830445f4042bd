package cluster

import (
	"os"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
)

// env is KEY=value words, of which the last for a key counts.
func env(words string) func(string) string {
	vars := map[string]string{}
	for word := range strings.FieldsSeq(words) {
		key, value, _ := strings.Cut(word, "=")
		vars[key] = value
	}
	return func(key string) string { return vars[key] }
}

const (
	batch = "ENVIRONMENT=BATCH SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_NODEID=0 SLURM_LOCALID=0 "
	step  = batch + "SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_TASKS_PER_NODE=3,1 "
)

// among is an environment whose process has these files in /proc.
func among(vars string, files map[string]string) *environment {
	proc := fstest.MapFS{}
	for name, text := range files {
		proc[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return &environment{get: env(vars), processes: processes{proc}}
}

const (
	// enroot is what its hook for PyTorch adds to a task.
	enroot = "RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 MASTER_ADDR=n1 MASTER_PORT=61007 "
	// pod is the second of a PyTorchJob, and pets what later versions of Kubeflow add to it.
	pod  = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=m MASTER_PORT=23456 KUBERNETES_SERVICE_HOST=k "
	pets = "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8 PET_MASTER_ADDR=m PET_MASTER_PORT=23456 "
)

func TestDetect(t *testing.T) {
	host, _ := os.Hostname()
	nodes := []Node{{"n1", 3}, {"n2", 1}}
	first := &Task{Launcher: Srun, Count: 4, Local: 3, Node: "n1", Job: "7.2.0", First: true, Master: "n1", Nodes: nodes}
	eight := &Task{Launcher: Scheduler, Index: 1, Count: 2, Local: 1, Node: "1", Job: ":23456", Master: "m", Ranks: 8}
	for vars, want := range map[string]*Task{
		"":                                nil,
		"WORLD_SIZE=2":                    nil,
		batch:                             nil,
		batch + enroot:                    nil,
		step + "SLURM_STEP_ID=4294967290": nil,
		step + enroot + "SLURM_STEP_ID=4294967290": nil,

		step + "SLURM_PTY_PORT=1":      first,
		step + "PMI_RANK=0 PMI_SIZE=4": first,
		step + enroot:                  first,
		step + "RANK=0 WORLD_SIZE=1":   first,
		step + "SLURM_PROCID=1 SLURM_NODEID=1 SLURM_RESTART_COUNT=1": {
			Launcher: Srun, Index: 1, Count: 4, Local: 1, Node: "n2", Job: "7.2.1", Master: "n1", Nodes: nodes,
		},
		step + "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=9 RANK=1 WORLD_SIZE=4": {
			Launcher: Mpirun, Index: 1, Count: 4, Local: 2, Node: host, Job: "9",
		},
		step + "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALNRANKS=1": {Launcher: Mpirun, Count: 2, Local: 1, Node: host, First: true, Outer: first},
		step + "RANK=2 WORLD_SIZE=4 LOCAL_WORLD_SIZE=1 GROUP_RANK=1 MASTER_ADDR=a MASTER_PORT=5 TORCHELASTIC_RUN_ID=x": {
			Launcher: Torchrun, Index: 2, Count: 4, Local: 1, Node: "1", Job: "x:5", Master: "a",
		},
		"MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2": {Launcher: Mpirun, Index: 1, Count: 2, Node: host},

		pod:                                  {Launcher: Unknown, Index: 1, Count: 2, Node: host, Job: ":23456", Master: "m"},
		pod + "RANK=0 MASTER_ADDR=localhost": {Launcher: Unknown, Count: 2, Node: host, Job: ":23456", First: true, Master: host},
		pod + pets + "WORLD_SIZE=16":         eight,
		pets:                                 eight,
		pets + "PET_NNODES=2:2":              eight,
	} {
		if got, err := among(vars, nil).detect(); err != nil || !cmp.Equal(got, want) {
			t.Errorf("%s: %v\n%s", vars, err, cmp.Diff(want, got))
		}
	}
	for _, bad := range []string{
		"RANK=2 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1", "SLURM_PROCID=x", "SLURM_NODEID=2", "SLURM_LOCALID=3", "SLURM_STEP_NUM_TASKS=",
		"SLURM_STEP_NODELIST=n[1", "SLURM_STEP_TASKS_PER_NODE=2(x3)", "SLURM_STEP_TASKS_PER_NODE=2(x2",
	} {
		name, _, _ := strings.Cut(bad, "=")
		if _, err := among(step+bad, nil).detect(); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", bad, err)
		}
	}
}

// The task is process 10 and its parent 9.
func TestInheritedVariablesAreToldFromOwn(t *testing.T) {
	const pty, torchrun = "SLURM_PTY_PORT=1", "RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1"
	for name, c := range map[string]struct {
		vars string
		proc map[string]string
		want string // the launcher
	}{
		"typed into srun --pty's shell": {pty, map[string]string{"self/stat": "11 (a) b) S 10 11 10 34816", "10/stat": "10 (bash) S 9 10 10 34816"}, ""},
		"detached from that shell":      {pty, map[string]string{"self/stat": "11 (a) S 10 11 11 0", "10/stat": "10 (bash) S 9 10 10 34816"}, ""},
		"in a script of srun --pty":     {pty, map[string]string{"self/stat": "11 (a) S 10 10 10 34816", "10/stat": "10 (bash) S 9 10 10 34816"}, Srun},
		"under timeout, in a step":      {pty, map[string]string{"self/stat": "11 (a) S 10 11 9 0", "10/stat": "10 (bash) S 9 10 9 0"}, Srun},
		"in a script that a task submitted": {"", map[string]string{
			"self/stat": "11 (a) S 10 10 9 0", "10/stat": "10 (bash) S 9 10 9 0", "9/cmdline": "slurmstepd: [7.batch]",
		}, ""},
		"torchrun within srun": {torchrun, map[string]string{"10/environ": "A=b\x00"}, Torchrun},
		"srun within torchrun": {torchrun, map[string]string{"10/environ": strings.ReplaceAll(torchrun, " ", "\x00")}, Srun},
	} {
		task, err := among(step+"SLURM_TASK_PID=10 "+c.vars, c.proc).detect()
		got := ""
		if task != nil {
			got = task.Launcher
		}
		if err != nil || got != c.want {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, c.want)
		}
	}
}

func TestAPartialEnvironmentIsNotTakenForALoneProcess(t *testing.T) {
	for _, vars := range []string{"WORLD_SIZE=3", "PMI_SIZE=3", "PMIX_RANK=1", "SLURM_PROCID=1", "RANK=1 MASTER_ADDR=m", "PET_NNODES=1:4"} {
		name, _, _ := strings.Cut(vars, "=")
		if err := CheckAlone(env(vars), 2); err == nil || !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", vars, err)
		}
	}
	for _, vars := range []string{"", "WORLD_SIZE=2", "RANK=16", "PET_NNODES=1", batch, batch + enroot} {
		if err := CheckAlone(env(vars), 2); err != nil {
			t.Errorf("%s: got %v", vars, err)
		}
	}
}

var hostLists = map[string]string{
	"a":                  "a",
	"a[08-10,3],b":       "a08 a09 a10 a3 b",
	"r[1-2]n[1,2]-ib,c7": "r1n1-ib r1n2-ib r2n1-ib r2n2-ib c7",
	"":                   "", "a,": "", "a]": "", "a[": "", "a[]": "", "a[2-1]": "", "a[[1]]": "", "a[0-99999999]": "",
}

func TestLists(t *testing.T) {
	for list, want := range hostLists {
		if got, err := expandHosts(list); strings.Join(got, " ") != want || (err != nil) != (want == "") {
			t.Errorf("%q: got %q, %v", list, got, err)
		}
	}
	if counts, total := expandCounts("2(x3),1"); !slices.Equal(counts, []int{2, 2, 2, 1}) || total != 7 {
		t.Errorf("got %v, %d", counts, total)
	}
}

func FuzzLists(f *testing.F) {
	for list := range hostLists {
		f.Add(list, "2(x3),1")
	}
	f.Fuzz(func(t *testing.T, list, counts string) {
		if hosts, err := expandHosts(list); err == nil {
			if again, err := expandHosts(hosts[0]); err == nil && !slices.Equal(again, hosts[:1]) {
				t.Errorf("%q is not a plain name", hosts[0])
			}
		}
		if task, _ := Detect(env(step + "SLURM_STEP_TASKS_PER_NODE=" + counts)); task != nil && task.Local > task.Count {
			t.Errorf("got %+v", task)
		}
	})
}
