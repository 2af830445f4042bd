package batchfile

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// overwrittenName, inside OUT.partial, lists the outer jobs whose overwrite made that folder.
const overwrittenName = "overwritten-by"

// OuterJob is something that may start the same command again, such as a Slurm job.
type OuterJob struct {
	ID    string
	Rerun bool // it has started the command before
}

func (j OuterJob) line() string { return strconv.Quote(j.ID) + "\n" }

// overwriteOnce turns Overwrite off if the stored results came after an outer job's own overwrite.
func (f *File) overwriteOnce() error {
	if !f.opts.Overwrite || !slices.ContainsFunc(f.opts.Outer, func(j OuterJob) bool { return j.Rerun }) {
		return nil
	}
	text, err := os.ReadFile(f.dir.partial() + "/" + overwrittenName)
	if ignoreMissing(err) != nil && !errors.Is(err, syscall.ENOTDIR) {
		return fmt.Errorf("read earlier results: %w", err)
	}
	lines := slices.Collect(strings.Lines(string(text)))
	for _, j := range f.opts.Outer {
		if j.Rerun && slices.Contains(lines, j.line()) {
			f.opts.Overwrite = false
			f.opts.Log.Warn(j.ID + " has already overwritten the output, so --overwrite is left out, and finished results are kept")
			break
		}
	}
	return nil
}

// recordOverwrite comes before any result is stored, so a crash that loses the record loses nothing else.
func (f *File) recordOverwrite() error {
	if !f.opts.Overwrite || len(f.opts.Outer) == 0 {
		return nil
	}
	text := ""
	for _, j := range f.opts.Outer {
		text += j.line()
	}
	return f.dir.step("record the overwrite in "+f.dir.partial(), func() error {
		file, err := os.OpenFile(f.dir.fencedPartial()+"/"+overwrittenName, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.perm)
		if err != nil {
			return err
		}
		_, err = file.WriteString(text)
		return errors.Join(err, file.Sync(), file.Close(), SyncFolder(f.dir.partial()))
	})
}
