package checkpoint

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sync/errgroup"
)

// parallelHeaders is how many headers OpenHeaders reads at once. Each may cost several trips over a network.
const parallelHeaders = 16

// ErrNoHeader is in the error of OpenHeaders if some file's header could not be read or parsed.
var ErrNoHeader = errors.New("no header")

// Opener gives a reader of a file's header, and the size of the whole file.
type Opener func(file string) (r io.ReaderAt, size int64, err error)

// OpenHeaders is Open for weights that are not in dir yet, though any index is. It calls open for several files
// at once. The result has every tensor's name, type and shape, but its views have no memory, and it has no Fingerprint.
func OpenHeaders(dir string, open Opener) (*Checkpoint, error) {
	names, index, err := findFiles(dir)
	if _, absent := os.Lstat(filepath.Join(dir, IndexFile)); absent != nil {
		names, index, err = []string{SingleFile}, nil, nil
	}
	if err != nil {
		return nil, err
	}
	headers, err := readHeaders(names, open)
	if err != nil {
		return nil, err
	}
	c := &Checkpoint{dir: dir, tensors: map[string]tensor{}}
	err = c.load(names, index, func(name string) (*file, []entry, error) { return nil, headers[slices.Index(names, name)], nil })
	if err != nil {
		return nil, err
	}
	return c, nil
}

// readHeaders returns the entries of each named file. After a failure it starts on no more.
func readHeaders(names []string, open Opener) ([][]entry, error) {
	headers := make([][]entry, len(names))
	g, failed := errgroup.WithContext(context.Background())
	g.SetLimit(parallelHeaders)
	for i, name := range names {
		g.Go(func() error {
			if failed.Err() != nil {
				return nil
			}
			r, size, err := open(name)
			if err == nil {
				headers[i], err = readHeader(r, size)
			}
			if err != nil {
				return fmt.Errorf("%w from %s: %w", ErrNoHeader, name, err)
			}
			return nil
		})
	}
	return headers, g.Wait()
}
