package main

import (
	"fmt"
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// convTaps is device.ConvTaps.
const convTaps = 4

func (s isa) convolve() {
	s.begin("convolve", "(x *float32, ldx, rows, n int, taps *float32, ldt int)")
	xs, taps := steppedRows("x", "ldx"), steppedRows("taps", "ldt")
	rows, sum := arg("rows"), s.v(param)
	Label("row")
	s.each(func(p part) {
		s.zero(param)
		for tap := range convTaps {
			VMOVUPS(p.of(xs[tap], 4), s.v(tmp))
			VFMADD231PS(p.of(taps[tap], 4), s.v(tmp), sum)
		}
		VMULPS(float(-math.Log2E), sum, s.v(tmp))
		s.onePlusExp2()
		VDIVPS(s.v(val), sum, s.v(val))
		VMOVUPS(s.v(val), p.of(xs[0], 4))
	})
	for tap := range convTaps - 1 {
		MOVQ(xs[tap+1], xs[tap])
	}
	nextRow(xs[convTaps-1], rows)
}

// steppedRows points at a matrix's first row for each tap.
func steppedRows(matrix, stride string) (rows [convTaps]reg.Register) {
	rows[0] = arg(matrix)
	for tap := 1; tap < convTaps; tap++ {
		rows[tap] = arg(stride)
		ADDQ(rows[tap-1], rows[tap])
	}
	return rows
}

// The delta rule works on a strip of a panel, two registers wide. These are the first of each pair, and then single registers.
const (
	deltaRecalled = 2 * iota // the product of the matrix and the key that comes next
	deltaChange              // what the key adds to the matrix
	deltaResult
	deltaCell
	deltaDecay
	deltaKey   = deltaDecay + 1
	deltaQuery = deltaDecay + 2
	deltaNext  = deltaDecay + 3
)

// deltaStrip is the pointers of the delta rule. All but the first and last move on with each position.
type deltaStrip struct {
	isa
	panel, query, key, nextKey, value, gates, ahead reg.Register
}

// deltaRule passes over the matrix once for each position, and once more at the start: the pass that
// updates it for one position also multiplies it by the key of the next. The sums are the same either way.
func (s isa) deltaRule() {
	s.begin("deltaRule", "(panel, queries, values, gates *float32, ld, rows, n int)")
	d := deltaStrip{isa: s, ahead: arg("n")}
	IMUL3Q(U32(4*panelCols), d.ahead, d.ahead)
	ADDQ(arg("panel"), d.ahead)
	for first := 0; first < panelCols; first += 2 * s.lanes {
		d.panel, d.query, d.value, d.gates = arg("panel"), arg("queries"), arg("values"), arg("gates")
		ADDQ(U8(4*first), d.panel)
		ADDQ(U8(4*first), d.value)
		d.positions(fmt.Sprint("Of", first))
	}
	end()
}

func (d *deltaStrip) positions(label string) {
	rows, ld := arg("rows"), arg("ld")
	d.key, d.nextKey = GP64(), GP64()
	LEAQ(Mem{Base: d.query, Index: arg("n"), Scale: 4}, d.nextKey)
	d.pass(false, true)

	Label("position" + label)
	MOVQ(d.nextKey, d.key)
	DECQ(rows)
	JEQ(LabelRef("last" + label))
	ADDQ(ld, d.nextKey)
	d.pass(true, true)
	for _, p := range []reg.Register{d.query, d.value, d.gates} {
		ADDQ(ld, p)
	}
	JMP(LabelRef("position" + label))

	Label("last" + label)
	d.pass(true, false)
}

// pass goes down the strip. It may update it for a position, and may recall the next key.
// The first and last passes, which are all that a decoding row has, prefetch the next panel between them.
func (d *deltaStrip) pass(update, recall bool) {
	const unrolled = 4
	if update {
		d.startUpdate()
	}
	d.zero(deltaRecalled)
	d.zero(deltaRecalled + 1)

	cells, n, i := GP64(), arg("n"), GP64()
	MOVQ(d.panel, cells)
	XORQ(i, i)
	loops++
	loop := fmt.Sprint("loop", loops)
	Label(loop)
	for j := range unrolled {
		d.step(Mem{Base: cells, Disp: 4 * panelCols * j}, part{first: j, index: i}, update, recall)
	}
	if update != recall {
		for line := 0; line < unrolled*d.bytes(); line += 64 {
			PREFETCHT0(Mem{Base: d.ahead, Disp: line})
		}
		ADDQ(U32(unrolled*d.bytes()), d.ahead)
	}
	ADDQ(U32(4*panelCols*unrolled), cells)
	ADDQ(U8(unrolled), i)
	CMPQ(i, n)
	JLT(LabelRef(loop))

	for half := 0; update && half < 2; half++ {
		VMOVUPS(d.v(deltaResult+half), Mem{Base: d.value, Disp: half * d.bytes()})
	}
}

// startUpdate works out a position's change from what its key recalled.
func (d *deltaStrip) startUpdate() {
	beta := d.v(deltaKey)
	VBROADCASTSS(Mem{Base: d.gates}, d.v(deltaDecay))
	VBROADCASTSS(Mem{Base: d.gates, Disp: 4}, beta)
	for half := range 2 {
		change := d.v(deltaChange + half)
		VMOVUPS(Mem{Base: d.value, Disp: half * d.bytes()}, change)
		VFNMADD231PS(d.v(deltaRecalled+half), d.v(deltaDecay), change)
		VMULPS(beta, change, change)
		d.zero(deltaResult + half)
	}
}

// step does a pass's work for the row of the strip at cells, which belongs to element p of the keys and queries.
func (d *deltaStrip) step(cells Mem, p part, update, recall bool) {
	if update {
		VBROADCASTSS(p.of(d.key, 4), d.v(deltaKey))
		VBROADCASTSS(p.of(d.query, 4), d.v(deltaQuery))
	}
	if recall {
		VBROADCASTSS(p.of(d.nextKey, 4), d.v(deltaNext))
	}
	for half := range 2 {
		at := cells.Offset(half * d.bytes())
		var cell Op = at
		if update {
			cell = d.v(deltaCell + half)
			VMULPS(at, d.v(deltaDecay), cell)
			VFMADD231PS(d.v(deltaKey), d.v(deltaChange+half), cell)
			VMOVUPS(cell, at)
			VFMADD231PS(cell, d.v(deltaQuery), d.v(deltaResult+half))
		}
		if recall {
			VFMADD231PS(cell, d.v(deltaNext), d.v(deltaRecalled+half))
		}
	}
}
