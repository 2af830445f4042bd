package batchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
)

// draftSyncBytes bounds the data that one sync has to write, since a sync cannot
// be interrupted.
const draftSyncBytes = 32 << 20

// Finish builds OUT and removes OUT.partial. It fails with ErrIncomplete unless
// every request has succeeded or failed for good. If it fails or ctx ends, the
// results stay in OUT.partial, and the next attempt has only this step to repeat.
// A streamed output is already whole, and only the checks remain.
func (f *File) Finish(ctx context.Context) error {
	if c := f.Counts(); c.Pending+c.Running+c.Interrupted > 0 {
		return fmt.Errorf("%w: %d of %d requests have no final result",
			ErrIncomplete, c.Pending+c.Running+c.Interrupted, c.Total)
	}
	if !f.complete {
		if err := f.journal.stop(); err != nil {
			return f.dir.failure(f.dir.storing(), err)
		}
		if err := f.input.verify(ctx); err != nil || f.opts.Streamed() {
			return err
		}
		err := f.dir.writeDraft("assemble "+f.dir.out+" from "+f.dir.partial(), f.perm, func(draft *os.File) error { return f.assemble(ctx, draft) })
		if err != nil {
			if ctx.Err() != nil {
				return ctx.Err()
			}
			return err
		}
		if err := f.dir.publish(); err != nil {
			return err
		}
		f.complete = true
	}
	f.closeResults() // NFS cannot remove a folder whose files are open
	f.closeLedger()
	return f.dir.discardPartial()
}

// assemble copies each request's result to draft, in input order.
func (f *File) assemble(ctx context.Context, draft *os.File) error {
	out := f.newRecordWriter()
	copier := resultCopier{needsSeal: true}
	unsynced := 0
	modules, err := f.opts.Modules.Summary()
	if err != nil {
		return err
	}
	modulesEvery := 1 + len(modules)/modulesBytesPerLine
	for i := range f.index.len {
		if err := ctx.Err(); err != nil {
			return err
		}
		out.modules = nil
		if i%modulesEvery == 0 {
			out.modules = modules
		}
		if err := copier.add(&out, f, f.index.at(i)); err != nil {
			return err
		}
		if len(out.buf) < bufferSize && i < f.index.len-1 {
			continue
		}
		if _, err := draft.Write(out.buf); err != nil {
			return err
		}
		unsynced += len(out.buf)
		if unsynced >= draftSyncBytes {
			if err := draft.Sync(); err != nil {
				return err
			}
			unsynced = 0
		}
		out.buf = out.buf[:0]
		f.opts.afterStep("extend the draft")
	}
	return draft.Sync()
}

// resultCopier reads stored results back.
type resultCopier struct {
	needsSeal bool // a result without a checksum has been damaged
	reader    recordReader
	text      []byte
}

// add gives w the stored result of e, without its checksum and with the stamp that e has now. If the result is no
// longer what was stored it fails. The next attempt then skips that result, and runs the request again.
func (c *resultCopier) add(w *recordWriter, f *File, e *entry) error {
	c.text = slices.Grow(c.text[:0], int(e.length))[:e.length]
	_, err := f.results[e.file].ReadAt(c.text, e.offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err != nil || !c.restamp(w, f, e) {
		return fmt.Errorf("the stored result of input line %d was altered while the job ran, so that line must run again", e.line)
	}
	return nil
}

func (c *resultCopier) restamp(w *recordWriter, f *File, e *entry) bool {
	sound := sealHolds(c.text)
	if !sound && (c.needsSeal || isSealed(c.text)) {
		return false
	}
	text := bytes.TrimSpace(unseal(c.text))
	start := len(w.buf)
	w.end(e)
	unmoved := sound && bytes.HasSuffix(text, w.buf[start:len(w.buf)-len("\n")])
	w.buf = w.buf[:start]
	if unmoved {
		w.buf = append(w.buf, text...)
	} else {
		rec, err := c.reader.parse(text)
		if err != nil || !f.answers(rec, e) {
			return false
		}
		w.buf = append(w.buf, text[:rec.stampStart]...)
		w.stamp(e)
		w.buf = append(w.buf, text[rec.stampEnd:]...)
	}
	w.put("\n")
	return true
}
