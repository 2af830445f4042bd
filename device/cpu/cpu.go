// Package cpu is the device.Device of the host's processor.
//
// An op runs on all threads and is done when its call returns, so only
// allocation can fail. Each number that an op computes is one chain of
// arithmetic in a fixed order. It is therefore the same whatever the thread
// count, the other rows of the batch, or the share of a weight that a rank holds.
//
// An op's first form is plain Go in a file of its own, as in pooling.go. An inner loop that
// proves hot becomes a field of kernels, written in reference.go, and only then assembly in gen.
package cpu

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/internal/limits"
)

// Options configures a Device.
type Options struct {
	Threads int
	// Float32 keeps everything but the weights in float32. Otherwise keys and values
	// are float16, unless a model of bf16 weights meets a processor that multiplies bf16: then it attends in bf16 too.
	Float32 bool
	// Kernels is one of the names that Kernels returns. Empty or Auto picks the fastest.
	Kernels string
	// Crowded says that the threads must share cores with others, and so should not spin.
	Crowded bool
	// Memory is this device's part of the host's memory, in bytes. 0 is all that is free.
	Memory int
}

// Auto stands for the fastest kernels.
const Auto = "auto"

// Kernels names the kernel sets that this processor runs, fastest first.
func Kernels() []string {
	var names []string
	for _, k := range available() {
		names = append(names, k.name)
	}
	return names
}

// Device implements device.Device.
type Device struct {
	k         kernels
	bf16      bool // multiply bf16 weights in bf16
	float32   bool // round no inputs
	cacheType device.DType
	memory    int
	warmBytes int // the most that a thread prefetches for an attention
	pool      *pool
	arena     arena
	batch     *device.Batch
	staged    uint64  // counts the batches
	places    []place // of each row of the batch
	starts    []int   // see stretches; empty until they are needed

	// The arguments of the op in hand live here, so that running one allocates nothing.
	embed     embedOp
	norm      normOp
	matMul    matMulOp
	rounding  roundOp
	rope      ropeOp
	attention attentionOp
	deltaNet  deltaNetOp
	experts   expertsOp
	combine   combineOp
	pooling   poolingOp
	sample    sampleOp

	elementwise elementwiseOp
	index       indexOp
	normStreams normStreamsOp
	mixStreams  mixStreamsOp
	gateStreams gateStreamsOp
	gather      gatherOp
	convolution convolveOp
}

var _ device.Device = (*Device)(nil)

// New starts a device and its threads.
func New(o Options) (*Device, error) {
	choice := 0
	if o.Kernels != "" && o.Kernels != Auto {
		choice = slices.Index(Kernels(), o.Kernels)
		if choice < 0 {
			return nil, fmt.Errorf("this processor has no %q kernels; it runs %s", o.Kernels, strings.Join(Kernels(), ", "))
		}
	}
	return newDevice(available()[choice], o), nil
}

func newDevice(k kernels, o Options) *Device {
	d := &Device{k: k, bf16: k.dot != nil && !o.Float32, float32: o.Float32, cacheType: device.F16, memory: cmp.Or(o.Memory, math.MaxInt), warmBytes: cacheShare() / 4}
	if o.Float32 {
		d.cacheType = device.F32
	}
	threads := max(o.Threads, 1)
	d.pool = newPool(threads, o.Crowded || threads > limits.CPUs(), &d.k)
	return d
}

// Name implements device.Device.
func (d *Device) Name() string { return "cpu/" + d.k.name }

// SumType implements device.Device.
func (*Device) SumType(device.DType) device.DType { return device.F32 }

// InputType implements device.Device.
func (d *Device) InputType(w device.DType) device.DType {
	if d.bf16 && w == device.BF16 {
		return device.BF16
	}
	return device.F32
}

// WeightType implements device.Device.
func (d *Device) WeightType(w device.DType) device.DType { return w }

// Available implements device.Device.
func (d *Device) Available() (int, error) {
	free, err := limits.Memory()
	return min(int(free), max(d.memory-d.arena.used, 0)), err
}

// Alloc implements device.Device.
func (d *Device) Alloc(s device.Shape) (device.Tensor, error) {
	data, err := d.arena.alloc(s.Bytes())
	return device.HostTensor(s, data), err
}

// Write implements device.Device.
func (d *Device) Write(dst device.Tensor, src []byte) {
	for r := range dst.Rows {
		src = src[copy(dst.Row(r), src):]
	}
}

// Read implements device.Device.
func (d *Device) Read(dst []byte, src device.Tensor) {
	for r := range src.Rows {
		dst = dst[copy(dst, src.Row(r)):]
	}
}

// Fence implements device.Device.
func (d *Device) Fence() device.Fence { return 0 }

// Wait implements device.Device.
func (d *Device) Wait(device.Fence) error { return nil }

// place is where a row of the batch lies in its sequence.
type place struct {
	span     *device.Span
	position int
}

// Stage implements device.Device.
func (d *Device) Stage(b *device.Batch) {
	d.batch, d.places = b, d.places[:0]
	for i, span := range b.Spans {
		for position := span.Position; position < span.Position+span.Count; position++ {
			d.places = append(d.places, place{&b.Spans[i], position})
		}
	}
	d.staged++
	d.starts = d.starts[:0]
	d.attention.cache = nil
}

// Pass implements device.Device.
func (d *Device) Pass(ops func(rows, draws int)) { ops(len(d.batch.Tokens), len(d.batch.Draws)) }

// Select implements device.Device.
func (d *Device) Select(dst, src device.Tensor) {
	for i, draw := range d.batch.Draws {
		copy(dst.Row(i), src.Row(draw.Row))
	}
}

// Spread implements device.Device.
func (d *Device) Spread(dst, src device.Tensor) {
	for i, draw := range d.batch.Draws {
		copy(dst.Row(draw.Row), src.Row(i))
	}
}

// Close implements device.Device.
func (d *Device) Close() error {
	d.pool.close()
	return d.arena.free()
}
