package batchfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/tidwall/gjson"
	"github.com/zeebo/xxh3"

	"lockstep/source/batchfile/internal/envelope"
)

// rememberedBytes is the size from which a file is read only once, however many lines name it.
const rememberedBytes = 1 << 20

// inputFiles holds the files_hash of each line: a digest of the contents of the files that a handler's line names.
// It is 0 while unknown, and if a file cannot be read. A file that is gone contradicts no stored result.
type inputFiles struct {
	fields []string // sorted; empty if lines name no files
	byLine []uint64
	large  map[fileVersion]uint64
	buf    []byte
}

type fileVersion struct {
	path           string
	size, modified int64
}

func newInputFiles(fields []string, x *index) inputFiles {
	if len(fields) == 0 || x.len == 0 {
		return inputFiles{}
	}
	return inputFiles{
		fields: slices.Sorted(slices.Values(fields)),
		byLine: make([]uint64, x.at(x.len-1).line+1),
		large:  map[fileVersion]uint64{},
		buf:    make([]byte, bufferSize),
	}
}

func (d *inputFiles) declared() bool { return d != nil && d.byLine != nil }

func (d *inputFiles) of(e *entry) uint64 {
	if !d.declared() {
		return 0
	}
	return d.byLine[e.line]
}

// agree reports whether a stored files_hash may be that of e's files.
func (d *inputFiles) agree(e *entry, stored uint64) bool {
	return stored == 0 || d.of(e) == 0 || stored == d.of(e)
}

// inherit keeps a stored files_hash for files that are gone, in case they come back.
func (d *inputFiles) inherit(e *entry, stored uint64) {
	if d.declared() && d.of(e) == 0 {
		d.byLine[e.line] = stored
	}
}

// read digests the files that e's line names. It fails only if ctx ends. Calls must not overlap.
func (d *inputFiles) read(ctx context.Context, e *entry, line []byte) error {
	if !d.declared() {
		return nil
	}
	d.byLine[e.line] = 0
	var chain uint64
	for _, field := range d.fields {
		digest, err := d.digestPath(ctx, gjson.GetBytes(line, gjson.Escape(field)).Str)
		if err != nil {
			return ctx.Err() // if the line is to run, the handler's rank says what is wrong with the file
		}
		chain = envelope.Mix(chain, digest)
	}
	d.byLine[e.line] = max(chain, 1)
	return nil
}

// digestPath covers a file, or the names and contents of all the files below a folder.
func (d *inputFiles) digestPath(ctx context.Context, root string) (chain uint64, err error) {
	info, err := os.Stat(root)
	if err != nil {
		return 0, err
	}
	if !info.IsDir() {
		return d.digestFile(ctx, root, info)
	}
	err = fs.WalkDir(os.DirFS(root), ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		path := filepath.Join(root, name)
		info, err := os.Stat(path)
		if errors.Is(err, fs.ErrNotExist) { // a link that leads nowhere
			return nil
		} else if err != nil {
			return err
		}
		content, err := d.digestFile(ctx, path, info)
		chain = envelope.Mix(chain, envelope.Mix(xxh3.HashString(name), content))
		return err
	})
	return chain, err
}

// digestFile reads only a plain file: to read a pipe would take its content from the handler.
func (d *inputFiles) digestFile(ctx context.Context, path string, info fs.FileInfo) (uint64, error) {
	if !info.Mode().IsRegular() {
		return 0, nil
	}
	version := fileVersion{path, info.Size(), info.ModTime().UnixNano()}
	if digest, ok := d.large[version]; ok {
		return digest, nil
	}
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer func() { _ = file.Close() }()
	digest := xxh3.New()
	if _, err := io.CopyBuffer(digest, contextReader{ctx, file}, d.buf); err != nil {
		return 0, fmt.Errorf("read %s: %w", path, err)
	}
	if info.Size() >= rememberedBytes {
		d.large[version] = digest.Sum64()
	}
	return digest.Sum64(), nil
}
