package quant

import (
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"

	"lockstep/device"
	"lockstep/model/checkpoint"
)

// source reads a quantised matrix from a checkpoint's mapped tensors, which may have any alignment.
type source struct {
	codes  codes
	scales scales
	zeros  *zeros // nil if none are stored

	// These are for Prepare.
	global, input checkpoint.Raw // zero if there is none
	divides       bool           // global is the reciprocal of a Matrix's
	checks        []func() error

	tensors []checkpoint.Raw // all of the module's
	fault   *atomic.Pointer[error]
}

func newSource() *source { return &source{fault: new(atomic.Pointer[error])} }

// scratch is the memory that a Source needs during one Read.
type scratch struct {
	values, line []float32
	words        []uint32
	groups       []int
	band         device.Band
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// sized returns *s with n elements of any value.
func sized[T any](s *[]T, n int) []T {
	if cap(*s) < n {
		*s = make([]T, n)
	}
	return (*s)[:n]
}

// Read implements device.Source.
func (s *source) Read(b *device.Band, row, col int) {
	work := scratches.Get().(*scratch)
	defer scratches.Put(work)
	groups := sized(&work.groups, b.Format.Groups(b.Cols)) // the stored group of each of b's
	for j := range groups {
		groups[j] = (col + j*b.Format.Group) / s.scales.blockCols
	}
	s.report(s.codes.read(b, row, col, work))
	s.report(s.scales.read(b, row, groups, work))
	if s.zeros != nil {
		s.report(s.zeros.read(b, row, groups))
	}
	if b.Format.Code == device.FP8 {
		moveNaNs(b)
	}
}

func (s *source) report(err error) {
	if err != nil {
		fault := err // so that only a failure allocates
		s.fault.CompareAndSwap(nil, &fault)
	}
}

// moveNaNs takes each NaN from a band's FP8 codes, where kernels would read a number, to its group's scale.
func moveNaNs(b *device.Band) {
	const magnitudes, ones, signs = 0x7f7f_7f7f_7f7f_7f7f, 0x0101_0101_0101_0101, 0x8080_8080_8080_8080
	var carries uint64 // only the magnitude of NaN carries into its sign
	rest := b.Codes
	for ; len(rest) >= 8; rest = rest[8:] {
		carries |= binary.LittleEndian.Uint64(rest)&magnitudes + ones
	}
	for _, code := range rest {
		carries |= uint64(code&0x7f + 1)
	}
	if carries&signs == 0 {
		return
	}
	for r := range b.Rows {
		codes, scales, _ := b.Row(r)
		for c, code := range codes {
			if code&0x7f == 0x7f {
				codes[c], scales[b.Format.GroupOf(c)] = 0, nan
			}
		}
	}
}

// scales has a number for each block of a matrix. One of its strides, which count numbers, is 1.
type scales struct {
	name                   string
	data                   []byte
	dtype                  device.DType
	blockRows, blockCols   int
	rowStride, groupStride int
}

func (s *scales) read(b *device.Band, row int, groups []int, work *scratch) error {
	widen := func(first, n int) []float32 {
		line := sized(&work.line, n)
		device.Widen(line, s.data[first*s.dtype.Size():][:n*s.dtype.Size()], s.dtype)
		return line
	}
	if s.groupStride == 1 {
		first, last := groups[0], groups[len(groups)-1]
		for r := range b.Rows {
			line, dst := widen((row+r)/s.blockRows*s.rowStride+first, last+1-first), b.Scales[r*len(groups):]
			for j, g := range groups {
				dst[j] = line[g-first]
			}
		}
	} else {
		first, last := row/s.blockRows, (row+b.Rows-1)/s.blockRows
		for j, g := range groups {
			for i, scale := range widen(g*s.groupStride+first, last+1-first) {
				for r := max((first+i)*s.blockRows-row, 0); r < min((first+i+1)*s.blockRows-row, b.Rows); r++ {
					b.Scales[r*len(groups)+j] = scale
				}
			}
		}
	}
	for _, scale := range b.Scales {
		if !finite(scale) {
			return fmt.Errorf("tensor %s holds a scale of %v; %s", s.name, scale, fetchAgain)
		}
	}
	return nil
}

// inOrder is the rows that the parts of a word hold in every dialect but AWQ.
var inOrder = [8]int{0, 1, 2, 3, 4, 5, 6, 7}

// zeros has a zero point, as wide as a code, for each group of each row. Neighbouring rows share a word.
type zeros struct {
	name                    string
	data                    []byte
	wordStride, groupStride int    // in words: from one word's rows to the next's, and from a group to the next
	places                  [8]int // where each row is in its word
	bits                    int
	offset                  uint32 // is added to a stored word
}

func newZeros(stored checkpoint.Raw, wordStride, groupStride int, order [8]int, l layout) *zeros {
	z := &zeros{name: stored.Name, data: stored.Data, wordStride: wordStride, groupStride: groupStride, bits: l.code.Bits()}
	// GPTQModel subtracts its offset from whole words, so a zero point of 0 is stored as 15 and borrows
	// from the next. Only adding to whole words undoes that.
	for bit := 0; bit < 32; bit += z.bits {
		z.offset |= uint32(l.zeroOffset) << bit
	}
	for place, row := range order {
		z.places[row] = place
	}
	return z
}

// read fills a band's zero points. If its format has none, the stored ones must be the midpoint.
func (z *zeros) read(b *device.Band, row int, groups []int) error {
	perWord, mask, midpoint := 32/z.bits, 1<<z.bits-1, 1<<(z.bits-1)
	for r := range b.Rows {
		bit := z.places[(row+r)%perWord] * z.bits
		data := z.data[(row+r)/perWord*z.wordStride*4:]
		for j, g := range groups {
			word := binary.LittleEndian.Uint32(data[g*z.groupStride*4:]) + z.offset
			zero := int(word>>bit) & mask
			if b.Format.Zeros {
				b.Zeros[r*len(groups)+j] = byte(zero)
			} else if zero != midpoint {
				return fmt.Errorf("tensor %s holds a zero point of %d, but the config says that the weights are symmetric; "+
					"check its sym and checkpoint_format", z.name, zero)
			}
		}
	}
	return nil
}

// everyOtherRow views the even or the odd rows of a matrix of MXFP4.
func everyOtherRow(m device.Matrix, first int) device.Matrix {
	s := *m.Source.(*source)
	codes := s.codes.(rowCodes)
	skip := func(data []byte, n int) []byte { return data[min(first*n, len(data)):] } // headers come without data
	s.codes = rowCodes{data: skip(codes.data, codes.stride), stride: 2 * codes.stride}
	s.scales.data = skip(s.scales.data, s.scales.rowStride*s.scales.dtype.Size())
	s.scales.rowStride *= 2
	m.Rows, m.Source = m.Rows/2, &s
	return m
}

// Tensors names the tensors of a matrix from a Finder.
func Tensors(m device.Matrix) (names []string) {
	if s, ok := m.Source.(*source); ok {
		for _, t := range s.tensors {
			names = append(names, t.Name)
		}
	}
	return names
}

// Memory lists the parts of a checkpoint that reading a matrix may touch.
func Memory(m device.Matrix) (parts []device.Tensor) {
	switch s := m.Source.(type) {
	case *quantizer:
		return []device.Tensor{s.dense}
	case *source:
		for _, t := range s.tensors {
			parts = append(parts, device.HostTensor(device.Dense(device.E4M3, 1, len(t.Data)), t.Data))
		}
		return parts
	}
	return []device.Tensor{m.Data}
}
