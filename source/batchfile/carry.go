package batchfile

import (
	"bufio"
	"context"
	"errors"
	"os"
	"path/filepath"

	"lockstep/source/internal/jsonline"
)

// carryOver does away with the stale files of earlier attempts: those with results of format 1, results without
// a checksum, as in an earlier OUT, or answers that the job drops. It sets the dropped answers aside, copies
// the kept ones to this attempt's file in the present format, and only then removes the stale files.
func (f *File) carryOver(ctx context.Context) error {
	if len(f.stale) == 0 {
		return nil
	}
	if f.dropped > 0 {
		if err := f.setAside(ctx); err != nil {
			return err
		}
	}
	// A copy that was cut short goes first, or each try on a full disk would use up whatever room was made for it.
	if err := f.removeUnusedStale(); err != nil {
		return err
	}
	if err := f.copyKept(ctx); err != nil {
		return err
	}
	f.fromFormat1 = nil
	return f.removeUnusedStale()
}

// removeUnusedStale makes this attempt's file durable, and removes the stale files in which no kept result lies.
func (f *File) removeUnusedStale() error {
	if err := f.dir.step(f.dir.storing(), f.journal.syncNow); err != nil {
		return err
	}
	used := make([]bool, len(f.results))
	for i := range f.index.len {
		if e := f.index.at(i); e.state == kept {
			used[e.file] = true
		}
	}
	for position, path := range f.stale {
		if used[position] {
			continue
		}
		_ = f.results[position].Close() // it was only read
		name := filepath.Base(path)
		if path == f.dir.out {
			name = f.dir.formerOut
		}
		if err := f.dir.removeAttempt(name); err != nil {
			return err
		}
		delete(f.stale, position)
	}
	return nil
}

func (f *File) copyKept(ctx context.Context) error {
	var copier resultCopier
	for i := range f.index.len {
		e := f.index.at(i)
		if e.state != kept || f.stale[e.file] == "" {
			continue
		}
		start := len(f.records.buf)
		if err := copier.add(&f.records, f, e); err != nil {
			return f.dir.failure("copy earlier results", err)
		}
		f.locate(e, start)
		if len(f.records.buf) < bufferSize {
			continue
		}
		if err := errors.Join(f.flush(), ctx.Err()); err != nil {
			return err
		}
	}
	return f.flush()
}

// setAside copies the answers to edited and removed requests to a new file beside OUT.
func (f *File) setAside(ctx context.Context) error {
	err := f.dir.writeDraft("collect the dropped answers in "+f.dir.partial(), f.perm, func(draft *os.File) error {
		out := bufio.NewWriterSize(draft, bufferSize)
		for position, file := range f.results {
			if f.stale[uint32(position)] == "" {
				continue
			}
			err := eachRecord(contextReader{ctx, fromStart(file)}, func(rec record, l jsonline.Line) error {
				if e := f.index.find(rec.id); !rec.success || e != nil && f.answers(rec, e) {
					return nil
				}
				_, _ = out.Write(unseal(l.Text)) // the next write repeats its error
				return out.WriteByte('\n')
			})
			if err != nil {
				return err
			}
		}
		return errors.Join(out.Flush(), draft.Sync())
	})
	if err != nil {
		return err
	}
	path, err := f.dir.publishDropped()
	if err == nil {
		f.opts.Log.Warn("the answers to edited and removed requests are set aside", "answers", f.dropped, "file", path)
	}
	return err
}
