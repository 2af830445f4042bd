// Package cuda is the device.Device of one NVIDIA GPU, of compute capability 8.0
// or later. It needs the build tag cuda.
//
// A Device owns one stream, on which every op is enqueued, and the goroutine
// that made it, which stays locked to its thread until Close. Dense GEMMs go
// through cuBLAS, and FP8 ones through cuBLASLt. All else is the kernels of
// package kernels, which says how to add one. Passes that only decode are
// replayed as CUDA graphs. The same calls give the same answers on one GPU, but
// unless Options.Deterministic is set, rounding depends on what else is in the batch.
// Some ops have candidates beside their proven kernels: see package tuning.
//
// New checks every kernel with the quick cases of package opcheck, and none that is wrong
// ever runs again. After that the first failure is kept: later ops do nothing,
// and Wait returns it. Every wait polls, so that Watch can end it.
package cuda
