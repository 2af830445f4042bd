// Package placement decides how the ranks of a job divide their hosts' cores,
// memory and GPUs, and how many of them share one copy of the model.
//
// Each rank reports its Resources. The rest is a function of all ranks'
// reports, with no I/O. It fails only if the ranks cannot be given what they need.
package placement

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"

	"lockstep/collective"
	"lockstep/internal/limits"
	"lockstep/rank"
)

// GPU is a device that a rank sees.
type GPU struct {
	UUID     string
	Free     int // bytes
	NVLinked int // how many GPUs NVLink joins with it
}

// Resources is what one rank finds around it, before any has loaded anything.
type Resources struct {
	Host     int // the first rank of its host
	Hostname string
	Claim    limits.Claim
	GPUs     []GPU // none for a CPU rank
	Allotted int   // GPUs that Slurm gave the job on this host, seen or not
}

// Hostname names this host in messages.
func Hostname() string {
	name, _ := os.Hostname()
	return cmp.Or(os.Getenv("SLURMD_NODENAME"), name, "this host")
}

// OwnResources describes this process, which sees gpus.
func OwnResources(env rank.Env, gpus []GPU) (Resources, error) {
	claim, err := limits.OwnClaim()
	allotted, _ := strconv.Atoi(os.Getenv("SLURM_GPUS_ON_NODE")) // 0 outside Slurm
	return Resources{env.Rank - env.LocalRank, Hostname(), claim, gpus, allotted}, err
}

// Part is what one rank may use.
type Part struct {
	limits.Share
	Host     int    // as in Resources
	GPU      int    // its place in the rank's list
	UUID     string // of that GPU
	NVLinked int    // likewise
	// Crowded says that two ranks of its group have one GPU. Layout.Group sets it, alike for them all.
	Crowded bool
	// DeviceMemory is the rank's part of its GPU's memory, or else of the host's.
	DeviceMemory int
}

// Layout has a Part for each rank.
type Layout []Part

// Divide shares out the hosts. Ranks get a GPU each, unless shareGPUs allows less. The notes tell of GPUs that stay idle.
func Divide(resources []Resources, shareGPUs bool) (l Layout, notes []string, err error) {
	claims := make([]limits.Claim, len(resources))
	for r, s := range resources {
		claims[r] = s.Claim
	}
	for r, share := range limits.Divide(claims) {
		l = append(l, Part{Share: share, Host: resources[r].Host, DeviceMemory: share.Memory})
	}
	if slices.ContainsFunc(resources, func(s Resources) bool { return len(s.GPUs) == 0 }) {
		return l, nil, nil
	}
	l.chooseGPUs(resources)
	for first := 0; first < len(resources); {
		end := first + l.ranksOn(first)
		seen, users := map[string]bool{}, map[string]int{}
		for r := first; r < end; r++ {
			users[resources[r].GPUs[l[r].GPU].UUID]++
			for _, gpu := range resources[r].GPUs {
				seen[gpu.UUID] = true
			}
		}
		for r := first; r < end; r++ {
			gpu := resources[r].GPUs[l[r].GPU]
			l[r].DeviceMemory = gpu.Free / users[gpu.UUID]
		}
		host, have := resources[first].Hostname, max(len(seen), resources[first].Allotted)
		if len(users) < end-first && !shareGPUs {
			return nil, nil, fmt.Errorf("%d ranks on %s need a GPU each, and have %d GPUs between them; start fewer ranks, or give the job more GPUs (see CUDA_VISIBLE_DEVICES)",
				end-first, host, len(users))
		}
		if len(users) < have {
			notes = append(notes, fmt.Sprintf("%d of the %d GPUs on %s stay idle; start a rank for each to use them", have-len(users), have, host))
		}
		first = end
	}
	return l, notes, nil
}

// DivideOver is Divide for ranks that are already one group. Each calls it with its own resources.
func DivideOver(g collective.Host, own Resources, shareGPUs bool) (l Layout, notes []string, err error) {
	resources, err := collective.Gather(g, own)
	if err != nil {
		return nil, nil, err
	}
	l, notes, err = Divide(resources, shareGPUs)
	return l.Group(0, len(l)), notes, err
}

// Group returns the parts of n ranks from first, as those of one group.
func (l Layout) Group(first, n int) Layout {
	group, used, crowded := slices.Clone(l[first:][:n]), map[string]bool{}, false
	for _, p := range group {
		crowded, used[p.UUID] = crowded || used[p.UUID], p.UUID != ""
	}
	for r := range group {
		group[r].Crowded = crowded
	}
	return group
}

// chooseGPUs gives each rank the least used GPU that it sees. Those with the fewest to choose from go first.
func (l Layout) chooseGPUs(resources []Resources) {
	order := make([]int, len(resources))
	for r := range order {
		order[r] = r
	}
	slices.SortStableFunc(order, func(a, b int) int { return len(resources[a].GPUs) - len(resources[b].GPUs) })
	users := map[[2]string]int{}
	for _, r := range order {
		name := func(gpu GPU) [2]string { return [2]string{resources[r].Claim.Machine, gpu.UUID} }
		gpu := slices.MinFunc(resources[r].GPUs, func(a, b GPU) int { return users[name(a)] - users[name(b)] })
		users[name(gpu)]++
		l[r].GPU, l[r].UUID, l[r].NVLinked = slices.Index(resources[r].GPUs, gpu), gpu.UUID, gpu.NVLinked
	}
}

func (l Layout) ranksOn(host int) (n int) {
	for _, p := range l {
		if p.Host == host {
			n++
		}
	}
	return n
}

// Cores is how many whole cores these ranks have between them on a host, and at least 1.
func (l Layout) Cores(host int) int {
	cores := 1e-3 // for rounding
	for _, p := range l {
		if p.Host == host {
			cores += p.Cores
		}
	}
	return max(int(cores), 1)
}
