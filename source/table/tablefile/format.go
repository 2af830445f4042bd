package tablefile

import (
	"bytes"
	"context"
	"errors"
	"io"
	"path"
	"strings"
)

// Format is a way to store a table.
type Format int

// The formats. Zero is none.
const (
	Parquet Format = iota + 1
	JSONL
	CSV
	TSV
)

func (f Format) String() string { return [...]string{"unknown", "Parquet", "JSONL", "CSV", "TSV"}[f] }

// family is equal for formats whose files may form one table.
func (f Format) family() Format { return min(f, CSV) }

// The endings of the names of compressed files.
const (
	gzipEnding = ".gz"
	zstdEnding = ".zst"
)

// FormatOf goes by a file's name. compression is its ending, if that is of gzip or zstd.
func FormatOf(name string) (f Format, compression string) {
	name = strings.ToLower(name)
	compression = map[string]string{".gz": gzipEnding, ".gzip": gzipEnding, ".zst": zstdEnding, ".zstd": zstdEnding}[path.Ext(name)]
	if compression != "" {
		name = strings.TrimSuffix(name, path.Ext(name))
	}
	return map[string]Format{".parquet": Parquet, ".pq": Parquet, ".jsonl": JSONL, ".ndjson": JSONL, ".csv": CSV, ".tsv": TSV, ".tab": TSV}[path.Ext(name)], compression
}

// otherFormats are the starts of files that are often taken for tables.
var otherFormats = []struct{ magic, what string }{
	{"PK\x03\x04", "a ZIP archive or an Excel workbook; save it as CSV UTF-8"},
	{"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV UTF-8"},
	{"ARROW1", "an Arrow or Feather file; save it as Parquet"},
	{"PAR1", "a compressed Parquet file; unpack it"},
	{"version https://git-lfs", "a pointer of Git LFS; run git lfs pull"},
}

// format goes by the content, and by the name only where that leaves a doubt.
func (f *file) format(ctx context.Context) (Format, error) {
	raw, err := f.start(ctx, f.openRaw)
	if err != nil || bytes.HasPrefix(raw, []byte("PAR1")) {
		return Parquet, f.explain(ctx, err)
	}
	text, err := f.start(ctx, f.openText)
	if err != nil {
		return 0, f.explain(ctx, err)
	}
	for _, other := range otherFormats {
		if bytes.HasPrefix(text, []byte(other.magic)) {
			return 0, refuse("%s is %s", f.name, other.what)
		}
	}
	named, _ := FormatOf(f.name)
	switch text = bytes.TrimSpace(text); {
	case named == Parquet:
		return 0, refuse("%s does not start as a Parquet file does; copy it again, or give it the ending of its format", f.name)
	case bytes.IndexByte(text, 0) >= 0:
		return 0, refuse("%s is binary, or is UTF-16 without a byte order mark; a table is Parquet, or CSV, TSV or JSONL in UTF-8", f.name)
	case named == CSV || named == TSV:
		return named, nil
	case bytes.HasPrefix(text, []byte("[")):
		return 0, refuse("%s is a JSON array; convert it with `jq -c '.[]'`", f.name)
	case named == JSONL || bytes.HasPrefix(text, []byte("{")):
		return JSONL, nil
	}
	return CSV, nil
}

func (*file) start(ctx context.Context, open func(context.Context) (io.ReadCloser, error)) ([]byte, error) {
	r, err := open(ctx)
	if err != nil {
		return nil, err
	}
	start, err := io.ReadAll(io.LimitReader(r, 256))
	return start, errors.Join(err, r.Close())
}
