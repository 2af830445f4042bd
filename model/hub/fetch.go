package hub

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sync/errgroup"

	"lockstep/model/checkpoint"
	"lockstep/model/modelfile"
)

const parallelFiles = 6

// fetcher completes one snapshot, whose commit the hub is known to have.
type fetcher struct {
	client     *client
	snapshot   snapshot
	options    Options
	progressMu sync.Mutex

	listOnce sync.Once
	listed   []string // the commit's files, if they were asked for and given

	described sync.Map // the metadata of each file that stat has found
}

func (f *fetcher) complete(ctx context.Context) error {
	if err := f.fetch(ctx, configFile); err != nil {
		return err
	}
	if err := f.fetchListed(ctx, f.snapshot.optionalFiles); err != nil {
		return err
	}
	if err := f.options.Check(f.snapshot.dir()); err != nil {
		return err
	}
	return f.fetchWeights(ctx)
}

// fetchListed fetches those of some files that the commit has. The list may grow once, when the first are there.
func (f *fetcher) fetchListed(ctx context.Context, list func() []string) error {
	first := list()
	if err := each(ctx, first, f.fetchOptional); err != nil {
		return err
	}
	return each(ctx, slices.DeleteFunc(list(), func(file string) bool { return slices.Contains(first, file) }), f.fetchOptional)
}

func (f *fetcher) fetchWeights(ctx context.Context) error {
	if len(f.snapshot.missingWeights()) == 0 {
		return nil
	}
	files, err := f.weightFiles(ctx)
	if err != nil {
		return err
	}
	if err := f.checkHeaders(ctx); err != nil || f.options.NoWeights {
		return err
	}
	return each(ctx, files, f.fetch)
}

// weightFiles lists the commit's safetensors files. If there are several, it fetches their index.
func (f *fetcher) weightFiles(ctx context.Context) ([]string, error) {
	single := false
	err := f.optional(checkpoint.SingleFile, func() error {
		_, err := f.stat(ctx, checkpoint.SingleFile)
		single = err == nil
		return fetchError(checkpoint.SingleFile, err)
	})
	if err != nil || single {
		return []string{checkpoint.SingleFile}, err
	}
	err = f.fetch(ctx, checkpoint.IndexFile)
	if errors.Is(err, errNotFound) {
		return nil, fmt.Errorf("it has neither %s nor %s, and pickle and GGUF weights are not read; use a revision or a copy that has safetensors",
			checkpoint.SingleFile, checkpoint.IndexFile)
	}
	if err != nil {
		return nil, err
	}
	index, err := checkpoint.ReadIndex(f.snapshot.dir())
	return index.Files(), err
}

func each(ctx context.Context, files []string, fetch func(context.Context, string) error) error {
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelFiles)
	for _, file := range files {
		g.Go(func() error { return fetch(ctx, file) })
	}
	return g.Wait()
}

func (f *fetcher) fetchOptional(ctx context.Context, file string) error {
	return f.optional(file, func() error { return f.fetch(ctx, file) })
}

// optional makes a request for a file that the model may lack. It records a file that is surely absent, so that the hub is asked only once.
func (f *fetcher) optional(file string, request func() error) error {
	recorded := f.snapshot.record(file)
	if recorded == absent {
		return nil
	}
	err := request()
	switch {
	case !errors.Is(err, errNotFound), recorded == present:
		return err
	case !errors.Is(err, errAbsent):
		return nil
	}
	if err := f.snapshot.markAbsent(file); err != nil {
		f.options.Log.Debug("cannot record that the model lacks a file", "file", file, "error", err)
	}
	return nil
}

// fetch puts a file in the snapshot, or fails with errNotFound.
func (f *fetcher) fetch(ctx context.Context, file string) error {
	if f.snapshot.has(file) {
		return nil
	}
	m, err := f.stat(ctx, file)
	if err == nil {
		err = f.store(ctx, file, m)
	}
	return fetchError(file, err)
}

func fetchError(file string, err error) error {
	if err != nil {
		return fmt.Errorf("fetch %s: %w", file, err)
	}
	return nil
}

func (f *fetcher) store(ctx context.Context, file string, m metadata) error {
	if err := modelfile.CheckSize(file, m.size); err != nil {
		return err
	}
	_ = os.Remove(f.snapshot.markPath(file)) // any such mark is now known to be false
	unlock, err := f.lock(ctx, file, m.etag)
	if err != nil {
		return err
	}
	defer unlock()
	if f.snapshot.has(file) {
		return nil
	}
	blob := f.snapshot.path("blobs", m.etag)
	d := download{client: f.client, file: file, metadata: m, blob: blob, snapshot: f.snapshot, progress: func(done, total int64) {
		f.progressMu.Lock()
		defer f.progressMu.Unlock()
		f.options.Progress(file, done, total)
	}}
	if err := d.run(ctx); err != nil {
		return err
	}
	return f.snapshot.link(file, blob)
}

// lock takes the lock that Python takes for a blob. It only saves bandwidth, so
// a file system that cannot lock is no error.
func (f *fetcher) lock(ctx context.Context, file, etag string) (unlock func(), err error) {
	path := f.snapshot.lockPath(etag)
	if err := makeParent(path); err != nil {
		return nil, err
	}
	// NFS grants an exclusive lock only on a file that is open for writing.
	lock := flock.New(path, flock.SetFlag(os.O_CREATE|os.O_RDWR), flock.SetPermissions(0o666))
	locked, err := lock.TryLock()
	if err == nil && !locked {
		f.options.Log.Info("waiting for another process that is downloading the same file", "file", file)
		_, err = lock.TryLockContext(ctx, 50*time.Millisecond)
	}
	if err != nil {
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		f.options.Log.Debug("downloading without a lock", "file", file, "error", err)
	}
	return func() { _ = lock.Close() }, nil
}
