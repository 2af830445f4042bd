//go:build !cuda

package inventory

// answers is false, since this build cannot load NVIDIA's libraries.
func answers() bool { return false }

// TakeInstance does nothing in a build without CUDA.
func TakeInstance(int) {}

// HasInstances is false in a build without CUDA.
func HasInstances() bool { return false }
