//go:build cuda || services

package inventory

import "github.com/NVIDIA/go-nvml/pkg/nvml"

// InstancesOf lists the UUIDs of a GPU's MIG instances that this process may use.
func InstancesOf(d nvml.Device) (uuids []string) {
	if mode, _, r := d.GetMigMode(); r != nvml.SUCCESS || mode != nvml.DEVICE_MIG_ENABLE {
		return nil
	}
	n, _ := d.GetMaxMigDeviceCount() // 0 on a failure
	for i := range n {
		if instance, r := d.GetMigDeviceHandleByIndex(i); r == nvml.SUCCESS {
			if uuid, r := instance.GetUUID(); r == nvml.SUCCESS {
				uuids = append(uuids, uuid)
			}
		}
	}
	return uuids
}
