//go:build !cuda

package main

import "lockstep/observe/metrics"

// gpuSensors finds none, since this build cannot load NVML.
func gpuSensors() metrics.Sensors { return nil }
