package quant

import (
	"fmt"
	"slices"
	"strings"

	"lockstep/device"
	"lockstep/model/checkpoint"
)

var floatTypes = []string{"F32", "F16", "BF16"}

// scaleTypes are the types that each kind of scale may be stored in.
var scaleTypes = map[scaleKind][]string{
	floatScales:    floatTypes,
	powerScales:    {"F32", "F16", "BF16", "F8_E8M0", "U8"},
	exponentScales: {"U8", "F8_E8M0"},
	twoLevelScales: {"F8_E4M3"},
}

// numberTypes are what the stored types of scales mean.
var numberTypes = map[string]device.DType{
	"F32": device.F32, "F16": device.F16, "BF16": device.BF16, "F8_E4M3": device.E4M3, "F8_E8M0": device.E8M0, "U8": device.E8M0,
}

// tensors is what a dialect takes one module's tensors with, to make their source. It checks their names,
// types and shapes, and reads none. It keeps its first error, so dialects need no checks.
type tensors struct {
	Module
	ckpt            *checkpoint.Checkpoint
	scheme          string
	expert, experts int // which of how many, if they are fused
	layout          layout
	source          *source
	alternating     bool // the rows of a fused gate and up take turns
	err             error
}

func (t *tensors) matrix() device.Matrix {
	if t.err != nil {
		return device.Matrix{}
	}
	return device.Matrix{Format: t.layout.format(t.Cols, t.source.scales.dtype), Rows: t.Rows, Cols: t.Cols, Source: t.source}
}

// format is that of a matrix with so many columns, whose scales have that type.
func (l layout) format(cols int, scale device.DType) device.Format {
	f := device.Format{Code: l.code, Scale: scale, Zeros: l.zeros, Inputs: l.inputs}
	if l.blockCols < cols {
		f.Group = l.blockCols
	}
	return f
}

func (t *tensors) has(leaf string) bool { return t.ckpt.Has(t.tensorName(leaf)) }

// spelling is the first of a tensor's spellings that is present, or else the first.
func (t *tensors) spelling(leaves ...string) string {
	return leaves[max(slices.IndexFunc(leaves, t.has), 0)]
}

// take views a tensor, or this expert's part of it, which must have one of the types and that shape.
func (t *tensors) take(leaf string, types []string, shape ...int) checkpoint.Raw {
	return t.takeAny(leaf, types, shape)
}

// takeAny is take for a tensor that may have one of several shapes. The first is the usual one.
func (t *tensors) takeAny(leaf string, types []string, shapes ...[]int) checkpoint.Raw {
	stored, ok := t.ckpt.Raw(t.tensorName(leaf))
	whole := func(shape []int) []int {
		if t.experts > 0 {
			return append([]int{t.experts}, shape...)
		}
		return shape
	}
	fits := func(shape []int) bool {
		return slices.EqualFunc(stored.Shape, whole(shape), func(have int64, want int) bool { return have == int64(want) })
	}
	switch {
	case t.err != nil:
	case !ok:
		t.err = fmt.Errorf("the weights lack tensor %s, which the %q scheme needs; check that the config belongs to these weights, and that none of their files is missing",
			stored.Name, t.scheme)
	case !slices.Contains(types, stored.Type):
		advice := "check that the config belongs to these weights"
		if strings.HasPrefix(stored.Type, "F8_") && types[0] == "F8_E4M3" {
			advice = useE4M3
		}
		t.err = fmt.Errorf("tensor %s has type %s, and the %q scheme needs %s; %s", stored.Name, stored.Type, t.scheme, strings.Join(types, " or "), advice)
	case !slices.ContainsFunc(shapes, fits):
		t.err = fmt.Errorf("tensor %s has shape %v, and the %q scheme needs %v for %d outputs and %d inputs; check that the config belongs to these weights",
			stored.Name, stored.Shape, t.scheme, whole(shapes[0]), t.Rows, t.Cols)
	default:
		size := len(stored.Data) / max(t.experts, 1)
		stored.Data = stored.Data[t.expert*size:][:size]
		t.source.tensors = append(t.source.tensors, stored)
		return stored
	}
	return checkpoint.Raw{}
}

