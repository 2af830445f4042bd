package cpu

import (
	"fmt"

	"lockstep/device"
	"lockstep/device/internal/intmath"
)

// weight is a matrix in panels, at its stored width, or several experts' matrices one
// after the other. Outputs and inputs past the end are zeros.
type weight struct {
	data                  []byte
	bias                  []float32 // empty, or panelCols for each panel of each expert
	dtype                 device.DType
	activation            device.Activation // if it is gated, each panel holds group gates and then their ups
	outputs, inputs       int
	panels, steps         int // of one matrix
	stepBytes, panelBytes int

	// A quantised weight has no dtype. Its slices are fixed, and each has a head.
	quantized             *quantized
	sliceSteps, headBytes int
}

func (w *weight) Bytes() int { return len(w.data) + 4*len(w.bias) }

// offset is where a slice that starts at a step of a panel of an expert lies in the data.
func (w *weight) offset(expert, panel, step int) int {
	return (expert*w.panels+panel)*w.panelBytes + w.bytesBefore(step)
}

// bytesBefore is the size of a panel's first steps, with their heads.
func (w *weight) bytesBefore(step int) int {
	if w.headBytes == 0 || step == 0 {
		return step * w.stepBytes
	}
	return step*w.stepBytes + intmath.CeilDiv(step, w.sliceSteps)*w.headBytes
}

func (w *weight) width() int { return outputsPerPanel(w.activation) }

// start is what a panel's sums start from.
func (w *weight) start(expert, panel int) *[panelCols]float32 {
	if len(w.bias) == 0 {
		return &zeros
	}
	return (*[panelCols]float32)(w.bias[(expert*w.panels+panel)*panelCols:])
}

// source is the row of a layer's stacked parts that belongs in a column of a panel, unless that is padding.
func (w *weight) source(panel, col int) (row int, ok bool) {
	output := panel*w.width() + col%w.width()
	return output + col/w.width()*w.outputs, output < w.outputs
}

// rowsFor is the rows of layers that belong in a panel from a column on, as far as they lie in one part.
func (w *weight) rowsFor(layers []device.Linear, panel, col int) (rows device.Matrix, ok bool) {
	row, ok := w.source(panel%w.panels, col)
	if !ok {
		return rows, false
	}
	parts := layers[panel/w.panels].Parts
	for ; row >= parts[0].Rows; parts = parts[1:] {
		row -= parts[0].Rows
	}
	return parts[0].RowRange(row, min(row+w.width()-col%w.width(), parts[0].Rows)), true
}

// Load implements device.Device.
func (d *Device) Load(l device.Linear) (device.Weight, error) {
	if l.EmbedOnly {
		return d.LoadTable([]device.Tensor{l.Parts[0].Data})
	}
	return d.LoadExperts([]device.Linear{l})
}

// LoadExperts implements device.Device.
func (d *Device) LoadExperts(experts []device.Linear) (device.Weight, error) {
	w, err := d.pack(experts)
	if err != nil || len(experts[0].Bias) == 0 {
		return w, err
	}
	each := w.panels * panelCols
	w.bias = make([]float32, len(experts)*each)
	for i := range w.bias {
		if row, ok := w.source(i%each/panelCols, i%panelCols); ok {
			w.bias[i] = experts[i/each].Bias[row]
		}
	}
	return w, nil
}

func (d *Device) pack(layers []device.Linear) (w *weight, err error) {
	first := layers[0]
	format := first.Parts[0].Format
	w = &weight{dtype: format.Type, activation: first.Activation, outputs: first.Outputs(), inputs: first.Parts[0].Cols}
	for _, l := range layers {
		for _, part := range l.Parts {
			if part.Format != format || part.Cols != w.inputs {
				return nil, fmt.Errorf("cannot join a %s matrix of %d columns with a %s one of %d", format, w.inputs, part.Format, part.Cols)
			}
		}
	}
	var fill op = &packOp{w, layers}
	switch {
	case !format.Quantized():
		w.steps, w.stepBytes = intmath.CeilDiv(w.inputs, stepDepth(w.dtype)), stepBytes(w.dtype)
	case suitsKernels(format):
		d.layOutQuantized(w, layers)
		fill = &quantizedPackOp{w, layers}
	default:
		return d.pack(dequantized(layers))
	}
	w.panels, w.panelBytes = intmath.CeilDiv(w.outputs, w.width()), w.bytesBefore(w.steps)
	if w.data, err = d.arena.alloc(len(layers) * w.panels * w.panelBytes); err != nil {
		return nil, err
	}
	d.pool.run(fill, len(layers)*w.panels)
	return w, nil
}

// packOp fills a weight, one panel in each task.
type packOp struct {
	w      *weight
	layers []device.Linear
}

func (o *packOp) run(wk *worker, panel int) {
	var rows [panelCols][]byte // nil for padding
	for j := range rows {
		if part, ok := o.w.rowsFor(o.layers, panel, j); ok {
			rows[j] = part.Data.Row(0)
		}
	}
	// A stretch of the panel stays in the first-level cache until all its columns are written.
	const stretch = 512 // bytes of a row
	for first := 0; first < len(rows[0]); first += stretch {
		var parts [panelCols][]byte
		for j, row := range rows {
			if row != nil {
				parts[j] = row[first:min(first+stretch, len(row))]
			}
		}
		wk.setColumns(o.w.data[o.w.offset(0, panel, 0)+first*panelCols:], parts[:], o.w.stepBytes/panelCols)
	}
}
