package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// buffer allocates a tensor that no collective touches. In a dry run it has a shape and no memory.
func (b *builder) buffer(t device.DType, rows, cols int) device.Tensor {
	tensor := device.Tensor{Shape: device.Padded(t, rows, cols)}
	b.bufferBytes += tensor.Bytes()
	if b.loading() {
		tensor, b.err = b.d.Alloc(tensor.Shape)
	}
	return tensor
}

// groupBuffer allocates a tensor for collectives. Every rank must ask for the same ones in the same order.
func (b *builder) groupBuffer(s device.Shape, use collective.Use) device.Tensor {
	tensor := device.Tensor{Shape: s}
	b.bufferBytes += tensor.Bytes()
	if b.loading() {
		tensor, b.err = b.g.Alloc(s, use)
	}
	return tensor
}

// expectScratch counts float32 rows that a device may allocate by itself.
func (b *builder) expectScratch(rows, cols int) {
	b.bufferBytes += device.Padded(device.F32, rows, cols).Bytes()
}
