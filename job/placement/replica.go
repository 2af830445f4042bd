package placement

import (
	"cmp"
	"slices"
	"strings"
)

// Need says what a model asks of a replica.
type Need struct {
	MostRanks int
	Bytes     func(ranks int) int // on each rank's device
	// Fewest prefers small replicas, as GPUs do. CPU ranks on a host share its memory
	// bandwidth, so there one large replica reads the weights once for them all.
	Fewest bool
	// Throughput, unless it is nil, estimates a replica's, if each of its ranks has so much memory.
	Throughput func(ranks, memory int, nvlink bool) float64
}

// worthMoreRanks is the gain for each rank at which a larger replica is chosen. An estimate is no better than that.
const worthMoreRanks = 1.1

// ReplicaSize is the default number of ranks in a replica. It divides the world, so that no rank
// is idle. Sizes that keep every replica on one host come first. If none fits, it is the largest.
// Of those on one host that fit, it takes the one whose Throughput is the most for each rank.
func (l Layout) ReplicaSize(n Need) int {
	if slices.ContainsFunc(l, func(p Part) bool { return strings.HasPrefix(p.UUID, "MIG-") }) {
		return 1 // NCCL does not join MIG instances
	}
	var within, across []int
	for size := 1; size <= min(len(l), n.MostRanks); size++ {
		switch {
		case len(l)%size != 0:
		case slices.ContainsFunc(l, func(p Part) bool { return p.Host%size != 0 }):
			across = append(across, size)
		default:
			within = append(within, size)
		}
	}
	if !n.Fewest {
		slices.Reverse(within)
	}
	sizes := slices.Concat(within, across)
	least := slices.MinFunc(l, func(a, b Part) int { return cmp.Compare(a.DeviceMemory, b.DeviceMemory) }).DeviceMemory
	first := slices.IndexFunc(sizes, func(size int) bool { return n.Bytes(size) <= least })
	if first < 0 {
		return slices.Max(sizes)
	}
	best := sizes[first]
	if n.Throughput == nil || first+1 >= len(within) {
		return best
	}
	perRank := func(size int) float64 {
		nvlink := !slices.ContainsFunc(l, func(p Part) bool { return p.NVLinked < size })
		return n.Throughput(size, least, nvlink) / float64(size)
	}
	for _, size := range within[first+1:] {
		if perRank(size) > worthMoreRanks*perRank(best) {
			best = size
		}
	}
	return best
}
