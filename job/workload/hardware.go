package workload

import (
	"lockstep/collective"
	"lockstep/device"
	"lockstep/job/placement"
)

// Hardware is a kind of device.
type Hardware struct {
	Kind string // its value of --device
	// GPUs lists those that this rank sees. It lists none for a CPU rank.
	GPUs      func() ([]placement.GPU, error)
	ShareGPUs bool
	// GPULoad is how busy some GPUs are on average, and the memory in use on them all. It may be nil.
	GPULoad func(uuids []string) (percent float64, bytes int64)
	// Kernels names the arithmetic that this host will use, where processors differ in it.
	Kernels string
	// These say what the device widens to float32.
	WideWeights, WideCache bool
	// Open makes this rank's back end, on the goroutine that will use it.
	Open func(host collective.Group, part placement.Part, s Sizes) (Backend, error)
}

// Sizes is the most that a pass asks of a device.
type Sizes struct{ Rows, Sequences, Context int }

// Backend is a device, and the group that joins its tensors.
type Backend struct {
	Device device.Device
	Group  collective.Group
	Close  func() error // frees what Open made
}
