package launcher

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"lockstep/launcher/internal/meeting"
)

// RankOptions are torchrun's ways to set up each rank.
type RankOptions struct {
	Role string // ROLE_NAME; empty means "default"
	// Macros says that Args are templates, in which ${local_rank} is replaced and $$ is a dollar.
	Macros bool
	// VirtualLocalRank gives every rank LOCAL_RANK=0, and shows it only its own GPU.
	VirtualLocalRank bool
	// MoreSignals end the job as StopSignals do.
	MoreSignals []syscall.Signal
	// Logs, if set, gives the ranks folders for their output and error files.
	Logs *Logs
}

func (o RankOptions) role() string { return cmp.Or(o.Role, "default") }

func (o RankOptions) stopSignals() []os.Signal {
	signals := StopSignals()
	for _, sig := range o.MoreSignals {
		signals = append(signals, sig)
	}
	return signals
}

// attempt is what the ranks of one start are told about their job.
type attempt struct {
	RunID                 string
	Node, Nodes           int
	FirstRank, WorldSize  int // FirstRank is the world rank of local rank 0
	FirstLocal, LocalSize int // the same within the node, which several agents may share
	MasterAddr            string
	MasterPort            int
	Restart, MaxRestarts  int
	Ticket                *meeting.Ticket // for Native ranks
}

// rankEnv is a local rank's environment, with the variables that torchrun sets.
func rankEnv(cfg Config, a attempt, local int) ([]string, error) {
	env := []string{"TORCH_NCCL_ASYNC_ERROR_HANDLING=1"}
	if cfg.NProc > 1 {
		env = append(env, "OMP_NUM_THREADS=1")
	}
	env = slices.Concat(env, os.Environ(), cfg.Env, []string{
		"ROLE_NAME=" + cfg.role(), "MASTER_ADDR=" + a.MasterAddr, "TORCHELASTIC_RUN_ID=" + a.RunID,
		// With True, PyTorch's ranks would wait for a store that only torchrun hosts.
		"TORCHELASTIC_USE_AGENT_STORE=False",
	})
	env = appendNumbers(env, map[string]int{"TORCHELASTIC_RESTART_COUNT": a.Restart, "TORCHELASTIC_MAX_RESTARTS": a.MaxRestarts, "MASTER_PORT": a.MasterPort})
	env = ChildEnv(env, Place{a.FirstRank + local, a.WorldSize, a.FirstLocal + local, a.LocalSize, a.Node, a.Nodes})
	if a.Ticket != nil {
		env = append(env, a.Ticket.Env(a.FirstRank+local))
	}
	if cfg.VirtualLocalRank {
		own, err := ownGPU(local)
		if err != nil {
			return nil, err
		}
		env = append(env, own...)
	}
	return lastOfEach(env), nil
}

// Place is a rank's place in its group.
type Place struct{ Rank, Size, LocalRank, LocalSize, Node, Nodes int }

// ChildEnv adds to env the variables by which torchrun tells a rank its place, and
// takes away this process's own line to a coordinator, which is for an outer job.
func ChildEnv(env []string, p Place) []string {
	env = appendNumbers(env, map[string]int{
		"RANK": p.Rank, "WORLD_SIZE": p.Size, "ROLE_RANK": p.Rank, "ROLE_WORLD_SIZE": p.Size,
		"LOCAL_RANK": p.LocalRank, "LOCAL_WORLD_SIZE": p.LocalSize, "GROUP_RANK": p.Node, "GROUP_WORLD_SIZE": p.Nodes,
	})
	if os.Getenv(meeting.TicketVar) != "" {
		env = append(env, meeting.TicketVar+"=")
	}
	return lastOfEach(env)
}

func appendNumbers(env []string, numbers map[string]int) []string {
	for name, n := range numbers {
		env = append(env, name+"="+strconv.Itoa(n))
	}
	return env
}

func lastOfEach(env []string) []string { return (&exec.Cmd{Env: env}).Environ() }

// ownGPU is the variables that make a local rank's GPU its only one.
func ownGPU(local int) ([]string, error) {
	name := "CUDA_VISIBLE_DEVICES"
	if os.Getenv("HIP_VISIBLE_DEVICES") != "" {
		name = "HIP_VISIBLE_DEVICES"
	}
	gpu := strconv.Itoa(local)
	if visible, set := os.LookupEnv(name); set {
		gpus := strings.Split(visible, ",")
		if local >= len(gpus) {
			return nil, fmt.Errorf("local rank %d has no GPU in %s=%s; start fewer ranks", local, name, visible)
		}
		gpu = strings.TrimSpace(gpus[local])
	}
	return []string{"LOCAL_RANK=0", "CUDA_VISIBLE_DEVICES=" + gpu, name + "=" + gpu}, nil
}
