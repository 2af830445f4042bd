package cpu

import (
	"lockstep/device"
)

//go:generate go run -C gen . -out ../kernels_amd64.s -stubs ../stubs_amd64.go -pkg cpu
//go:generate go run -C gen . -out ../scaled_amd64.s -stubs ../scaled_stubs_amd64.go -pkg cpu scaled

const (
	// panelCols is the number of outputs in a panel: the unit in which weights,
	// keys and values are laid out. A panel is a run of steps. A step holds, for
	// each output in turn, one F32 or F16 number, or two consecutive BF16 numbers.
	panelCols = 32
	// group is the multiple of elements that vector kernels take.
	group = 16
)

// gemmFunc multiplies rows of a by steps steps of the panel w, into panelCols
// numbers in each row of c. The sums begin at start, or if that is nil at what c
// holds. Every output is one chain of multiply-adds in step order, so it depends on
// neither the other rows nor how the steps are cut into calls. Strides are in bytes.
// For each 64 bytes of w it prefetches ahead, and moves that on by hop.
type gemmFunc func(c *float32, ldc int, a *byte, lda int, w *byte, rows, steps int, start *[panelCols]float32, ahead uintptr, hop int)

// pagedFunc is a gemmFunc for several panels, whose sums start at zero and lie side by side in c. Each panel
// is cut into pieces of panelCols inputs. Piece i of panel p is pieces[p*pitch+i], and while
// the kernel reads that, it prefetches ahead[p*pitch+i].
type pagedFunc func(c *float32, ldc int, a *byte, lda int, pieces, ahead **byte, pitch, rows, panels, steps int)

// scaleFunc sets each row of dst to that of x times the row's entry in by.
type scaleFunc func(dst *byte, ldd int, x *float32, ldx, rows, n int, by *float32)

// expFunc does expSum to each row of x, with the row's entry in tops, and writes the result over the row's start.
// It sets sums to the sums before rounding, or to NaN where the top is NaN.
type expFunc func(sums, x *float32, ldx, rows, n int, tops *float32, by float32)

// columnsAtOnce is the number of rows that the columns kernel takes.
const columnsAtOnce = 8

// zeros is the start of sums that have no bias.
var zeros [panelCols]float32

// activateFunc turns each row of panelCols sums in c into a row of dst: panelCols
// outputs, or group of them from group gates and then group ups.
type activateFunc func(dst *byte, ldd int, c *float32, rows int)

// activateTable is indexed by a device.Activation other than Identity, and then by the type of the result.
type activateTable [device.GatedGELU + 1][4]activateFunc

// kernels is the arithmetic of one instruction set. Each n is a positive
// multiple of group. Strides are in bytes. Arrays are indexed by device.DType.
type kernels struct {
	name string
	rows int // the most rows that a gemm takes; no more than group
	// streamRows is the most rows for which a gemm reads its panel once, in order.
	streamRows int

	gemm  [4]gemmFunc  // F32 rows, by the panel's type
	dot   gemmFunc     // BF16 rows and panel; nil unless the processor multiplies bf16
	paged [4]pagedFunc // by the panels' type; the rows are BF16 if that is, and otherwise F32

	// pagedFP8 is paged for an FP8 cache, by the rows' type. Its sums are fp8Shrink times too small.
	pagedFP8 [4]pagedFunc
	widenFP8 [4]widenFunc // by the type of the result, which is F16 or BF16
	// fp8Rows fills steps of such a cache that have one input. fp8Pairs fills those that have two, as pairRows does.
	fp8Rows  fp8Func
	fp8Pairs [2]fp8Func

	scaled [inInt8 + 1]scaledKernels // for quantised weights, by arithmetic
	round  [4]roundFunc              // by the type of the inputs

	// add adds delta * by to x, rounding the product first.
	add        func(x, delta *float32, n int, by float32)
	total      func(x *float32, n int) float32
	sumSquares func(x *float32, n int) float32
	// shift sets dst to x + by.
	shift func(dst, x *float32, n int, by float32)
	// scale sets dst to x * by * gain.
	scale func(dst, x, gain *float32, n int, by float32)
	// rotate multiplies each complex number (re, im) by (cos, sin).
	rotate func(re, im, cos, sin *float32, n int)
	// maximum is NaN if any element is not finite.
	maximum func(x *float32, n int) float32
	// expSum sets dst to exp((x-top) * by), or 0 from expFloor down, and returns its sum.
	expSum func(dst, x *float32, n int, top, by float32) float32
	// maxRows sets each of tops to the maximum of its row of x, and to no less than hidden/2.
	maxRows func(tops, x *float32, ldx, rows, n int)
	// blendRows sets each row of x to itself times its entry in byX, plus that of y times its entry in byY.
	blendRows func(x, y *float32, ldx, rows, n int, byX, byY *float32)
	// expRows and scaleRows are indexed by the type of the result.
	expRows   [4]expFunc
	scaleRows [4]scaleFunc
	// pairRows is scaleRows into steps of a BF16 panel: into their first inputs, which clears the second, or into their second.
	pairRows [2]scaleFunc
	// columns makes the first n words of rows, n being any positive multiple of 4, neighbouring columns of a panel of words.
	columns func(dst *byte, rows *[columnsAtOnce]*byte, n int)
	// keepAbove zeroes the elements up to pivot, and returns the sum of the rest.
	keepAbove func(x *float32, n int, pivot float32) float32
	// narrow converts as device.Narrow does. An entry may be nil.
	narrow   [4]func(dst *byte, x *float32, n int)
	activate activateTable
	formulas formulaTable

	deltaKernels
}

