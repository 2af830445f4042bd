package inventory

// GPU is a device that this process may use.
type GPU struct {
	Ordinal      int // CUDA's number for it, in this process
	Name         string
	UUID         string // as nvidia-smi -L gives it
	PCI          string // domain:bus:device.function
	Major, Minor int    // compute capability
	Total        int    // bytes of memory

	// These come from NVML, and are zero on a host without it.
	Free   int    // bytes, before this process makes its context
	Driver string // the driver's release
	CPUs   []int  // those nearest to it
	// NVLinked is how many GPUs NVLink is sure to join with it, itself included: any number through a switch, or else a pair.
	NVLinked int
}
