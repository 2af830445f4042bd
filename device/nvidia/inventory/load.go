//go:build cuda

package inventory

import (
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// holdNVML starts NVML for the life of the process, since starting it takes far longer than a query.
var holdNVML = sync.OnceValue(func() bool { return nvml.Init() == nvml.SUCCESS })

// Load is how busy these GPUs have just been, on average, and the memory that any
// process uses on them. A figure that NVML withholds, as it does utilisation under MIG, counts as 0.
func Load(uuids []string) (percent float64, bytes int64) {
	if !holdNVML() {
		return 0, 0
	}
	for _, uuid := range uuids {
		d, r := nvml.DeviceGetHandleByUUID(uuid)
		if r != nvml.SUCCESS {
			continue
		}
		if busy, r := d.GetUtilizationRates(); r == nvml.SUCCESS {
			percent += float64(busy.Gpu) / float64(len(uuids))
		}
		if memory, r := d.GetMemoryInfo(); r == nvml.SUCCESS {
			bytes += int64(memory.Used)
		}
	}
	return percent, bytes
}
