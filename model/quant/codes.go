package quant

import (
	"encoding/binary"
	"fmt"

	"lockstep/device"
)

// codes is one way to lay a matrix's codes out.
type codes interface {
	// read fills b.Codes from a row and column on. Its error is a code that cannot be.
	read(b *device.Band, row, col int, work *scratch) error
}

// rowCodes lie row by row, with the low nibble first. Words that are filled from their lowest bits on are the same bytes.
type rowCodes struct {
	data         []byte
	stride       int
	offsetBinary bool // a byte is 128 more than its level
}

func (c rowCodes) read(b *device.Band, row, col int, _ *scratch) error {
	for r := range b.Rows {
		dst, _, _ := b.Row(r)
		copyCodes(dst, c.data[(row+r)*c.stride:], col, b.Cols, b.Format.Code)
	}
	if c.offsetBinary {
		flipSigns(b.Codes)
	}
	return nil
}

// columnCodes are bytes that lie column by column.
type columnCodes struct {
	data   []byte
	stride int
}

func (c columnCodes) read(b *device.Band, row, col int, _ *scratch) error {
	for k := range b.Cols {
		for r, code := range c.data[(col+k)*c.stride+row:][:b.Rows] {
			b.Codes[r*b.Cols+k] = code
		}
	}
	return nil
}

// copyCodes fills dst with n codes of src, from the first on.
func copyCodes(dst, src []byte, first, n int, code device.Code) {
	if code.Bits() == 8 {
		copy(dst, src[first:])
		return
	}
	src = src[first/2 : (first+n+1)/2]
	if first%2 == 0 {
		copy(dst, src)
	} else {
		i := 0
		for ; i+8 <= len(dst) && i+8 < len(src); i += 8 {
			binary.LittleEndian.PutUint64(dst[i:], binary.LittleEndian.Uint64(src[i:])>>4|uint64(src[i+8])<<60)
		}
		for ; i < len(dst); i++ {
			dst[i] = src[i]>>4 | src[min(i+1, len(src)-1)]<<4
		}
	}
	if n%2 == 1 {
		dst[n/2] &= 0xf
	}
}

func flipSigns(codes []byte) {
	for ; len(codes) >= 8; codes = codes[8:] {
		binary.LittleEndian.PutUint64(codes, binary.LittleEndian.Uint64(codes)^0x8080_8080_8080_8080)
	}
	for i := range codes {
		codes[i] ^= 0x80
	}
}

// wideCodes are levels of Int4, from -8 to 7, with a signed byte for each.
type wideCodes struct {
	name   string
	data   []byte
	stride int
}

func (c wideCodes) read(b *device.Band, row, col int, _ *scratch) error {
	var all byte
	for r := range b.Rows {
		dst, _, _ := b.Row(r)
		src := c.data[(row+r)*c.stride+col:][:b.Cols]
		for i := range dst {
			low, high := src[2*i]+device.Midpoint, byte(0)
			if 2*i+1 < len(src) {
				high = src[2*i+1] + device.Midpoint
			}
			dst[i] = low | high<<4
			all |= low | high
		}
	}
	if all > 0xf {
		return fmt.Errorf("tensor %s holds numbers of more than the 4 bits that the config gives it; check that the config belongs to these weights", c.name)
	}
	return nil
}

// tile is whole words of codes, row by row.
type tile struct {
	words               []uint32
	first, count, pitch int // the first word of a row, how many it has, and how far apart rows are
}

// newTile has room for rows of the words that hold b's columns.
func newTile(b *device.Band, rows, col int, work *scratch) tile {
	t := tile{first: col * b.Format.Code.Bits() / 32}
	t.count = wordsFor(col+b.Cols, b.Format.Code) - t.first
	t.pitch = t.count | 16 // so that the rows do not compete for one cache set
	t.words = sized(&work.words, rows*t.pitch)
	return t
}

// copyTo fills b from the tile's rows after the first skip.
func (t tile) copyTo(b *device.Band, skip, col int) {
	for r := range b.Rows {
		dst, _, _ := b.Row(r)
		copyCodes(dst, device.Raw(t.words[(skip+r)*t.pitch:][:t.count]), col%(32/b.Format.Code.Bits()), b.Cols, b.Format.Code)
	}
}

// gptqCodes have a line for each word of columns, with a word for each row. A byte is 128 more than its level.
type gptqCodes struct {
	data []byte
	rows int
}

func (c gptqCodes) read(b *device.Band, row, col int, work *scratch) error {
	t := newTile(b, b.Rows, col, work)
	for w := range t.count {
		line := c.data[4*((t.first+w)*c.rows+row):][:4*b.Rows]
		for r := range b.Rows {
			t.words[r*t.pitch+w] = binary.LittleEndian.Uint32(line[4*r:])
		}
	}
	t.copyTo(b, 0, col)
	if b.Format.Code == device.Int8 {
		flipSigns(b.Codes)
	}
	return nil
}

// awqCodes have a line for each column, with a word for each eight rows, in awqOrder.
type awqCodes struct {
	data        []byte
	words, cols int
}

func (c awqCodes) read(b *device.Band, row, col int, work *scratch) error {
	first := row / 8
	count := ceilDiv(row+b.Rows, 8) - first
	t := newTile(b, 8*count, col, work)
	for w := range t.count {
		var lines [8][]byte
		for i := range lines {
			k := min(8*(t.first+w)+i, c.cols-1) // columns past the end are never copied
			lines[i] = c.data[4*(k*c.words+first):][:4*count]
		}
		for n := range count {
			var square [8]uint32
			for i := range lines {
				square[i] = binary.LittleEndian.Uint32(lines[i][4*n:])
			}
			transposeNibbles(&square)
			for i, r := range &awqOrder {
				t.words[(8*n+r)*t.pitch+w] = square[i]
			}
		}
	}
	t.copyTo(b, row%8, col)
	return nil
}

// transposeNibbles exchanges nibble j of word i with nibble i of word j. It swaps the corners of ever smaller squares.
func transposeNibbles(x *[8]uint32) {
	swap := func(a, b uint32, bits int, mask uint32) (uint32, uint32) {
		differ := (a>>bits ^ b) & mask
		return a ^ differ<<bits, b ^ differ
	}
	a, e := swap(x[0], x[4], 16, 0x0000_ffff)
	b, f := swap(x[1], x[5], 16, 0x0000_ffff)
	c, g := swap(x[2], x[6], 16, 0x0000_ffff)
	d, h := swap(x[3], x[7], 16, 0x0000_ffff)
	a, c = swap(a, c, 8, 0x00ff_00ff)
	b, d = swap(b, d, 8, 0x00ff_00ff)
	e, g = swap(e, g, 8, 0x00ff_00ff)
	f, h = swap(f, h, 8, 0x00ff_00ff)
	x[0], x[1] = swap(a, b, 4, 0x0f0f_0f0f)
	x[2], x[3] = swap(c, d, 4, 0x0f0f_0f0f)
	x[4], x[5] = swap(e, f, 4, 0x0f0f_0f0f)
	x[6], x[7] = swap(g, h, 4, 0x0f0f_0f0f)
}
