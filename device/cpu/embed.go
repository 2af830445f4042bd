package cpu

import "lockstep/device"

// table is a weight that keeps its rows whole. In a panel, each of a token's numbers lies in a cache line of its own.
type table struct{ device.Tensor }

// LoadTable implements device.Device.
func (d *Device) LoadTable(parts []device.Tensor) (device.Weight, error) {
	s := device.Dense(parts[0].Type, 0, parts[0].Cols)
	for _, part := range parts {
		s.Rows += part.Rows
	}
	t, err := d.Alloc(s)
	if err != nil {
		return nil, err
	}
	free := t.Mem.(device.HostMemory)
	for _, part := range parts {
		d.Read(free, part)
		free = free[part.Rows*part.Cols*s.Type.Size():]
	}
	return &table{t}, nil
}

// embedding is a weight that Embed can read.
type embedding interface {
	// lookUp widens a row into dst, and reports whether the weight has that row.
	lookUp(wk *worker, dst []float32, row int) bool
}

func (t *table) lookUp(_ *worker, dst []float32, row int) bool {
	if row >= t.Rows {
		return false
	}
	device.Widen(dst, t.Row(row), t.Type)
	return true
}

func (w *weight) lookUp(wk *worker, dst []float32, row int) bool {
	if row >= w.outputs {
		return false
	}
	if w.quantized != nil {
		w.dequantize(dst, row)
		return true
	}
	stored := device.Raw(wk.floats(w.steps))
	if panel := w.data[w.offset(0, row/panelCols, 0):]; w.dtype == device.F16 {
		column[uint16](stored, panel, row%panelCols, w.steps)
	} else {
		column[uint32](stored, panel, row%panelCols, w.steps)
	}
	device.Widen(dst, stored[:w.inputs*w.dtype.Size()], w.dtype)
	return true
}

func column[T uint16 | uint32](dst, panel []byte, col, steps int) {
	out, src := device.View[T](dst)[:steps], device.View[T](panel)[col:]
	for i := range out {
		out[i] = src[i*panelCols]
	}
}

// Embed implements device.Device.
func (d *Device) Embed(dst device.Tensor, e device.Embedding, prev device.Tensor) {
	d.embed = embedOp{Embedding: e, dst: dst, prev: prev, tokens: d.batch.Tokens, places: d.places}
	d.pool.run(&d.embed, len(d.batch.Tokens))
	d.sample.remember(prev)
}

// embedOp looks up one token in each task.
type embedOp struct {
	device.Embedding
	dst, prev device.Tensor
	tokens    []int32
	places    []place
}

// token is the one that a row has, or stands for.
func (o *embedOp) token(row int) int32 {
	if token := o.tokens[row]; token >= 0 {
		return token
	}
	return device.Picks(o.prev.Row(int(^o.tokens[row])))[0].Token
}

func (o *embedOp) run(wk *worker, row int) {
	token, dst := o.token(row), floats(o.dst, row)
	if int(token) < o.First || !o.Weight.(embedding).lookUp(wk, dst, int(token)-o.First) {
		clear(dst)
		return
	}
	if o.Scale != 0 {
		for i := range dst {
			dst[i] *= o.Scale
		}
	}
	if o.Positions.Mem != nil {
		wk.addTo(dst, floats(o.Positions, o.places[row].position), 1)
	}
}
