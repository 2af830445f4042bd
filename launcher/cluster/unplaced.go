package cluster

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// These variables show that a job has several processes, even if Detect cannot place this one among them.
var (
	sizeVariables = []string{"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "JSM_NAMESPACE_SIZE"}
	rankVariables = []string{"SLURM_PROCID", "PMIX_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "FLUX_TASK_RANK", "PET_NODE_RANK"}
)

// CheckAlone is for a process that is no task, and is about to start so many
// ranks as a job of its own. It fails if the environment speaks of a larger job.
func CheckAlone(getenv func(string) string, ranks int) error {
	e := &environment{get: getenv, processes: processes{os.DirFS("/proc")}}
	if name := e.signOfMore(ranks); name != "" {
		return fmt.Errorf("%s=%q says that this process is one of several, but the variables that would place it among them are missing", name, getenv(name))
	}
	return nil
}

// signOfMore returns a variable that does not suit a job of so many ranks on this host, if there is one.
func (e *environment) signOfMore(ranks int) string {
	if e.copiesSlurmScript() {
		return ""
	}
	for _, name := range sizeVariables {
		if e.exceeds(name, ranks) {
			return name
		}
	}
	for _, name := range rankVariables {
		if e.exceeds(name, 0) {
			return name
		}
	}
	if e.exceeds("RANK", 0) && e.has("MASTER_ADDR") { // alone, so short a name may mean anything
		return "RANK"
	}
	nodes := e.get("PET_NNODES") // N, or MIN:MAX
	if most, _ := strconv.Atoi(nodes[strings.IndexByte(nodes, ':')+1:]); most > 1 {
		return "PET_NNODES"
	}
	return ""
}
