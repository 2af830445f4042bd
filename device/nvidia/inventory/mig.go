//go:build cuda

package inventory

import (
	"os"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// TakeInstance leaves this process one of the MIG instances, if it may use any, since CUDA shows a process
// only the first. The ranks of a host pass their numbers, before anything starts the driver.
func TakeInstance(localRank int) {
	if all := instances(); len(all) > 0 {
		_ = os.Setenv(visibleVar, all[localRank%len(all)]) // both strings are well formed
	}
}

// instances lists those that CUDA_VISIBLE_DEVICES starts with, or without it the host's. Any instance hides the whole GPUs from CUDA.
func instances() (uuids []string) {
	if list, set := entries(); set {
		if end := slices.IndexFunc(list, func(entry string) bool { return !isMIG(entry) }); end >= 0 {
			return list[:end]
		}
		return list
	}
	if nvml.Init() != nvml.SUCCESS {
		return nil
	}
	defer nvml.Shutdown()         //nolint:errcheck // nothing depends on it
	n, _ := nvml.DeviceGetCount() // 0 on a failure
	for i := range n {
		if d, r := nvml.DeviceGetHandleByIndex(i); r == nvml.SUCCESS {
			uuids = append(uuids, InstancesOf(d)...)
		}
	}
	return uuids
}

// HasInstances reports whether this process will use MIG, with which it can neither join others nor see several devices.
func HasInstances() bool { return len(instances()) > 0 }
