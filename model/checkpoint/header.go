package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"lockstep/internal/excerpt"
)

// A safetensors file is a little-endian header length, a JSON header, and the
// tensors' bytes with no gap between them.
const (
	lengthBytes    = 8
	maxHeaderBytes = 100_000_000 // the format's own limit
	lfsPointer     = "version https://git-lfs"
	fetchAdvice    = "delete it and download or copy it again"
)

// Far beyond any published model, these keep a hostile header cheap to parse, and a message short.
const (
	maxReadHeaderBytes = 16 << 20 // about 100,000 tensors in one file
	maxEntryBytes      = 1 << 10
	maxNameBytes       = 1 << 10
)

// printable reports whether a name from a model's files can stand in a message as it is.
// Those that cannot are refused as they are read.
func printable(name string) bool { return len(name) <= maxNameBytes && excerpt.Line(name) == name }

// elementBytes has the whole-byte types. A tensor of another type is listed and
// fingerprinted, but its length cannot be checked against its shape.
var elementBytes = map[string]int64{
	"BOOL": 1, "U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E5M2": 1, "F8_E8M0": 1,
	"U16": 2, "I16": 2, "F16": 2, "BF16": 2,
	"U32": 4, "I32": 4, "F32": 4,
	"U64": 8, "I64": 8, "F64": 8,
}

// entry describes one tensor.
type entry struct {
	name, dtype string
	shape       []int64
	begin, end  int64 // bytes from the start of the file
}

// readHeader returns the entries of a file of the given size, in file order.
// They cover everything after the header exactly once. An error's text reads
// on from the file's name.
func readHeader(r io.ReaderAt, size int64) ([]entry, error) {
	start := make([]byte, min(size, int64(len(lfsPointer))))
	if _, err := io.ReadFull(io.NewSectionReader(r, 0, size), start); err != nil {
		return nil, fmt.Errorf("cannot be read: %w", err)
	}
	if bytes.Equal(start, []byte(lfsPointer)) {
		return nil, errors.New("is a git-lfs pointer, not the weights; run `git lfs pull` in its folder")
	}
	if size < lengthBytes {
		return nil, errTruncated(size, lengthBytes)
	}
	length := binary.LittleEndian.Uint64(start)
	if length > maxHeaderBytes {
		return nil, fmt.Errorf("is not a safetensors file (it starts with %q); %s", start, fetchAdvice)
	}
	dataStart := lengthBytes + int64(length)
	if size < dataStart {
		return nil, errTruncated(size, dataStart)
	}
	if length > maxReadHeaderBytes {
		return nil, fmt.Errorf("has a header of %d bytes, and Lockstep reads at most %d; save the model in more shards", length, maxReadHeaderBytes)
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(io.NewSectionReader(r, lengthBytes, int64(length)), text); err != nil {
		return nil, fmt.Errorf("cannot be read: %w", err)
	}
	entries, end, err := parseEntries(text, dataStart)
	switch {
	case err != nil:
		return nil, fmt.Errorf("has a damaged header: %w; %s", err, fetchAdvice)
	case size < end:
		return nil, errTruncated(size, end)
	case size > end:
		return nil, fmt.Errorf("has %d stray bytes after its last tensor; %s", size-end, fetchAdvice)
	}
	return entries, nil
}

func errTruncated(size, want int64) error {
	return fmt.Errorf("is truncated: it has %d bytes and needs at least %d; %s", size, want, fetchAdvice)
}

// parseEntries decodes the JSON header, and says where the last tensor ends.
func parseEntries(text []byte, dataStart int64) (entries []entry, end int64, err error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(text, &fields); err != nil {
		return nil, 0, err
	}
	delete(fields, "__metadata__")
	for name, field := range fields {
		if !printable(name) {
			return nil, 0, fmt.Errorf("impossible tensor name %s", excerpt.Quote(name))
		}
		e, err := parseEntry(name, field, dataStart)
		if err != nil {
			return nil, 0, fmt.Errorf("tensor %s: %w", name, err)
		}
		entries = append(entries, e)
	}
	slices.SortFunc(entries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(a.begin, b.begin), cmp.Compare(a.end, b.end), cmp.Compare(a.name, b.name))
	})
	end = dataStart
	for _, e := range entries {
		if e.begin != end {
			return nil, 0, fmt.Errorf("tensor %s starts at byte %d, but what precedes it ends at %d", e.name, e.begin, end)
		}
		end = e.end
	}
	return entries, end, nil
}

func parseEntry(name string, field []byte, dataStart int64) (entry, error) {
	var f struct {
		DType   string  `json:"dtype"`
		Shape   []int64 `json:"shape"`
		Offsets []int64 `json:"data_offsets"`
	}
	if len(field) > maxEntryBytes {
		return entry{}, fmt.Errorf("its description takes %d bytes", len(field))
	}
	if err := json.Unmarshal(field, &f); err != nil {
		return entry{}, err
	}
	if f.DType == "" {
		return entry{}, errors.New("no dtype")
	}
	if !printable(f.DType) {
		return entry{}, fmt.Errorf("impossible dtype %s", excerpt.Quote(f.DType))
	}
	if len(f.Offsets) != 2 || f.Offsets[0] < 0 || f.Offsets[1] < f.Offsets[0] || f.Offsets[1] > math.MaxInt64-dataStart {
		return entry{}, fmt.Errorf("impossible data_offsets %v", f.Offsets)
	}
	length, known := elementBytes[f.DType]
	for _, n := range f.Shape {
		if n < 0 || n > 0 && length > math.MaxInt64/n {
			return entry{}, fmt.Errorf("impossible shape %v", f.Shape)
		}
		length *= n
	}
	if have := f.Offsets[1] - f.Offsets[0]; known && have != length {
		return entry{}, fmt.Errorf("%s %v takes %d bytes, not %d", f.DType, f.Shape, length, have)
	}
	return entry{name, f.DType, f.Shape, dataStart + f.Offsets[0], dataStart + f.Offsets[1]}, nil
}
