//go:build cuda

package cuda

import (
	"time"

	"gorgonia.org/cu"

	"lockstep/device"
	"lockstep/device/internal/intmath"
	"lockstep/device/nvidia/driver"
)

// measureFor is long enough that the host's share of a measurement vanishes.
const measureFor = 100 * time.Millisecond

// CopyBandwidth measures the bytes read plus written per second in a copy within
// the GPU's memory. It needs twice so many bytes free. Far more than the L2 cache,
// such as 1 GiB, gives the memory's speed.
func (d *Device) CopyBandwidth(bytes int) (perSecond float64, err error) {
	err = d.temporarily(func() error {
		t, err := d.Alloc(device.Dense(device.F32, 2, intmath.CeilDiv(bytes, 4)))
		if err != nil {
			return err
		}
		src, size := cu.DevicePtr(address(t)), pitch(t)
		perSecond = 2 * float64(size) * d.rate(func() {
			d.enqueued(driver.Wrap("cuMemcpyDtoDAsync", cu.MemcpyDtoDAsync(src+cu.DevicePtr(size), src, int64(size), d.stream)))
		})
		return nil
	})
	return perSecond, err
}

// rate is how many times a second op runs, once warm. It is 0 if the device fails.
func (d *Device) rate(op func()) float64 {
	for times := 1; ; times *= 2 {
		start := time.Now()
		for i := 0; i < times && d.err == nil; i++ {
			op()
		}
		if device.Sync(d) != nil {
			return 0
		}
		if took := time.Since(start); times > 1 && took >= measureFor {
			return float64(times) / took.Seconds()
		}
	}
}
