package launcher

import (
	"fmt"

	"lockstep/launcher/cluster"
)

// This file weighs the flags against an outer launcher. Its tasks form one job, unless the flags say otherwise.

// taskOf is this agent's task, if the job's agents are the tasks of another launcher.
func taskOf(cfg Config, getenv func(string) string) (*cluster.Task, error) {
	if cfg.NNodes != 0 && cfg.NodeRank != nil {
		return nil, nil
	}
	t, err := cluster.Detect(getenv)
	if t == nil && err == nil && cfg.NNodes == 0 {
		err = cluster.CheckAlone(getenv, cfg.NProc)
	}
	switch {
	case err != nil && cfg.NNodes != 1 && (cfg.Native || cfg.NNodes == 0):
		return nil, fmt.Errorf("%w; mend the environment, or give --nnodes and --node-rank (--nnodes 1 runs on this host alone)", err)
	case t == nil, isNested(cfg, t):
		return nil, nil
	case !cfg.Native && t.Launcher != cluster.Srun && cfg.NNodes != 0 && cfg.Endpoint != "":
		return nil, nil // the flags suffice, and the variables may differ between the hosts
	case cfg.NodeRank != nil && *cfg.NodeRank != t.Index:
		return nil, fmt.Errorf("--node-rank is %d, but %s started this process as task %d; leave it out, or give --nnodes too", *cfg.NodeRank, t.Launcher, t.Index)
	case cfg.NNodes == 0, cfg.NNodes == t.Count, cfg.Native && (cfg.NNodes == len(t.Nodes) || cfg.NNodes == 1 && t.OneHost()):
		return t, nil
	case cfg.NNodes == 1, t.Count == 1, !cfg.Native && cfg.Endpoint != "":
		return nil, nil
	case t.Launcher == cluster.Unknown && t.Index < cfg.NNodes && cfg.NNodes < t.Count:
		t.Count = cfg.NNodes // so RANK counts nodes, and WORLD_SIZE the ranks of them all
		return t, nil
	}
	return nil, fmt.Errorf("--nnodes is %d, but %s started %d tasks; leave it out, or give --node-rank too", cfg.NNodes, t.Launcher, t.Count)
}

// isNested says that a rank of torchrun or Lockstep, such as a handler, is launching a program of its
// own. The other ranks may launch another, or none, so it joins them only if the flags ask for several nodes.
func isNested(cfg Config, t *cluster.Task) bool {
	return !cfg.Native && cfg.NNodes <= 1 && t.Launcher == cluster.Torchrun && t.Named()
}

// unusedPart tells of tasks or nodes that this job was given and leaves out. joined is what taskOf returned.
func unusedPart(cfg Config, joined *cluster.Task, getenv func(string) string) string {
	given, _ := cluster.Detect(getenv) // taskOf has reported an error that matters
	switch {
	case given == nil:
		if nodes := cluster.SlurmNodes(getenv); nodes > 1 && cfg.NNodes == 0 {
			return fmt.Sprintf("the Slurm job has %d nodes, but this command runs on one; start it with srun to use them all", nodes)
		}
	case isNested(cfg, given):
		if cfg.NNodes == 0 && given.Count > 1 {
			return fmt.Sprintf("this launcher runs within one of %d ranks, and makes a job of its own; --standalone confirms that, and --nnodes %[1]d joins the others",
				given.Count)
		}
	case joined == nil && cfg.NNodes < given.Count && (given.Launcher != cluster.Unknown || cfg.NNodes*cfg.NProc < given.Count):
		return fmt.Sprintf("%s started %d tasks, but the flags make a job of %d of them; without --nnodes and --standalone they all form one",
			given.Launcher, given.Count, cfg.NNodes)
	case joined != nil && joined.Outer != nil && joined.First:
		return fmt.Sprintf("%s started %d tasks, but the %s within this one makes a job of its own, of %d",
			joined.Outer.Launcher, joined.Outer.Count, joined.Launcher, joined.Count)
	}
	return ""
}
