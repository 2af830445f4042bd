package workload

import (
	"fmt"
	"slices"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/permanent"
	"lockstep/job/placement"
	"lockstep/model/roofline"
	"lockstep/runner/generate"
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
	Widened generate.Widened
	// Open makes this rank's back end, on the goroutine that will use it.
	Open func(host collective.Group, part placement.Part, s Sizes) (Backend, error)
}

// Sizes is the most that a pass asks of a device.
type Sizes struct {
	Rows, Sequences, Context int
	// Shapes is those of a rank of the group. It is nil without a model.
	Shapes func(rank int) device.Shapes
}

// Backend is a device, and the group that joins its tensors.
type Backend struct {
	Device device.Device
	Group  collective.Group
	Close  func() error // frees what Open made
	// Arithmetic names what decides how a GPU rounds. It is empty on a CPU.
	Arithmetic string
	// Measure times a GPU's memory and products, which needs room on it. It is nil on a CPU.
	Measure func() (roofline.Machine, error)
}

// checkAlike fails on every rank unless all round alike. Each picks a token's experts for itself, and
// at a near tie ranks that differ would add up slices of different experts.
func (b Backend) checkAlike() error {
	if b.Arithmetic == "" {
		return nil
	}
	all, err := collective.Gather(b.Group, b.Arithmetic)
	if r := slices.IndexFunc(all, func(theirs string) bool { return theirs != all[0] }); r >= 0 {
		return permanent.Usage(fmt.Errorf("the ranks of a replica with experts need the same GPU and cuBLAS, but its rank 0 has the %s, and its rank %d the %s; "+
			"give them one environment, or pick equal GPUs with CUDA_VISIBLE_DEVICES", all[0], r, all[r]))
	}
	return err
}
