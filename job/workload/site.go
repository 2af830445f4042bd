package workload

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/go-hclog"

	"lockstep/collective"
	"lockstep/job/placement"
	"lockstep/launcher"
)

// Site is where one rank runs.
type Site struct {
	Group    collective.Group // its replica
	Replica  placement.Layout // the parts of that group's ranks
	Part     placement.Part   // its own among them
	First    int              // the number in the world of the replica's rank 0
	Replicas int              // in the world
	GPUs     []placement.GPU  // that it sees; none on a CPU
	Address  string           // of its host, as the other ranks reach it
	Log      hclog.Logger
}

// TorchEnv is the environment of a child that takes this rank's place in a
// torch.distributed group of the replica, and finds its GPU at cuda:LOCAL_RANK. All ranks
// call it. MASTER_PORT is new, and kept from other programs until release.
func (s Site) TorchEnv() (env []string, release func(), err error) {
	rank, release := s.Group.Rank(), func() {}
	var master []byte
	if rank == 0 {
		port, free, err := launcher.ReservePort()
		if err != nil {
			return nil, nil, err
		}
		master, release = fmt.Appendf(nil, "MASTER_ADDR=%s\nMASTER_PORT=%d", s.Address, port), free
	}
	if master, err = s.Group.Announce(master, 0); err != nil {
		release()
		return nil, nil, err
	}

	var hosts, neighbours []int
	for r, p := range s.Replica {
		hosts = append(hosts, p.Host)
		if p.Host == s.Part.Host {
			neighbours = append(neighbours, r)
		}
	}
	hosts = slices.Compact(hosts)
	local := slices.Index(neighbours, rank)
	env = slices.Concat(os.Environ(), strings.Split(string(master), "\n"))
	if visible, own := s.visible(neighbours, local); visible != nil {
		env, local = append(env, "CUDA_VISIBLE_DEVICES="+strings.Join(visible, ",")), own
	}
	return launcher.ChildEnv(env, launcher.Place{
		Rank: rank, Size: len(s.Replica), LocalRank: local, LocalSize: len(neighbours), Node: slices.Index(hosts, s.Part.Host), Nodes: len(hosts),
	}), release, nil
}

// visible lists the GPUs to show a child, or none to leave them be, and its own place among them.
func (s Site) visible(neighbours []int, local int) (gpus []string, own int) {
	if len(s.GPUs) > 0 {
		for _, r := range neighbours {
			uuid := s.Replica[r].UUID
			// Under srun --gpus-per-task a rank sees no other's, and CUDA takes no list that repeats one.
			if slices.Contains(gpus, uuid) || !slices.ContainsFunc(s.GPUs, func(g placement.GPU) bool { return g.UUID == uuid }) {
				return []string{s.Part.UUID}, 0
			}
			gpus = append(gpus, uuid)
		}
		return gpus, local
	}
	// A build without CUDA lists no GPUs, yet two replicas on a host must not both start at the first.
	skip := s.First + neighbours[0] - s.Part.Host
	if skip == 0 {
		return nil, 0
	}
	if list, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); set {
		gpus = strings.Split(list, ",")
		if len(gpus) < skip+len(neighbours) {
			return nil, 0
		}
		return gpus[skip:][:len(neighbours)], local
	}
	for i := range neighbours {
		gpus = append(gpus, strconv.Itoa(skip+i))
	}
	return gpus, local
}
