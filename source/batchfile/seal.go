package batchfile

import (
	"bytes"

	"github.com/zeebo/xxh3"
)

// A line of an attempt's file ends with a checksum of all its bytes before that member. OUT has none,
// so that other tools may rewrite it.
const (
	sealStart = `,"checksum":"`
	sealBytes = len(sealStart + `0123456789abcdef"}`)
)

func appendSeal(buf, covered []byte) []byte {
	sum := xxh3.Hash(covered)
	return append(appendHex(append(buf, sealStart...), sum), `"}`...)
}

// seal adds the checksum to the last line, which begins at start.
func (w *recordWriter) seal(start int) {
	open := w.buf[:len(w.buf)-len("}\n")]
	w.buf = append(appendSeal(open, open[start:]), '\n')
}

func isSealed(text []byte) bool {
	return len(text) > sealBytes && bytes.HasPrefix(text[len(text)-sealBytes:], []byte(sealStart))
}

// sealHolds reports whether a line has a checksum, and the right one.
func sealHolds(text []byte) bool {
	var want [sealBytes]byte
	return isSealed(text) && bytes.HasSuffix(text, appendSeal(want[:0], text[:len(text)-sealBytes]))
}

// unseal removes a line's checksum, if it has one, in place.
func unseal(text []byte) []byte {
	if !isSealed(text) {
		return text
	}
	return append(text[:len(text)-sealBytes], '}')
}