// oneNumber is the shapes of a single number.
var oneNumber = [][]int{{1}, {}, {1, 1}}

// blocks is how many blocks of a size cover n numbers. A size of 0 covers all.
func blocks(n, size int) int {
	if size == 0 {
		return 1
	}
	return ceilDiv(n, size)
}

// wordsFor is how many words of 32 bits hold n codes.
func wordsFor(n int, code device.Code) int { return ceilDiv(n*code.Bits(), 32) }

func (t *tensors) byteCodes(dtype string) {
	t.source.codes = rowCodes{data: t.take("weight", []string{dtype}, t.Rows, t.Cols).Data, stride: t.Cols}
}

func (t *tensors) nibbleCodes(leaf string) {
	width := ceilDiv(t.Cols, 2)
	t.source.codes = rowCodes{data: t.take(leaf, []string{"U8"}, t.Rows, width).Data, stride: width}
}

// scalesByRow takes scales that lie as the blocks of the matrix do.
func (t *tensors) scalesByRow(leaf string, l layout) {
	down, across := blocks(t.Rows, l.blockRows), blocks(t.Cols, l.blockCols)
	shapes := [][]int{{down, across}}
	if l.blockRows == 0 {
		shapes = oneNumber
	} else if l.blockCols == 0 {
		shapes = append(shapes, []int{down})
	}
	// A fused gate and up have a scale each, even where one block would cover both.
	halves := t.experts > 0 && !t.Transposed && down == 1 && t.Rows%2 == 0 && strings.HasSuffix(t.Name, "gate_up_proj")
	if halves {
		shapes = append([][]int{{2, across}}, shapes...)
	}
	stored := t.takeAny(leaf, scaleTypes[l.scale], shapes...)
	if halves && len(stored.Shape) == 3 && stored.Shape[1] == 2 {
		l.blockRows = t.Rows / 2
	}
	t.source.scales = t.newScales(stored, l, across, 1)
}

// transpose turns the matrix that byteCodes and scalesByRow have taken.
func (t *tensors) transpose() {
	codes, s := t.source.codes.(rowCodes), &t.source.scales
	t.source.codes = columnCodes{data: codes.data, stride: codes.stride}
	s.blockRows, s.blockCols, s.rowStride, s.groupStride = s.blockCols, s.blockRows, s.groupStride, s.rowStride
	t.layout.blockRows, t.layout.blockCols = t.layout.blockCols, t.layout.blockRows
	t.Rows, t.Cols = t.Cols, t.Rows
}

func (t *tensors) newScales(stored checkpoint.Raw, l layout, rowStride, groupStride int) scales {
	s := scales{name: stored.Name, data: stored.Data, dtype: numberTypes[stored.Type], rowStride: rowStride, groupStride: groupStride}
	if s.blockRows = l.blockRows; s.blockRows == 0 {
		s.blockRows = t.Rows
	}
	if s.blockCols = l.blockCols; s.blockCols == 0 {
		s.blockCols = t.Cols
	}
	return s
}

// groupsFirst takes the scales and zero points of AWQ and GPTQ, which have a row for each group.
func (t *tensors) groupsFirst(l layout, order [8]int) {
	groups, words := blocks(t.Cols, l.blockCols), wordsFor(t.Rows, l.code)
	t.source.scales = t.newScales(t.take("scales", floatTypes, groups, t.Rows), l, 1, t.Rows)
	t.source.zeros = newZeros(t.take("qzeros", []string{"I32"}, groups, words), 1, words, order, l)
}

// globalScale takes the number that multiplies every scale, or that divides them.
func (t *tensors) globalScale(leaf string, divides bool) {
	t.source.global, t.source.divides = t.takeAny(leaf, floatTypes, oneNumber...), divides
}

// inputScale takes the scale of static inputs. Without one, a device finds a scale for each row, which is finer.
func (t *tensors) inputScale(leaf string, l layout) {
	if l.static && t.has(leaf) {
		t.source.input = t.takeAny(leaf, floatTypes, oneNumber...)
	}
}
