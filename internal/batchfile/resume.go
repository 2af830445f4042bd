package batchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"lockstep/internal/excerpt"
)

const wayOnUnrelated = "choose another output, or pass --overwrite to replace it"

// survey matches stored results against the index. Only successes and condemned
// requests count: any other failure is run again, so it is no loss whatever job or
// request it belonged to.
type survey struct {
	*File
	reader  recordReader
	removed int    // successes whose custom_id is not in the input
	example string // the first of them
}

// resume points entries at the successes of earlier attempts, sets f.complete if
// OUT needs no change, and refuses if going on would mix or drop answers.
func (f *File) resume(ctx context.Context) error {
	if info, err := os.Stat(f.dir.out); err == nil {
		f.perm = info.Mode().Perm()
	}
	if err := f.overwriteOnce(); err != nil || f.opts.Overwrite {
		return err
	}
	paths, err := f.earlierFiles()
	if err != nil {
		return err
	}
	s := survey{File: f}
	for _, path := range paths {
		if err := s.read(ctx, path); err != nil {
			return err
		}
	}
	if err := s.judgeChanges(ctx); err != nil {
		return err
	}
	if err := f.readLedger(f.dir.partial() + "/" + ledgerName); err != nil {
		return err
	}
	return f.judge(ctx)
}

// earlierFiles lists OUT and then the attempts, oldest first. Of two successes for
// one request the first is kept, so an answer once published stays.
func (f *File) earlierFiles() (paths []string, err error) {
	if _, err := os.Lstat(f.dir.out); !errors.Is(err, fs.ErrNotExist) {
		paths = append(paths, f.dir.out)
	}
	partial := f.dir.partial()
	info, err := os.Lstat(partial)
	if err != nil {
		return paths, ignoreMissing(err)
	}
	if !info.IsDir() {
		return nil, refuse("%s exists and is not a folder of Lockstep's results; %s", partial, wayOnUnrelated)
	}
	entries, err := os.ReadDir(partial)
	if err != nil {
		return nil, fmt.Errorf("read earlier results: %w", err)
	}
	for _, e := range entries {
		switch name := e.Name(); {
		case name == draftName || name == ledgerName || name == ledgerDraftName || name == overwrittenName:
		case strings.HasPrefix(name, ".nfs") || name == ".DS_Store":
		case e.Type().IsRegular() && strings.HasSuffix(name, resultsSuffix):
			paths = append(paths, filepath.Join(partial, name))
		default:
			return nil, refuse("%s holds %s, which Lockstep did not write and would remove when the job ends; move that away, or pass --overwrite to remove it", partial, excerpt.Quote(name))
		}
	}
	return paths, nil
}

// read takes in one file, and leaves it open in s.results if a success in it is kept.
func (s *survey) read(ctx context.Context, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("read earlier results: %w", err)
	}
	used := false
	defer func() {
		if used {
			s.results = append(s.results, file)
		} else {
			_ = file.Close()
		}
	}()
	if info, err := file.Stat(); err == nil {
		s.perm &= info.Mode().Perm()
	}

	// A crash can leave anything in an attempt's file. Any other file might be the
	// user's own, so damage passes there only if it looks like ours.
	isOut := path == s.dir.out
	isAttempt := !isOut && attemptNumber(filepath.Base(path)) > 0
	records, damaged, inPlace := 0, 0, 0
	for lines := newLineReader(contextReader{ctx, file}, maxRecordBytes); ; {
		l, err := lines.next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("read earlier results: %w", err)
		}
		if len(bytes.TrimSpace(l.text)) == 0 {
			continue
		}
		rec, err := s.reader.parse(l.text)
		switch {
		case errors.Is(err, errDamaged) && (isAttempt || records > 0 && (!l.ended || bytes.HasPrefix(l.text, []byte(recordStart)))):
			damaged++
			continue
		case err != nil && records == 0:
			return refuse("%s exists and is not an output of Lockstep: line %d is %s; %s", path, l.number, excerpt.Quote(l.text), wayOnUnrelated)
		case err != nil:
			return refuse("line %d of %s is not one of Lockstep's results: %s; delete that line, %s", l.number, path, excerpt.Quote(l.text), wayOnUnrelated)
		case rec.version > formatVersion:
			return refuse("%s is in output format version %d, and this Lockstep knows only version %d; use a newer Lockstep, %s", path, rec.version, formatVersion, wayOnUnrelated)
		case rec.success && !s.adopts(rec.job):
			return refuse("%s holds answers of another job: %s; restore that to resume, choose another output, or pass --overwrite to discard them", path, jobDifference(string(rec.job), s.job))
		case rec.success:
			used = s.keep(rec, l) || used
		case rec.condemned && s.adopts(rec.job):
			if e := s.index.find(rec.id); e != nil && e.state != kept && e.request == rec.request {
				e.state = condemned
			}
		}
		if isOut && s.isFinal(records, rec) {
			inPlace++
		}
		records++
	}
	if damaged > 0 {
		s.opts.Log.Info("skipping torn or damaged results; their requests will run again", "file", path, "lines", damaged)
	}
	if isOut {
		s.complete = damaged == 0 && inPlace == records && records == s.index.len
	}
	return nil
}

// keep reports whether a success becomes the result of its request.
func (s *survey) keep(rec record, l line) bool {
	e := s.index.find(rec.id)
	switch {
	case e == nil:
		if s.removed++; s.removed == 1 {
			s.example = excerpt.Quote(rec.id)
		}
	case e.state == kept:
	case e.request != rec.request:
		if e.state != condemned {
			e.state = outdated
		}
	default:
		e.state, e.file, e.offset, e.length = kept, uint32(len(s.results)), l.offset, uint32(len(l.text))
		return true
	}
	return false
}

// isFinal reports whether rec is what belongs at position i of the finished output.
func (s *survey) isFinal(i int, rec record) bool {
	if i >= s.index.len {
		return false
	}
	e := s.index.at(i)
	settled := rec.success && e.state == kept || !rec.success && e.state == rejected || rec.condemned && e.state == condemned
	return settled && rec.request == e.request && rec.line == int64(e.line)
}

// judgeChanges deals with successes whose requests have been edited or removed.
func (s *survey) judgeChanges(ctx context.Context) error {
	edited, first := 0, 0
	for i := range s.index.len {
		if e := s.index.at(i); e.state == outdated {
			e.state = pending
			if edited++; edited == 1 {
				first = i
			}
		}
	}
	if edited == 0 && s.removed == 0 {
		return nil
	}
	if s.opts.RedoChanged {
		s.opts.Log.Info("dropping the answers to changed requests", "edited", edited, "removed", s.removed)
		return nil
	}
	var changes []string
	if edited > 0 {
		loaded, err := s.load(ctx, first)
		if err != nil {
			return err
		}
		changes = append(changes, fmt.Sprintf("request %s on line %d was edited%s", excerpt.Quote(loaded[0].ID), s.index.at(first).line, andMore(edited)))
	}
	if s.removed > 0 {
		changes = append(changes, fmt.Sprintf("request %s was removed or is no longer valid%s", s.example, andMore(s.removed)))
	}
	return refuse("%s has changed since answers to it were stored for %s: %s; pass --redo-changed to run edited requests again, "+
		"drop the answers to removed ones and keep the rest, or --overwrite to start over", s.opts.Input, s.opts.Output, strings.Join(changes, "; "))
}
