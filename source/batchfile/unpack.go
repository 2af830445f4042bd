package batchfile

import (
	"bufio"
	"compress/gzip"
	"errors"
	"io"
)

// A gzip file may unpack to freeGzipBytes, and beyond that to mostGzipRatio times its size, or mostJunkRatio
// times the size of its requests. Text packs about 4 to 1, one repeated request 300 to 1, and one byte 1,000 to 1.
const (
	freeGzipBytes = 64 << 20
	mostGzipRatio = 200
)

var errGzipBomb = errors.New("the gzip file unpacks to too much")

// unpacker reads a gzip stream, and fails with errGzipBomb as soon as that passes the limit.
type unpacker struct {
	source   countedReader
	packed   *bufio.Reader // over source
	unpacked countedReader

	requestBytes *int64 // of the requests that have been found in it
}

func newUnpacker(r io.Reader, requestBytes *int64) (u *unpacker, err error) {
	u = &unpacker{source: countedReader{r: r}, requestBytes: requestBytes}
	u.packed = bufio.NewReader(&u.source)
	u.unpacked.r, err = gzip.NewReader(u.packed)
	return u, err
}

func (u *unpacker) Read(p []byte) (int, error) {
	packed := u.source.bytes - int64(u.packed.Buffered())
	if u.unpacked.bytes > max(freeGzipBytes, mostGzipRatio*packed, *u.requestBytes*mostJunkRatio) {
		return 0, errGzipBomb
	}
	return u.unpacked.Read(p)
}

type countedReader struct {
	r     io.Reader
	bytes int64
}

func (c *countedReader) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.bytes += int64(n)
	return n, err
}

// cappedReader fails with ErrTooLarge once it has read more than its limit.
type cappedReader struct {
	countedReader
	limit int64
}

func (c *cappedReader) Read(p []byte) (int, error) {
	n, err := c.countedReader.Read(p)
	if c.bytes > c.limit {
		return 0, ErrTooLarge
	}
	return n, err
}
