package limits

import (
	"errors"
	"math"
)

// Memory is how many more bytes this process can use without swapping, being
// throttled or being killed: the least of the host's available memory, the room
// under each cgroup limit above it, and the room under RLIMIT_AS and
// RLIMIT_DATA. Page cache that the kernel can drop counts as free.
//
// It is a snapshot, and other processes draw on the same memory. Memory that
// is allocated but not yet touched still counts as free, except under an rlimit.
func Memory() (uint64, error) { return thisHost().memory() }

func (h host) memory() (uint64, error) {
	rooms, err := h.rooms()
	if err != nil {
		return 0, err
	}
	return min(uint64(rooms.tightest()), h.rlimitRoom()), nil
}

// rooms leaves out the rlimits, which no other process shares.
func (h host) rooms() (bounds, error) {
	kib, ok := number(word(h.read("/proc/meminfo"), "MemAvailable:"))
	if !ok {
		return nil, errors.New("cannot read MemAvailable from /proc/meminfo; check that /proc is mounted")
	}
	rooms := bounds{"host": clamp(kib << 10)}
	h.addCgroupRooms(rooms, cgroupV1)
	h.addCgroupRooms(rooms, cgroupV2)
	return rooms, nil
}

// accounting names the memory files of one version of cgroups.
type accounting struct {
	controller string
	limits     []string
	usage      string
	// Keys of memory.stat for droppable page cache. The plain "file" and "cache"
	// totals will not do: they include shared memory, which cannot be dropped.
	droppable []string
}

var (
	cgroupV1 = accounting{"memory", []string{"memory.limit_in_bytes"}, "memory.usage_in_bytes", []string{"total_active_file", "total_inactive_file"}}
	cgroupV2 = accounting{unified, []string{"memory.max", "memory.high"}, "memory.current", []string{"active_file", "inactive_file"}}
)

func (h host) addCgroupRooms(rooms bounds, a accounting) {
	for _, dir := range h.cgroups(a.controller) {
		group := h.identity(dir)
		stat := h.read(dir + "/memory.stat")
		used, _ := number(h.read(dir + "/" + a.usage))
		for _, key := range a.droppable {
			cached, _ := number(word(stat, key))
			used = minus(used, cached)
		}
		for _, name := range a.limits {
			rooms.set(group, clamp(headroom(h.read(dir+"/"+name), used)))
		}
		// Only v1 reveals the limits of ancestors that are not mounted.
		rooms.set(group, clamp(headroom(word(stat, "hierarchical_memory_limit"), used)))
	}
}

func clamp(n uint64) int { return int(min(n, math.MaxInt)) }

func (h host) rlimitRoom() uint64 {
	limits, status := h.read("/proc/self/limits"), h.read("/proc/self/status")
	mappedKiB, _ := number(word(status, "VmSize:"))
	dataKiB, _ := number(word(status, "VmData:"))
	return min(headroom(word(limits, "Max address space"), mappedKiB<<10), headroom(word(limits, "Max data size"), dataKiB<<10))
}

func headroom(limit string, used uint64) uint64 {
	n, ok := number(limit)
	if !ok {
		return math.MaxUint64
	}
	return minus(n, used)
}

// minus stops at zero: usage can exceed a limit, and counters are read at different moments.
func minus(a, b uint64) uint64 { return a - min(a, b) }
