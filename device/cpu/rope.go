package cpu

import (
	"slices"

	"lockstep/device"
)

// stretchRows is the most rows that one task stores. They fill a cache line of each step of the keys.
const stretchRows = 16

// ones leaves rows unscaled.
var ones = slices.Repeat([]float32{1}, max(stretchRows, tileQueries))

// RoPE implements device.Device.
func (d *Device) RoPE(qkv device.Tensor, kv device.Cache, layer int, n device.HeadNorm, r device.Rotary) {
	o := &d.rope
	o.places, o.starts = d.places, d.stretches()
	o.qkv, o.cache, o.layer, o.norm = operandOf(qkv), kv.(*cache), layer, n
	heads := o.cache.spec.Heads
	o.kvHeads = o.cache.kvHeads
	if qkv.Cols == heads.Count*heads.Dim {
		o.kvHeads = 0
	}
	if n.Values && len(o.unitGain) < heads.Dim {
		o.unitGain = slices.Repeat([]float32{1}, heads.Dim)
	}
	o.rotary = nil
	if r != nil {
		o.rotary = r.(*rotary)
		o.stale = o.rotary.claim(d.staged, len(d.places))
	}
	d.pool.run(o, len(o.starts)-1)
}

// ropeOp rotates and stores a stretch of one span's rows in each task.
type ropeOp struct {
	qkv    operand
	cache  *cache
	layer  int
	norm   device.HeadNorm
	rotary *rotary // nil if nothing is rotated
	stale  bool    // each task must first fill its rows of rotary

	kvHeads  int       // in qkv, which may have none
	unitGain []float32 // of the values' norm

	places []place
	starts []int
}

// stretches gives the first row of each stretch of the batch, and the end of the last. They are aligned to
// positions, so that each lies in one page, and no two share a step of BF16 values or a block of an index.
func (d *Device) stretches() []int {
	if len(d.starts) > 0 {
		return d.starts
	}
	for r, at := range d.places {
		if r == at.span.Row || at.position%stretchRows == 0 {
			d.starts = append(d.starts, r)
		}
	}
	d.starts = append(d.starts, len(d.places))
	return d.starts
}

func (o *ropeOp) run(w *worker, task int) {
	c, first, end := o.cache, o.starts[task], o.starts[task+1]
	queries, dim := c.spec.Heads.Count, c.spec.Heads.Dim
	for r := first; r < end; r++ {
		row := o.qkv.row(r, (queries+c.spec.Heads.Vectors()*o.kvHeads)*dim)
		if o.norm.Query.Mem != nil {
			o.normalize(w, row)
		}
		if o.rotary != nil {
			if o.stale {
				o.rotary.fill(o.rotary.row(r), o.places[r].position)
			}
			o.rotary.rotate(w, row[:(queries+o.kvHeads)*dim], dim, o.rotary.row(r))
		}
	}

	at := o.places[first]
	page, slot := c.pagesOf(at.span)[at.position/pageSize], at.position%pageSize
	for h := range o.kvHeads {
		head := c.head(page, o.layer, h)
		keys := o.qkv.at(first, 4*(queries+h)*dim)
		values := keys // the kernels read the two in different layouts, so a latent is stored twice
		if !c.spec.Heads.Latent {
			values = keys.at(0, 4*c.kvHeads*dim)
		}
		if scale := c.spec.Scale(o.layer); c.spec.FP8 {
			c.storeFP8Keys(w, head, slot, keys, end-first, scale.Key)
			c.storeFP8Values(w, head[len(head)/2:], slot, values, end-first, scale.Value)
		} else {
			c.storeKeys(w, head, slot, keys, end-first)
			c.storeValues(w, head[len(head)/2:], slot, values, end-first)
		}
	}
}

// normalize applies the norm to each head of a row that has one.
func (o *ropeOp) normalize(w *worker, row []float32) {
	queries, dim := o.cache.spec.Heads.Count, o.cache.spec.Heads.Dim
	gain := floats(o.norm.Query, 0)
	for h := range len(row) / dim {
		switch h {
		case queries:
			gain = floats(o.norm.Key, 0)
		case queries + o.kvHeads:
			if !o.norm.Values {
				return
			}
			gain = o.unitGain
		}
		head := row[h*dim:][:dim]
		w.normalize(head, head, gain, o.norm.Eps)
	}
}

// storeKeys makes count rows of keys the columns of a panel from slot on.
func (c *cache) storeKeys(w *worker, panel []byte, slot int, keys operand, count int) {
	dim := c.spec.Heads.Dim
	length := dim * c.dtype.Size()
	if c.dtype != device.F32 {
		narrowed := operand{device.Raw(w.floats(count * dim)), length}
		w.storeRows(narrowed, c.dtype, keys, dim, ones[:count])
		keys = narrowed
	}
	var rows [stretchRows][]byte
	for r := range count {
		rows[r] = keys.at(r, 0).data[:length]
	}
	w.setColumns(panel[slot*stepBytes(c.dtype)/panelCols:], rows[:count], stepBytes(c.dtype)/panelCols)
}

// storeValues makes count rows of values the inputs of some pieces from slot on.
func (c *cache) storeValues(w *worker, pieces []byte, slot int, values operand, count int) {
	step := stepBytes(c.dtype)
	for i := range c.pieces {
		piece, part := operand{pieces[i*c.piece:], step}, values.at(0, 4*i*panelCols)
		n := min(panelCols, c.spec.Heads.Dim-i*panelCols)
		if c.dtype != device.BF16 {
			w.storeRows(piece.at(slot, 0), c.dtype, part, n, ones[:count])
			continue
		}
		// The last position may be the first of its step. The second is then zero, and never a stale NaN.
		for half, store := range w.pairRows {
			if r := (slot + half) % 2; r < count {
				store(&piece.at((slot+r)/2, 0).data[0], step, &part.row(r, n)[0], 2*part.stride, (count-r+1)/2, n, &ones[0])
			}
		}
	}
}
