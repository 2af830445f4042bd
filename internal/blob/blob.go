// Package blob keeps named data in a folder or in an S3 bucket.
//
// A name is a slash-separated path that stays inside the store. A reader sees
// all of one Put or nothing of it, even after a crash.
package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strings"
)

// Store is safe for concurrent use, by several processes too.
type Store interface {
	// Put stores all that r gives, durably, in place of what had the name. The size is -1 if it is
	// not known. If r fails, or gives another size, the store is unchanged.
	Put(ctx context.Context, name string, r io.Reader, size int64) (written int64, err error)
	// Get returns the data and its size, or an error that is fs.ErrNotExist.
	Get(ctx context.Context, name string) (io.ReadSeekCloser, int64, error)
	// Delete removes the name, and all names under it. It is no error if there is none.
	Delete(ctx context.Context, name string) error
	// Ping fails if a folder is gone or its disk is full. A bucket is not asked.
	Ping() error
	// Tidy removes the drafts that a crash left a day ago or more. In a bucket, those go with Delete of their names.
	Tidy()
	// String says where the data is, without secrets.
	String() string
}

// ErrName marks a name that no store accepts.
var ErrName = errors.New("a name must be a relative path with no empty part and no part that starts with a dot")

// Open opens a folder, which it makes if need be, or s3://BUCKET/PREFIX.
func Open(ctx context.Context, location string) (Store, error) {
	scheme, rest, isURL := strings.Cut(location, "://")
	switch {
	case !isURL:
		return OpenFolder(location, 0o700)
	case scheme != "s3":
		return nil, fmt.Errorf("data cannot be kept at a %s:// address; give a folder or s3://BUCKET/PREFIX", scheme)
	}
	settings, err := standardSettings(rest)
	if err != nil {
		return nil, err
	}
	return OpenS3(ctx, settings)
}

// checkName keeps names that start with a dot for drafts.
func checkName(name string) error {
	if !fs.ValidPath(name) || strings.Contains("/"+name, "/.") || strings.ContainsRune(name, 0) {
		return fmt.Errorf("%q: %w", name, ErrName)
	}
	return nil
}

// measured fails once ctx ends, or if r turns out not to have the size promised.
type measured struct {
	ctx        context.Context
	r          io.Reader
	size, read int64
}

func (m *measured) Read(p []byte) (int, error) {
	if err := m.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := m.r.Read(p)
	m.read += int64(n)
	switch {
	case m.size >= 0 && (m.read > m.size || err == io.EOF && m.read < m.size):
		return 0, fmt.Errorf("the data does not have the %d bytes announced", m.size)
	case err != nil && err != io.EOF:
		// The S3 client takes a bare io.ErrUnexpectedEOF for the end of the data.
		return 0, fmt.Errorf("read the data: %w", err)
	}
	return n, err
}
