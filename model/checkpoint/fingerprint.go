package checkpoint

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/errgroup"
)

// chunkBytes is the unit of parallel hashing. It is part of the digest's
// definition: another value would make every unfinished job refuse to resume.
const chunkBytes = 4 << 20

// Fingerprint is a 32-digit hex digest of every tensor's name, type, shape and
// bytes. It does not depend on the folder, on metadata, or on how the tensors
// are divided among files. It detects accidents, not forgeries.
//
// The result is remembered in the user's cache folder, so that asking again
// about unchanged files reads no weights.
func (c *Checkpoint) Fingerprint(ctx context.Context) (string, error) {
	return c.fingerprint(ctx, time.Now())
}

func (c *Checkpoint) fingerprint(ctx context.Context, now time.Time) (string, error) {
	memo := c.memo(now)
	digest, remembered := memo.load()
	var err error
	if !remembered {
		digest, err = c.digest(ctx)
	}
	// A changed file also explains a failed read, so it is reported first.
	if err := c.checkUnchanged(); err != nil {
		return "", err
	}
	if err != nil {
		return "", err
	}
	if !remembered {
		memo.store(digest)
	}
	return digest, nil
}

func (c *Checkpoint) checkUnchanged() error {
	for _, f := range c.files {
		id, err := identify(f.File)
		if err != nil {
			return err
		}
		// Not ctime: a new hard link or a chmod moves it and harms nothing.
		if id.size != f.id.size || id.mtime != f.id.mtime {
			return fmt.Errorf("%s changed while it was being read; run again once it is complete", f.Name())
		}
	}
	return nil
}

// chunk is a stretch of one tensor.
type chunk struct {
	file           *file
	offset, length int64
	sum            [16]byte
}

func (c *Checkpoint) digest(ctx context.Context) (string, error) {
	var summary []byte
	var chunks []chunk
	for _, name := range c.Names() {
		t := c.tensors[name]
		summary = fmt.Appendf(summary, "%x %x %d %d\n", name, t.dtype, t.shape, t.end-t.begin)
		for at := t.begin; at < t.end; at += chunkBytes {
			chunks = append(chunks, chunk{file: t.file, offset: at, length: min(chunkBytes, t.end-at)})
		}
	}
	if err := hashChunks(ctx, chunks); err != nil {
		return "", err
	}
	for _, ch := range chunks {
		summary = append(summary, ch.sum[:]...)
	}
	return hexSum(summary), nil
}

// hashChunks fills in each sum. It reads instead of using the mapping, so that
// the weights never count as resident and an I/O error is not a fault.
func hashChunks(ctx context.Context, chunks []chunk) error {
	g, ctx := errgroup.WithContext(ctx)
	var next atomic.Int64
	for range min(runtime.GOMAXPROCS(0), 16) {
		g.Go(func() error {
			buf := make([]byte, 256<<10) // stays in the core's cache between the read and the hash
			h := xxh3.New()
			for ctx.Err() == nil {
				i := int(next.Add(1)) - 1
				if i >= len(chunks) {
					return nil
				}
				ch := &chunks[i]
				h.Reset()
				if _, err := io.CopyBuffer(h, io.NewSectionReader(ch.file, ch.offset, ch.length), buf); err != nil {
					return fmt.Errorf("fingerprint the weights: %w", err)
				}
				ch.sum = h.Sum128().Bytes()
			}
			return ctx.Err()
		})
	}
	return g.Wait()
}

func hexSum(b []byte) string {
	sum := xxh3.Hash128(b).Bytes()
	return hex.EncodeToString(sum[:])
}
