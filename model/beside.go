package model

import "lockstep/device"

// branch is a block and the norm of its result.
type branch struct {
	block block
	after device.Norm
}

// beside is two blocks that read the same residual stream, each through its own norm. It gives their sum.
type beside struct {
	first, second branch
	secondNorm    device.Norm // the first has that of the residual
	*besideBuffers
}

type besideBuffers struct{ sum, other device.Tensor }

func (b *builder) beside(first branch, secondNorm device.Norm, second branch) block {
	type key struct{}
	buffers := once(b, key{}, func() *besideBuffers {
		buffer := func() device.Tensor { return b.buffer(device.F32, b.MaxRows, b.Hidden) }
		return &besideBuffers{buffer(), buffer()}
	})
	return &beside{first, second, secondNorm, buffers}
}

func (s *beside) reader() device.Weight { return s.first.block.reader() }

func (s *beside) forward(p *pass, x device.Tensor) device.Tensor {
	sum, other := s.sum.RowRange(0, x.Rows), s.other.RowRange(0, x.Rows)
	p.d.AddNorm(sum, s.first.block.forward(p, x), device.Tensor{}, s.first.after)

	p.delta = device.Tensor{} // the first norm has added it
	x = p.addNorm(s.secondNorm, s.second.block.reader())
	p.d.AddNorm(other, s.second.block.forward(p, x), device.Tensor{}, s.second.after)

	p.d.Elementwise(sum, sum, other, device.ScaledSum, 1)
	return sum
}
