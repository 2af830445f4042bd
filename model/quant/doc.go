// Package quant turns a checkpoint's quantised weights, in whatever dialect, into device.Matrix values.
//
// ReadScheme parses what a model's config files say (config.go and a dialect_*.go for each library).
// A Finder holds that against the tensors' names, types and shapes, for which headers are enough.
// Its matrices read straight from the mapped files (source.go, codes.go). Quantize makes such a
// matrix of a dense one, and Common gives one format to matrices that must be stacked.
//
// What it cannot compute exactly, it refuses by the name of the key or the tensor. Only Prepare,
// Fault and CacheScale judge the values in tensors.
package quant
