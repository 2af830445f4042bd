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
		}, measureFor)
		return nil
	})
	return perSecond, err
}

// ProductRate measures the operations per second in a product of square matrices of a format and a size, with bfloat16 inputs.
func (d *Device) ProductRate(f device.Format, size int) (perSecond float64, err error) {
	options := d.options
	d.options.Choices, d.options.Deterministic = nil, false
	d.options.MaxRows = size // for which loading reserves its buffers
	defer func() { d.options = options }()
	err = d.temporarily(func() error {
		rows, input := size, d.InputType(device.BF16)
		layer := device.LinearShape{Format: f, Outputs: size, Inputs: size}.Noise(input, 0)
		layer.Parts[0].InputScale = 0x1p-12
		w, err := d.Load(layer)
		if err != nil {
			return err
		}
		both, err := d.Alloc(device.Padded(input, 2*rows, size))
		if err != nil {
			return err
		}
		dst, x := both.RowRange(0, rows), both.RowRange(rows, 2*rows)
		d.copyOverlapping(x, device.Noise(device.Format{Type: input}, rows, size, 0).Overlapping)
		d.MatMul(dst, x, w)
		rounded, _ := d.planFor(x, w)
		perSecond = 2 * float64(rows*size*size) * d.rate(func() {
			d.fresh = rounded // which the first product has left, so that only the product is timed
			d.MatMul(dst, x, w)
		}, measureFor)
		return nil
	})
	return perSecond, err
}

// rate is how many times a second op runs, once warm. It is 0 if the device fails.
func (d *Device) rate(op func(), least time.Duration) float64 {
	for times := 1; ; times *= 2 {
		start := time.Now()
		for i := 0; i < times && d.err == nil; i++ {
			op()
		}
		if device.Sync(d) != nil {
			return 0
		}
		if took := time.Since(start); times > 1 && took >= least {
			return float64(times) / took.Seconds()
		}
	}
}
