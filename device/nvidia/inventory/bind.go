package inventory

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// FewestCPUs is what a rank needs: one to drive the GPU, and one for NCCL's threads and everything else.
const FewestCPUs = 2

// Bind confines every thread of this process, and so those it starts later, to
// the permitted CPUs near the GPU, and returns how many they are. If they are
// too few, it changes nothing and returns 0.
func (g GPU) Bind() (int, error) {
	var permitted, near unix.CPUSet
	if err := unix.SchedGetaffinity(0, &permitted); err != nil {
		return 0, fmt.Errorf("read this process's CPUs: %w", err)
	}
	for _, cpu := range g.CPUs {
		if permitted.IsSet(cpu) {
			near.Set(cpu)
		}
	}
	if near.Count() < FewestCPUs {
		return 0, nil
	}
	if err := bindThreads(&near); err != nil {
		return 0, fmt.Errorf("bind this process to the CPUs of GPU %d: %w", g.Ordinal, err)
	}
	return near.Count(), nil
}

// bindThreads repeats until it meets no new thread, since one that is not yet bound may start another.
func bindThreads(cpus *unix.CPUSet) error {
	bound := map[int]bool{}
	for again := true; again; {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		again = false
		for _, thread := range threads {
			id, err := strconv.Atoi(thread.Name())
			if err != nil || bound[id] {
				continue
			}
			if err := unix.SchedSetaffinity(id, cpus); err != nil && !errors.Is(err, unix.ESRCH) {
				return err
			}
			bound[id], again = true, true
		}
	}
	return nil
}
