// Package health reads the load and the errors of GPUs from NVML. It needs cgo, and so the build tag cuda or services.
package health