const expFloor = -64

// stepBytes is the size of one step of a panel.
func stepBytes(t device.DType) int { return panelCols * stepDepth(t) * t.Size() }

// stepDepth is the number of inputs that one step covers.
func stepDepth(t device.DType) int {
	if t == device.BF16 {
		return 2
	}
	return 1
}

// outputsPerPanel is the number of outputs that an activation makes of a panel's sums.
func outputsPerPanel(a device.Activation) int {
	if a.Gated() {
		return group
	}
	return panelCols
}

// operand is a matrix as a kernel sees it.
type operand struct {
	data   []byte // from the first element on
	stride int    // in bytes
}

func operandOf(t device.Tensor) operand {
	return operand{t.Mem.(device.HostMemory)[t.Offset:], t.Stride * t.Type.Size()}
}

// at moves the first element down by rows and right by bytes.
func (o operand) at(rows, bytes int) operand {
	o.data = o.data[rows*o.stride+bytes:]
	return o
}

// row is the first n numbers of row r of an F32 matrix.
func (o operand) row(r, n int) []float32 { return device.View[float32](o.data[r*o.stride:][:4*n]) }

// addTo adds delta * by to x. The tail rounds as the vectors do, so a shard may end anywhere.
func (k *kernels) addTo(x, delta []float32, by float32) {
	body := len(x) &^ (group - 1)
	if body > 0 {
		k.add(&x[0], &delta[:body][0], body, by)
	}
	for i := body; i < len(x); i++ {
		x[i] += float32(delta[i] * by)
	}
}

// addToAll adds a number to each element of x.
func (k *kernels) addToAll(x []float32, by float32) {
	body := len(x) &^ (group - 1)
	if body > 0 {
		k.shift(&x[0], &x[0], body, by)
	}
	for i := body; i < len(x); i++ {
		x[i] += by
	}
}

// store converts src into elements of type t.
func (k *kernels) store(dst []byte, src []float32, t device.DType) {
	if body := len(src) &^ (group - 1); body > 0 && k.narrow[t] != nil {
		k.narrow[t](&dst[:body*t.Size()][0], &src[0], body)
		if dst, src = dst[body*t.Size():], src[body:]; len(src) == 0 {
			return
		}
	}
	device.Narrow(dst[:len(src)*t.Size()], src, t)
}

// storeRows sets a row of dst, of type t, for each entry of by: to the first n numbers of that row of x times the entry.
func (k *kernels) storeRows(dst operand, t device.DType, x operand, n int, by []float32) {
	body := n &^ (group - 1)
	if body > 0 {
		k.scaleRows[t](&dst.data[0], dst.stride, &x.row(0, n)[0], x.stride, len(by), body, &by[0])
	}
	for r := 0; body < n && r < len(by); r++ {
		var tail [group]float32
		for i, v := range x.row(r, n)[body:] {
			tail[i] = v * by[r]
		}
		device.Narrow(dst.at(r, body*t.Size()).data[:(n-body)*t.Size()], tail[:n-body], t)
	}
}

// floats is row r of an F32 tensor.
func floats(t device.Tensor, r int) []float32 { return device.View[float32](t.Row(r)) }
