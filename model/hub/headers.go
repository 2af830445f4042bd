package hub

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
)

// checkHeaders runs Options.CheckHeaders on the snapshot's weights, of which it fetches only the headers.
//
// If the headers cannot be had, that is no verdict on the model: no checksum covers them, and a proxy
// may spoil ranges that would pass whole files. The download then goes ahead, and the files are checked after it.
func (f *fetcher) checkHeaders(ctx context.Context) error {
	if f.options.CheckHeaders == nil {
		return nil
	}
	headers, err := checkpoint.OpenHeaders(f.snapshot.dir(), func(file string) (io.ReaderAt, int64, error) {
		return f.open(ctx, file)
	})
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if errors.Is(err, checkpoint.ErrNoHeader) {
		f.options.Log.Warn("cannot check the model's tensors before its weights are downloaded", "error", err)
		return nil
	}
	if err != nil {
		return modeldir.Refuse(err)
	}
	return errors.Join(f.options.CheckHeaders(f.snapshot.dir(), headers), headers.Close())
}

// open returns a reader for one of the commit's files, and its size. It reads from the hub unless the cache has the file.
func (f *fetcher) open(ctx context.Context, file string) (io.ReaderAt, int64, error) {
	path := filepath.Join(f.snapshot.dir(), file)
	if info, err := os.Stat(path); err == nil {
		return readerAt(func(p []byte, offset int64) error { return readFileAt(path, p, offset) }), info.Size(), nil
	}
	m, err := f.stat(ctx, file)
	if err == nil && m.size < 0 {
		err = errors.New("the hub does not give its size")
	}
	if err != nil {
		return nil, 0, err
	}
	return readerAt(func(p []byte, offset int64) error {
		return f.client.retry(ctx, file, func() (bool, error) {
			return false, f.client.readAt(ctx, f.snapshot.commit, file, p, offset)
		})
	}), m.size, nil
}

// readerAt is an io.ReaderAt that reads all that is asked for, or nothing.
type readerAt func(p []byte, offset int64) error

func (read readerAt) ReadAt(p []byte, offset int64) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if err := read(p, offset); err != nil {
		return 0, err
	}
	return len(p), nil
}

func readFileAt(path string, p []byte, offset int64) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	_, err = file.ReadAt(p, offset)
	return errors.Join(err, file.Close())
}

// readAt fills p from an offset in a file, with one request. If the server sends the whole file, it hangs up once it has p.
func (c *client) readAt(ctx context.Context, commit, file string, p []byte, offset int64) error {
	resp, err := c.request(ctx, http.MethodGet, commit, file, fmt.Sprintf("bytes=%d-%d", offset, offset+int64(len(p))-1))
	if err != nil {
		return err
	}
	defer func() { _ = resp.Body.Close() }()
	start, err := c.bodyStart(resp, commit, offset)
	if err != nil {
		return err
	}
	if _, err = io.CopyN(io.Discard, resp.Body, offset-start); err == nil {
		_, err = io.ReadFull(resp.Body, p)
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return transient{error: fmt.Errorf("the answer ended before byte %d", offset+int64(len(p)))}
	}
	return err
}
