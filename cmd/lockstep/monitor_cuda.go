//go:build cuda

package main

import (
	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"lockstep/observe/health"
	"lockstep/observe/metrics"
)

func gpuSensors() metrics.Sensors { return health.Open(nvml.New()) }
