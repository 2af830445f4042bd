package cpu

import (
	"math"
	"unsafe"

	"lockstep/device"
)

// deltaKernels is the inner loops of DeltaNet.
type deltaKernels struct {
	// convolve sets each row of x to silu of the sum of that row and those after it, each
	// times its row of taps. It reads device.ConvTaps-1 more rows than it sets.
	convolve func(x *float32, ldx, rows, n int, taps *float32, ldt int)
	// deltaRule takes a panel of a head's matrix, of n steps, through rows positions. For each of them, queries
	// has a query of n numbers and then a key, values has panelCols numbers, which the result replaces, and gates
	// has a decay and a beta. All three have the stride ld. It prefetches the panel that follows in memory.
	deltaRule func(panel, queries, values, gates *float32, ld, rows, n int)
}

var referenceDelta = deltaKernels{
	convolve: func(x *float32, ldx, rows, n int, taps *float32, ldt int) {
		for r := range rows {
			for i := range n {
				var sum float64
				for tap := range device.ConvTaps {
					sum += float64(unsafe.Slice(rowAt(x, ldx, r+tap), n)[i]) * float64(unsafe.Slice(rowAt(taps, ldt, tap), n)[i])
				}
				unsafe.Slice(rowAt(x, ldx, r), n)[i] = float32(sum / (1 + math.Exp(-sum)))
			}
		}
	},
	deltaRule: referenceDeltaRule,
}

func referenceDeltaRule(panel, queries, values, gates *float32, ld, rows, n int) {
	matrix := unsafe.Slice(panel, n*panelCols)
	for r := range rows {
		both, gate := unsafe.Slice(rowAt(queries, ld, r), 2*n), unsafe.Slice(rowAt(gates, ld, r), 2)
		query, key, decay, beta := both[:n], both[n:], gate[0], gate[1]
		value := unsafe.Slice(rowAt(values, ld, r), panelCols)
		for j := range value {
			var recalled, result float32
			for i, k := range key {
				recalled += k * matrix[i*panelCols+j]
			}
			change := (value[j] - decay*recalled) * beta
			for i, k := range key {
				s := &matrix[i*panelCols+j]
				*s = *s*decay + k*change
				result += query[i] * *s
			}
			value[j] = result
		}
	}
}
