package model

import (
	"lockstep/collective"
	"lockstep/device"
)

// block is a part of a layer, such as attention or an MLP, with this rank's shard of its weights.
type block interface {
	// forward enqueues the block for x, the normed residual stream. It returns what to add to
	// the stream, whole on every rank, or the zero Tensor if the pass need not go on.
	forward(p *pass, x device.Tensor) (delta device.Tensor)
	// reader is the weight by which forward first multiplies x, or nil.
	reader() device.Weight
}

// layer mixes the positions of each sequence, and then transforms each position by itself.
type layer struct {
	mixer, ffn residual

	// Most families have none of these.
	mixerStreams, ffnStreams *streamMixer // come before each residual
	last                     block        // follows the ffn, and reads the residual stream without a norm
	scale                    *float32     // multiplies the residual stream at the end
}

// residual is a block that reads the residual stream through a norm, and adds to it.
type residual struct {
	norm  device.Norm
	block block
}

// pass is the state of one forward pass.
type pass struct {
	d      device.Device
	g      collective.Group
	caches []device.Cache // one for each cache group
	states device.Tensor  // a row for each slot of recurrent state

	x        device.Tensor // the residual stream, equal on all ranks
	delta    device.Tensor // what is yet to be added to x: the next norm does that, in the same op
	streams  device.Tensor // the residual streams of a model that has several; x is then their last mix
	normed   device.Tensor // the buffer for the norms of x
	lastNorm device.Norm   // that filled it

	rows      int           // of the batch; x has fewer once dropUndrawn has narrowed it
	draws     int           // how many rows the caller wants
	drawn     device.Tensor // the buffer for those rows of x
	lastLayer bool          // of those that write a cache. Any later ones share its keys and values
}

// runLayer enqueues l, and reports whether the pass goes on.
func (p *pass) runLayer(l *layer) bool {
	l.mixerStreams.forward(p)
	if !p.run(&l.mixer) {
		return false
	}
	l.ffnStreams.forward(p)
	if !p.run(&l.ffn) {
		return false
	}
	if l.last != nil {
		p.settle(1)
		p.delta = l.last.forward(p, p.unnormed())
	}
	if l.scale != nil {
		p.settle(*l.scale)
	}
	return true
}

// settle brings the residual stream up to date, and multiplies it by scale.
func (p *pass) settle(scale float32) {
	p.d.Elementwise(p.x, p.x, p.delta, device.ScaledSum, scale)
	p.delta = device.Tensor{}
}

// unnormed returns the residual stream, which is up to date, as the input of a matrix multiply.
func (p *pass) unnormed() device.Tensor {
	input := p.normed.RowRange(0, p.x.Rows)
	p.d.Elementwise(input, p.x, device.Tensor{}, device.Scaled, 1)
	return input
}

// run enqueues r, and reports whether the pass goes on.
func (p *pass) run(r *residual) bool {
	p.delta = r.block.forward(p, p.addNorm(r.norm, r.block.reader()))
	return p.delta.Mem != nil
}

// addNorm brings the residual stream up to date, and returns its norm, which reader multiplies next.
func (p *pass) addNorm(n device.Norm, reader device.Weight) device.Tensor {
	p.lastNorm = n
	n.Reader = reader
	normed := p.normed.RowRange(0, p.x.Rows)
	p.d.AddNorm(normed, p.x, p.delta, n)
	return normed
}

// finished reports whether a mixer may stop once it has written its cache.
func (p *pass) finished() bool { return p.lastLayer && p.draws == 0 || p.g.Err() != nil }

// dropUndrawn is for a mixer to call on its mixed rows. After the last layer's mixing only the rows that
// draws name are of use, so there it moves those of mixed to spare, and narrows the residual stream too.
func (p *pass) dropUndrawn(mixed, spare device.Tensor) device.Tensor {
	if !p.lastLayer || p.draws >= mixed.Rows {
		return mixed
	}
	p.d.Select(p.drawn, p.x)
	p.d.Select(spare, mixed)
	p.x = p.drawn.RowRange(0, p.draws)
	return spare.RowRange(0, p.draws)
}
