package inventory

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// Present reports whether this host gives the process an NVIDIA GPU, whether or
// not the software to use it is installed. A CUDA_VISIBLE_DEVICES that is empty
// or -1 withholds all GPUs. One that names a GPU that is not there is taken for
// a mistake, which the caller should report rather than run on the CPU.
func Present() bool { return present("/") || answers() }

func present(root string) bool {
	if list, set := entries(); set && len(list) == 0 {
		return false
	}
	find := func(pattern string) []string {
		paths, _ := filepath.Glob(filepath.Join(root, pattern))
		return paths
	}
	if nodes := find("dev/nvidia[0-9]*"); len(nodes) > 0 {
		// Slurm's device cgroup leaves the nodes in place, and denies access.
		return slices.ContainsFunc(nodes, func(node string) bool { return unix.Access(node, unix.R_OK|unix.W_OK) == nil })
	}
	exists := func(path string) bool {
		_, err := os.Stat(filepath.Join(root, path))
		return err == nil
	}
	// nvidia-modprobe makes the nodes on first use. A container without GPUs lacks it, yet sees the host's /proc.
	unused := len(find("proc/driver/nvidia/gpus/*")) > 0 && exists("usr/bin/nvidia-modprobe")
	wsl := exists("dev/dxg") && exists("usr/lib/wsl/lib/libcuda.so.1")
	return unused || wsl
}
