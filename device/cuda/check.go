//go:build cuda

package cuda

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"lockstep/device"
)

// Check is the comparison of a kernel with the reference device.
type Check struct {
	Name string
	// MaxError is the largest difference, over 1 plus the reference's magnitude. It is NaN if any result is.
	MaxError, Tolerance float64
	Passed              bool
	// Fallback says that a plain kernel serves in place of this one, which failed.
	Fallback bool
}

// MismatchError says that kernels which have no fallback gave wrong answers.
type MismatchError struct {
	Facts  Facts
	Checks []Check // all of them
}

func (e *MismatchError) Error() string {
	var wrong []string
	for _, c := range e.Checks {
		if !c.Passed && !c.Fallback {
			wrong = append(wrong, fmt.Sprintf("%s is off by %.2g where %.2g is allowed", c.Name, c.MaxError, c.Tolerance))
		}
	}
	return fmt.Sprintf("the %s (CUDA %s, cuBLAS %s) disagrees with the CPU: %s; try another GPU or driver, or --device cpu, and report this with the output of lockstep doctor",
		e.Facts.GPU, e.Facts.Driver, e.Facts.CUBLAS, strings.Join(wrong, ", "))
}

// Checks lists the results of the start-up check.
func (d *Device) Checks() []Check { return slices.Clone(d.checks) }

// probe is a case of the start-up check.
type probe struct {
	name      string
	tolerance float64
	run       func(t *trial) []float32
	// retire, unless it is nil, has a plain kernel serve in place of those that this checks.
	retire func()
}

func (d *Device) check(reference device.Device) error {
	err := d.temporarily(func() error {
		for _, p := range d.probes() {
			want, err := p.on(reference)
			if err != nil {
				return fmt.Errorf("check %s: on %s: %w", p.name, reference.Name(), err)
			}
			got, err := p.on(d)
			if err != nil {
				return fmt.Errorf("check %s: %w", p.name, err)
			}
			d.judge(p, got, want)
		}
		return nil
	})
	if err == nil && slices.ContainsFunc(d.checks, func(c Check) bool { return !c.Passed && !c.Fallback }) {
		return &MismatchError{d.facts, d.checks}
	}
	return err
}

func (d *Device) judge(p probe, got, want []float32) {
	c := Check{Name: p.name, Tolerance: p.tolerance}
	for i, w := range want {
		c.MaxError = max(c.MaxError, math.Abs(float64(got[i])-float64(w))/(1+math.Abs(float64(w))))
	}
	c.Passed = c.MaxError <= c.Tolerance
	if c.Fallback = !c.Passed && p.retire != nil; c.Fallback {
		p.retire()
		d.options.Log.Warn("a tensor-core kernel disagrees with the CPU, so the slower plain kernel serves; report this with the output of lockstep doctor",
			"kernel", c.Name, "error", c.MaxError, "tolerance", c.Tolerance, "gpu", d.facts.GPU)
	}
	d.checks = append(d.checks, c)
}

func (p probe) on(d device.Device) ([]float32, error) {
	t := &trial{d: d, rng: rand.New(rand.NewPCG(1, 2))}
	t.gpu, _ = d.(*Device)
	values := p.run(t)
	return values, t.err
}

// trial runs a probe on one device. Every device draws the same inputs.
type trial struct {
	d   device.Device
	gpu *Device // nil on the reference
	rng *rand.Rand
	err error // the first; a probe looks before it uses what it allocated
}

func (t *trial) keep(err error) { t.err = cmp.Or(t.err, err) }

// random is a host matrix of values in [-1, 1), rounded to exact and then stored as s.
func (t *trial) random(exact, stored device.DType, rows, cols int) device.Tensor {
	values := make([]float32, rows*cols)
	for i := range values {
		values[i] = 2*t.rng.Float32() - 1
	}
	data := make([]byte, 4*len(values))
	device.Narrow(data, values, exact)
	device.Widen(values, data[:len(values)*exact.Size()], exact)
	device.Narrow(data, values, stored)
	return device.HostTensor(device.Dense(stored, rows, cols), data)
}

func (t *trial) alloc(s device.Shape) device.Tensor {
	tensor, err := t.d.Alloc(s)
	t.keep(err)
	return tensor
}

func (t *trial) upload(host device.Tensor) device.Tensor {
	tensor := t.alloc(device.Padded(host.Type, host.Rows, host.Cols))
	if t.err == nil {
		t.d.Write(tensor, host.Mem.(device.HostMemory))
	}
	return tensor
}

func (t *trial) floats(rows, cols int) device.Tensor {
	return t.upload(t.random(device.F32, device.F32, rows, cols))
}

// input is a random input of a product with weights stored as stored.
func (t *trial) input(stored device.DType, rows, cols int) device.Tensor {
	return t.upload(t.random(stored, t.d.InputType(stored), rows, cols))
}

// linear is a random layer without a bias.
func (t *trial) linear(stored device.DType, outputs, inputs int, a device.Activation) device.Linear {
	l := device.DenseLinear(t.random(stored, stored, outputs, inputs))
	l.Activation = a
	if a.Gated() {
		l.Parts = append(l.Parts, device.DenseMatrix(t.random(stored, stored, outputs, inputs)))
	}
	return l
}

// output is of type out on the GPU, and unrounded on the reference.
func (t *trial) output(out device.DType, rows, cols int) device.Tensor {
	if t.gpu == nil {
		out = device.F32
	}
	return t.alloc(device.Padded(out, rows, cols))
}

func (t *trial) bytes(tensor device.Tensor) []byte {
	data := make([]byte, tensor.Rows*rowBytes(tensor))
	t.d.Read(data, tensor)
	t.keep(device.Sync(t.d))
	return data
}

func (t *trial) download(tensor device.Tensor) []float32 {
	values := make([]float32, tensor.Rows*tensor.Cols)
	device.Widen(values, t.bytes(tensor), tensor.Type)
	return values
}
