package table

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"slices"

	"github.com/apache/arrow-go/v18/arrow/array"
	"github.com/zeebo/xxh3"

	"lockstep/source/batchfile"
	"lockstep/source/table/tablefile"
)

// recogniseOut refuses an OUT that is not the one that this job last wrote.
func (f *File) recogniseOut(ctx context.Context) error {
	file, err := os.Open(f.job.out)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return refuse("cannot read the earlier output: %w", err)
	}
	defer func() { _ = file.Close() }()
	if f.manifest.Table == "" {
		return refuse("%s exists, and %s has no record of it; choose another output, or pass --overwrite to replace it", f.job.files.Output, f.job.out+storeSuffix)
	}
	digest := xxh3.New()
	for err == nil {
		if _, err = io.CopyN(digest, file, 16<<20); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	if !errors.Is(err, io.EOF) {
		return fmt.Errorf("read the earlier output: %w", err)
	}
	if hex(digest) != f.manifest.Table {
		return refuse("%s has been changed since Lockstep wrote it; move it away, and the same command writes it again from the stored answers", f.job.files.Output)
	}
	f.written, err = file.Stat()
	return err
}

func hex(h *xxh3.Hasher) string { return fmt.Sprintf("%016x", h.Sum64()) }

// removeOut takes OUT away by a rename, which fails once the lease is lost.
func (f *File) removeOut() error {
	now, err := os.Lstat(f.job.out)
	if errors.Is(err, fs.ErrNotExist) {
		f.written = nil
		return nil
	} else if err != nil {
		return err
	}
	was := f.written
	unchanged := was != nil && os.SameFile(was, now) && was.Size() == now.Size() && was.ModTime().Equal(now.ModTime())
	if overwriting := f.Overwrites() && f.manifest.Version == 0; !unchanged && !overwriting {
		return refuse("something else wrote %s while the job ran; move that away, and the same command resumes", f.job.files.Output)
	}
	folder, _ := f.Scratch()
	old := filepath.Join(folder, "old")
	if err := os.Rename(f.job.out, old); err != nil {
		return fmt.Errorf("remove the earlier output: %w", err)
	}
	f.written = nil
	return errors.Join(batchfile.SyncFolder(filepath.Dir(f.job.out)), os.Remove(old))
}

func (f *File) publish(ctx context.Context) error {
	if err := f.added.survey(ctx, f.File); err != nil {
		return err
	}
	digest, next := xxh3.New(), f.manifest
	if _, err := os.Stat(f.job.out); err == nil && f.written != nil {
		if err := f.export(ctx, digest); err != nil || hex(digest) == f.manifest.Table {
			return err
		}
		digest.Reset()
	}
	if err := f.removeOut(); err != nil {
		return err
	}
	draft, err := f.writeDraft("table", func(file *os.File) error { return f.export(ctx, io.MultiWriter(file, digest)) })
	if err != nil {
		return fmt.Errorf("write %s: %w", f.job.files.Output, err)
	}
	next.Table, next.Errors = hex(digest), f.Counts().Failed
	if err := f.writeManifest(next); err != nil {
		return err
	}
	if err := f.removeOut(); err != nil { // which refuses a file that has appeared meanwhile
		return err
	}
	return batchfile.Rename(draft, f.job.out)
}

// export writes the rows that have results, which are those of the shard, with their answers.
func (f *File) export(ctx context.Context, to io.Writer) error {
	input := f.job.input
	out, err := tablefile.NewWriter(to, f.job.files.Output, slices.Concat(input.Columns, f.added.columns()), input.Metadata)
	if err != nil {
		return err
	}
	var readErr error
	next, stop := iter.Pull(func(yield func(*tablefile.Batch) bool) { readErr = input.Read(ctx, input.Columns, yield) })
	defer stop()
	j := joiner{out: out, added: f.added, builders: f.added.builders(), batch: &tablefile.Batch{}}
	err = f.Results(ctx, func(r batchfile.Result) error {
		for r.Line > j.before+j.rows {
			if err := j.flush(); err != nil {
				return err
			}
			var more bool
			if j.batch, more = next(); !more {
				return errors.Join(readErr, tablefile.ErrChanged)
			}
			j.before, j.rows = j.before+j.rows, int64(j.batch.Rows)
		}
		j.add(r)
		return nil
	})
	if err == nil {
		err = errors.Join(j.flush(), out.Close(), input.Verify())
	}
	f.unusable.Store(j.unusable)
	return err
}

// joiner puts answers beside one batch of rows after another.
type joiner struct {
	out      *tablefile.Writer
	added    answerColumns
	builders []array.Builder

	batch        *tablefile.Batch
	before, rows int64 // before the batch, and in it
	answered     []int // positions in it
	unusable     int64
}

func (j *joiner) add(r batchfile.Result) {
	j.answered = append(j.answered, int(r.Line-j.before-1))
	if usable := j.added.append(j.builders, r); !usable {
		j.unusable++
	}
}

func (j *joiner) flush() error {
	if len(j.answered) == 0 {
		return nil
	}
	if err := j.batch.Keep(j.answered); err != nil {
		return err
	}
	for _, b := range j.builders {
		j.batch.Arrays = append(j.batch.Arrays, b.NewArray())
	}
	j.answered = j.answered[:0]
	return j.out.Write(j.batch)
}
