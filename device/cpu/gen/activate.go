package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// activation turns a row of a panel's sums into width outputs.
type activation struct {
	name  string
	width int
	// emit leaves in register val the outputs for the sums at an address. Register param holds zeros.
	emit func(s isa, sums Mem)
}

var activations = []activation{
	{"gate", group, isa.gatedSiLU},
	{"gelu", panelCols, isa.gelu},
	{"geluTanh", panelCols, isa.geluTanh},
	{"gatedGELUTanh", group, isa.gatedGELUTanh},
	{"gatedClampedSiLU", group, isa.gatedClampedSiLU},
	{"gatedGELU", group, isa.gatedGELU},
}

func (s isa) activate(a activation, f format) {
	s.begin(a.name+string(f), "(dst *byte, ldd int, c *float32, rows int)")
	dst, ldd, c, rows := arg("dst"), arg("ldd"), arg("c"), arg("rows")
	s.zero(param)
	Label("row")
	for first := 0; first < a.width; first += s.lanes {
		a.emit(s, Mem{Base: c, Disp: 4 * first})
		s.store(f, val, Mem{Base: dst, Disp: first * f.size()})
	}
	ADDQ(U32(4*panelCols), c)
	ADDQ(ldd, dst)
	DECQ(rows)
	JNE(LabelRef("row"))
	end()
}

// onePlusExp2 sets register val to 1 + 2^(register tmp), for any tmp.
func (s isa) onePlusExp2() {
	VMAXPS(float(-115), s.v(tmp), s.v(tmp))
	VMINPS(float(115), s.v(tmp), s.v(tmp))
	s.exp2(f32)
	VADDPS(float(1), s.v(val), s.v(val))
}

func (s isa) gatedSiLU(gate Mem) {
	VMOVUPS(gate, s.v(tmp))
	VMULPS(float(-math.Log2E), s.v(tmp), s.v(tmp))
	s.onePlusExp2()
	VMOVUPS(gate, s.v(tmp))
	VMULPS(gate.Offset(4*group), s.v(tmp), s.v(tmp))
	VDIVPS(s.v(val), s.v(tmp), s.v(val))
}

// gatedClampedSiLU has each limit as the second operand, so that a NaN stays.
func (s isa) gatedClampedSiLU(sums Mem) {
	const limit, slope = 7, 1.702 // device.ClampedLimit and device.ClampedSlope
	gate, up := s.v(param2), s.v(tmp)
	VMOVUPS(float(limit), gate)
	VMINPS(sums, gate, gate)
	VMULPS(float(-slope*math.Log2E), gate, s.v(tmp))
	s.onePlusExp2()

	VMOVUPS(float(limit), up)
	VMINPS(sums.Offset(4*group), up, up)
	VMOVUPS(float(-limit), s.v(tmp2))
	VMAXPS(up, s.v(tmp2), up)
	VADDPS(float(1), up, up)
	VMULPS(gate, up, up)
	VDIVPS(s.v(val), up, s.v(val))
}

// geluTanh uses that (1 + tanh u) / 2 is 1 / (1 + exp -2u).
func (s isa) geluTanh(sums Mem) {
	slope, in := -2*math.Sqrt(2/math.Pi)*math.Log2E, s.v(param2)
	VMOVUPS(sums, in)
	VMULPS(in, in, s.v(val))
	VMOVUPS(float(float32(slope)), s.v(tmp))
	VFMADD231PS(float(float32(slope*0.044715)), s.v(val), s.v(tmp))
	VMULPS(in, s.v(tmp), s.v(tmp))
	s.onePlusExp2()
	VDIVPS(s.v(val), in, s.v(val))
}

func (s isa) gatedGELUTanh(gate Mem) {
	s.geluTanh(gate)
	VMULPS(gate.Offset(4*group), s.v(val), s.v(val))
}

// logTail is a polynomial, highest power first, for the logarithm to base 2 of the normal
// distribution's tail Q from 0 to tailEnd. It is a minimax fit of a*Q(a), which it gives within 1.2e-7.
var logTail = []float32{2.76638644e-05, -0.0007204931, 0.00791633118, -0.0531510877, -0.458969842, -1.15113672, -0.999999315}

const tailEnd = 6

// gelu uses that it is max(x, 0) - |x| Q(|x|), which needs no division.
func (s isa) gelu(sums Mem) {
	size := s.v(param2)
	VMOVUPS(sums, size)
	VANDPS(bits(math.MaxInt32), size, size)
	VMINPS(float(tailEnd), size, size)
	s.polynomial(tmp, param2, logTail)
	s.exp2(f32)
	VMAXPS(sums, s.v(param), s.v(tmp)) // in this order it keeps a NaN
	VFNMADD213PS(s.v(tmp), size, s.v(val))
}

func (s isa) gatedGELU(gate Mem) {
	s.gelu(gate)
	VMULPS(gate.Offset(4*group), s.v(val), s.v(val))
}
