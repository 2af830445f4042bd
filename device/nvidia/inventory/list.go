//go:build cuda

package inventory

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"os"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"gorgonia.org/cu"

	"lockstep/device/nvidia/driver"
)

// maxCPUs is as many as an affinity mask holds.
const maxCPUs = 1024

// Count is how many GPUs List would return, and like it fails if there are none. With MIG it counts the instances: see TakeInstance.
// It starts the driver only on a host without NVML, or with a GPU that NVML cannot read.
func Count() (int, error) {
	if all := instances(); len(all) > 0 {
		return len(all), nil
	}
	if nvml.Init() != nvml.SUCCESS {
		return countWithDriver()
	}
	defer nvml.Shutdown() //nolint:errcheck // nothing depends on it
	n, r := nvml.DeviceGetCount()
	if r != nvml.SUCCESS {
		return 0, fmt.Errorf("count the GPUs: NVML: %w; check that nvidia-smi works here", r)
	}
	var uuids []string
	for i := range n {
		var uuid string
		d, r := nvml.DeviceGetHandleByIndex(i)
		if r == nvml.SUCCESS {
			uuid, r = d.GetUUID()
		}
		switch r {
		case nvml.SUCCESS:
			uuids = append(uuids, uuid)
		case nvml.ERROR_NO_PERMISSION: // another job's, which CUDA does not number
		default: // a dead GPU, which this job may not need
			return countWithDriver()
		}
	}
	if n = countVisible(uuids); n > 0 {
		return n, nil
	}
	if value, set := os.LookupEnv(visibleVar); set {
		return 0, fmt.Errorf("%s=%q leaves none of this host's %d GPUs; correct it or unset it", visibleVar, value, len(uuids))
	}
	return 0, errors.New("the NVIDIA driver shows no GPU; check that this job was given one")
}

func countWithDriver() (int, error) {
	gpus, err := List()
	return len(gpus), err
}

// answers reports whether NVIDIA's libraries know of a GPU, wherever its device files are.
func answers() bool {
	n, _ := Count()
	return n > 0
}

// List returns the GPUs in CUDA's order, which is by speed unless
// CUDA_DEVICE_ORDER or CUDA_VISIBLE_DEVICES says otherwise, and so is not NVML's.
// Having none is an error.
func List() ([]GPU, error) {
	if err := driver.Load(); err != nil {
		if value, set := os.LookupEnv(visibleVar); set && !errors.Is(err, driver.ErrMissing) {
			err = fmt.Errorf("with %s=%q: %w", visibleVar, value, err)
		}
		return nil, err
	}
	n, err := cu.NumDevices()
	if err != nil {
		return nil, driver.Wrap("cuDeviceGetCount", err)
	}
	if n == 0 {
		return nil, fmt.Errorf("the NVIDIA driver shows no GPU; check %s", visibleVar)
	}
	haveNVML := nvml.Init() == nvml.SUCCESS
	if haveNVML {
		defer nvml.Shutdown() //nolint:errcheck // nothing depends on it
	}
	gpus := make([]GPU, n)
	for i := range gpus {
		if gpus[i], err = describe(i); err != nil {
			return nil, fmt.Errorf("describe GPU %d: %w", i, err)
		}
		if haveNVML {
			gpus[i].consultNVML()
		}
	}
	return gpus, nil
}

func describe(ordinal int) (GPU, error) {
	d, err := cu.GetDevice(ordinal)
	if err != nil {
		return GPU{}, driver.Wrap("cuDeviceGet", err)
	}
	var errs []error
	attribute := func(a cu.DeviceAttribute) int {
		value, err := d.Attribute(a)
		errs = append(errs, err)
		return value
	}
	name, nameErr := d.Name()
	uuid, uuidErr := d.UUID()
	total, totalErr := d.TotalMem()
	g := GPU{
		Ordinal: ordinal, Name: name, UUID: "GPU-" + uuid.String(), Total: int(total),
		PCI:   fmt.Sprintf("%04x:%02x:%02x.0", attribute(cu.PciDomainID), attribute(cu.PciBusID), attribute(cu.PciDeviceID)),
		Major: attribute(cu.ComputeCapabilityMajor), Minor: attribute(cu.ComputeCapabilityMinor),
	}
	return g, errors.Join(append(errs, nameErr, uuidErr, totalErr)...)
}

// consultNVML adds what NVML will tell. Containers and virtual GPUs withhold some of it, and a job runs without.
func (g *GPU) consultNVML() {
	if release, r := nvml.SystemGetDriverVersion(); r == nvml.SUCCESS {
		g.Driver = release
	}
	d, r := nvml.DeviceGetHandleByUUID(g.UUID)
	whole := d
	if r != nvml.SUCCESS {
		instance := "MIG" + g.UUID[len("GPU"):]
		if d, r = nvml.DeviceGetHandleByUUID(instance); r != nvml.SUCCESS {
			return
		}
		g.UUID = instance
		if whole, r = d.GetDeviceHandleFromMigDeviceHandle(); r != nvml.SUCCESS {
			whole = d
		}
	}
	if state, r := d.GetNvLinkState(0); r == nvml.SUCCESS && state == nvml.FEATURE_ENABLED {
		g.NVLinked = 2
		if end, r := d.GetNvLinkRemoteDeviceType(0); r == nvml.SUCCESS && end == nvml.NVLINK_DEVICE_TYPE_SWITCH {
			g.NVLinked = math.MaxInt32
		}
	}
	if memory, r := d.GetMemoryInfo(); r == nvml.SUCCESS {
		g.Free = int(memory.Free)
	}
	if mask, r := whole.GetCpuAffinity(maxCPUs); r == nvml.SUCCESS {
		for i, word := range mask {
			for ; word != 0; word &= word - 1 {
				g.CPUs = append(g.CPUs, i*bits.UintSize+bits.TrailingZeros(word))
			}
		}
	}
}
