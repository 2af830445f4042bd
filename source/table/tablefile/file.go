package tablefile

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"lockstep/internal/blob"
	"lockstep/internal/permanent"
)

// ErrChanged means that a file was replaced or edited after Open had found it.
var ErrChanged = permanent.Mark(errors.New("the input changed while the job was running"))

// How much is read at a time.
const (
	diskBlock = 256 << 10
	s3Block   = 8 << 20
)

// file is one version of a file on disk or in S3.
type file struct {
	name   string
	info   fs.FileInfo  // on disk
	object *blob.Object // in S3
	keys   []folderKey
}

// storageError is a failure to read, as against damage to what was read.
type storageError struct{ error }

func (e storageError) Unwrap() error { return e.error }

// opened reads a file at any offset.
type opened struct {
	*io.SectionReader
	close func() error
}

func (o opened) Close() error { return o.close() }

type readAtFunc func([]byte, int64) (int, error)

func (read readAtFunc) ReadAt(p []byte, offset int64) (int, error) {
	n, err := read(p, offset)
	if err != nil && !errors.Is(err, io.EOF) {
		err = storageError{err}
	}
	return n, err
}

func (f *file) open(ctx context.Context) (opened, error) {
	if f.object != nil {
		read := func(p []byte, offset int64) (int, error) {
			if len(p) == 0 {
				return 0, nil
			} else if err := f.object.ReadAt(ctx, p, offset); err != nil {
				return 0, err
			}
			return len(p), nil
		}
		return opened{io.NewSectionReader(readAtFunc(read), 0, f.object.Size), func() error { return nil }}, nil
	}
	disk, err := os.Open(f.name)
	if err != nil {
		return opened{}, fmt.Errorf("cannot read the input: %w", err)
	}
	if err := f.verify(); err != nil {
		return opened{}, errors.Join(err, disk.Close())
	}
	return opened{io.NewSectionReader(readAtFunc(disk.ReadAt), 0, f.info.Size()), disk.Close}, nil
}

func (f *file) verify() error {
	if f.object != nil {
		return nil
	}
	now, err := os.Stat(f.name)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return storageError{err}
	}
	if err != nil || now.Size() != f.info.Size() || !now.ModTime().Equal(f.info.ModTime()) {
		return fmt.Errorf("%w: %s", ErrChanged, f.name)
	}
	return nil
}

func (f *file) blockSize() int {
	if f.object != nil {
		return s3Block
	}
	return diskBlock
}

func (f *file) openRaw(ctx context.Context) (io.ReadCloser, error) { return f.open(ctx) }

// openText unpacks a file, and gives it as UTF-8 without a byte order mark. Invalid bytes stay, for a parser to see.
func (f *file) openText(ctx context.Context) (io.ReadCloser, error) {
	raw, err := f.open(ctx)
	if err != nil {
		return nil, err
	}
	packed := bufio.NewReaderSize(raw, int(min(raw.Size(), int64(f.blockSize()))))
	unpacked, closeAll := io.Reader(packed), raw.Close
	switch magic, _ := packed.Peek(4); {
	case len(magic) > 1 && string(magic[:2]) == "\x1f\x8b":
		unpacked, err = gzip.NewReader(packed)
	case string(magic) == "\x28\xb5\x2f\xfd":
		var z *zstd.Decoder
		if z, err = zstd.NewReader(packed, zstd.WithDecoderConcurrency(1)); err == nil {
			unpacked, closeAll = z, func() error { z.Close(); return raw.Close() }
		}
	}
	if err != nil {
		return nil, errors.Join(err, raw.Close())
	}
	return textFile{transform.NewReader(unpacked, unicode.BOMOverride(transform.Nop)), ctx.Err, closeAll}, nil
}

type textFile struct {
	text           io.Reader
	stopped, close func() error
}

func (t textFile) Read(p []byte) (int, error) {
	if err := t.stopped(); err != nil {
		return 0, err
	}
	return t.text.Read(p)
}

func (t textFile) Close() error { return t.close() }

// explain words an error of reading f, which may be nil.
func (f *file) explain(ctx context.Context, err error) error {
	if err == nil || errors.Is(err, permanent.ErrUsage) || errors.Is(err, ErrChanged) {
		return err
	}
	if err := errors.Join(ctx.Err(), f.verify()); err != nil {
		return err
	}
	if errors.As(err, new(storageError)) {
		return fmt.Errorf("read the input: %w", err)
	} else if errors.As(err, new(*fs.PathError)) {
		return permanent.Usage(err)
	}
	return refuse("cannot read %s, which may be truncated or damaged: %w", f.name, err)
}
