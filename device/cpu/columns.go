package cpu

import "lockstep/device"

// setColumns makes rows of one length neighbouring columns of a panel, in which size bytes of a row lie together.
// It skips those that are nil, which come last among each columnsAtOnce.
func (w *worker) setColumns(panel []byte, rows [][]byte, size int) {
	for first := 0; first < len(rows); first += columnsAtOnce {
		some, done := rows[first:min(first+columnsAtOnce, len(rows))], 0
		if last := some[len(some)-1]; size == 4 && len(some) == columnsAtOnce && len(last) >= 16 {
			for j, row := range some {
				w.rowStarts[j] = &row[0]
			}
			done = len(last) / 16 * 4
			w.columns(&panel[4*first], &w.rowStarts, done)
		}
		for j, row := range some {
			if len(row) > done*size {
				setColumnOf(size, panel[(done*panelCols+first+j)*size:], row[done*size:])
			}
		}
	}
}

// setColumnOf is setColumn for elements of 1, 2 or 4 bytes.
func setColumnOf(size int, column, row []byte) {
	switch size {
	case 1:
		setColumn[uint8](column, row)
	case 2:
		setColumn[uint16](column, row)
	default:
		setColumn[uint32](column, row)
		if len(row)%4 != 0 {
			copy(column[len(row)/4*4*panelCols:], row[len(row)-2:]) // half a step of BF16
		}
	}
}

func setColumn[T uint8 | uint16 | uint32](column, row []byte) {
	const n = panelCols
	dst, src := device.View[T](column), device.View[T](row)
	i := 0
	for ; i+8 <= len(src); i += 8 {
		d, s := (*[7*n + 1]T)(dst[i*n:]), (*[8]T)(src[i:])
		d[0], d[n], d[2*n], d[3*n], d[4*n], d[5*n], d[6*n], d[7*n] = s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7]
	}
	for ; i < len(src); i++ {
		dst[i*n] = src[i]
	}
}
