//go:build cuda

package main

import "lockstep/device/nvidia/inventory"

// gpuName is the model of a GPU that this process sees, or "".
func gpuName(uuid string) string {
	if uuid == "" {
		return ""
	}
	gpus, _ := inventory.List() // the name is only shown
	for _, gpu := range gpus {
		if gpu.UUID == uuid {
			return gpu.Name
		}
	}
	return ""
}
