package batchfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/zeebo/xxh3"

	"lockstep/internal/excerpt"
	"lockstep/source/internal/jsonline"
)

const wayOnUnrelated = "choose another output, or pass --overwrite to replace it"

// survey matches stored results against the index. Only successes and condemned
// requests count: any other failure is run again, so it is no loss whatever job or
// request it belonged to.
type survey struct {
	*File
	paths      []string // OUT and then the attempts, oldest first
	recognised bool     // recognise has run
	reader     recordReader
	found      int    // successes whose custom_id is in the input
	removed    int    // successes whose custom_id is not in the input
	example    string // the first of them
}

// resume points entries at the successes of earlier attempts, sets f.complete if
// OUT needs no change, and refuses if going on would mix or drop answers.
func (f *File) resume(ctx context.Context) error {
	paths, err := f.dir.attempts()
	if err != nil {
		return err
	}
	if info, err := os.Lstat(f.dir.out); err == nil {
		// Of two successes for one request the first is kept, so an answer once published stays.
		paths = append([]string{f.dir.out}, paths...)
		f.perm &= info.Mode().Perm()
		f.dir.surveyed = info
	}
	if err := f.overwriteOnce(); err != nil || f.opts.Overwrite {
		return err
	}
	f.stale = map[uint32]string{}
	s := survey{File: f, paths: paths}
	for _, path := range paths {
		if err := s.read(ctx, path); err != nil {
			return err
		}
	}
	if err := s.judgeChanges(ctx); err != nil {
		return err
	}
	f.complete = f.complete && f.dropped == 0
	f.warnOfOtherModels()
	if err := f.readLedger(f.dir.partial() + "/" + ledgerName); err != nil {
		return err
	}
	return f.judge(ctx)
}

// read takes in one file, and leaves it open in s.results if it is stale or a success in it is kept.
func (s *survey) read(ctx context.Context, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("read earlier results: %w", err)
	}
	used, stale := false, false
	defer func() {
		if stale {
			s.stale[uint32(len(s.results))] = path
		}
		if used || stale {
			s.results = append(s.results, file)
		} else {
			_ = file.Close()
		}
	}()
	if info, err := file.Stat(); err == nil {
		s.perm &= info.Mode().Perm()
	}

	// A crash can leave anything in an attempt's file. OUT might be the
	// user's own, so damage passes there only if it looks like ours.
	isOut := path == s.dir.out
	records, damaged, inPlace := 0, 0, 0
	for lines := jsonline.NewReader(contextReader{ctx, file}, maxRecordBytes); ; {
		l, err := lines.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return fmt.Errorf("read earlier results: %w", err)
		}
		if len(bytes.TrimSpace(l.Text)) == 0 {
			continue
		}
		rec, err := s.reader.parse(l.Text)
		startsAsOurs := bytes.HasPrefix(l.Text, []byte(recordStart))
		switch {
		case errors.Is(err, errDamaged) && (!isOut || records > 0 && (!l.Ended || startsAsOurs)):
			damaged++
			continue
		case err != nil && records == 0:
			return refuse("%s exists and is not an output of Lockstep: line %d is %s; %s", path, l.Number, excerpt.Quote(l.Text), wayOnUnrelated)
		case err != nil:
			return refuse("line %d of %s is not one of Lockstep's results: %s; delete that line, %s", l.Number, path, excerpt.Quote(l.Text), wayOnUnrelated)
		case rec.version > formatVersion:
			return refuse("%s is in output format version %d, and this Lockstep knows none after %d; use a newer Lockstep, %s", path, rec.version, formatVersion, wayOnUnrelated)
		case rec.success && !s.adopts(rec):
			return refuse("%s holds answers of another job: %s; restore that to resume, choose another output, or pass --overwrite to discard them",
				path, jobDifference(string(rec.job), s.hashIn(rec.version)))
		}
		if !s.recognised && (rec.version == 1 || s.files.declared()) {
			if err := s.recognise(ctx); err != nil {
				return err
			}
		}
		if rec.modules != nil {
			s.opts.Modules.Recall(rec.modules)
		}
		if rec.success {
			kept := s.keep(rec, l)
			used, stale = used || kept, stale || !kept
		} else if rec.condemned && s.adopts(rec) {
			if e := s.index.find(rec.id); e != nil && e.state != kept && !e.otherModel && s.answers(rec, e) {
				e.state = condemned
			}
		}
		stale = stale || !rec.sealed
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
func (s *survey) keep(rec record, l jsonline.Line) bool {
	e := s.index.find(rec.id)
	if e == nil && s.opts.RedoEdited && s.input.faulty[xxh3.Hash(rec.id)] { // the new template fails on it
		s.dropped++
		s.found++
		return false
	} else if e == nil {
		s.dropped++
		s.removed++
		if s.removed == 1 {
			s.example = excerpt.Quote(rec.id)
		}
		return false
	}
	s.found++
	switch {
	case !s.answers(rec, e):
		s.dropped++
		if e.state != kept && e.state != condemned && !s.sameRequest(rec, e) {
			e.state = outdated
		}
		return false
	case e.state == kept:
		return false
	}
	e.state, e.file, e.offset, e.length = kept, uint32(len(s.results)), l.Offset, uint32(len(l.Text))
	s.files.inherit(e, rec.files)
	s.counts.addStored(rec, s.opts.AnyObject)
	return true
}

// isFinal reports whether rec is what belongs at position i of the finished output.
func (s *survey) isFinal(i int, rec record) bool {
	if i >= s.index.len || rec.version != formatVersion {
		return false
	}
	e := s.index.at(i)
	settled := rec.success && e.state == kept || !rec.success && e.state == rejected || rec.condemned && e.state == condemned
	return settled && rec.request == e.request && rec.files == s.files.of(e) && rec.maxTokens == s.opts.Params.limitOf(e) && rec.line == int64(e.line)
}

// judgeChanges deals with successes whose requests have been edited or removed.
func (s *survey) judgeChanges(ctx context.Context) error {
	edited, first := 0, 0
	for i := range s.index.len {
		if e := s.index.at(i); e.state == outdated {
			e.state = pending
			if e.otherModel {
				e.state = rejected
			}
			edited++
			if edited == 1 {
				first = i
			}
		}
	}
	if edited == 0 && s.removed == 0 {
		return nil
	}
	if s.found == 0 {
		return refuse("%s has none of the %d requests that have answers in %s, such as %s, so it looks like another job's input; "+
			"check -i, choose another output, or pass --overwrite to discard those answers", s.opts.inputName(), s.removed, s.opts.Output, s.example)
	}
	if s.opts.RedoChanged || s.opts.RedoEdited && s.removed == 0 {
		s.opts.Log.Info("some requests have changed", "edited", edited, "removed", s.removed)
		return nil
	}
	var changes []string
	if edited > 0 {
		loaded, err := s.load(ctx, first)
		if err != nil {
			return err
		}
		e, how := s.index.at(first), "was edited"
		if e.otherModel {
			how = "is for another model, now that the input names several"
		} else if s.files.declared() {
			how = "was edited, or a file that it names was"
		}
		changes = append(changes, fmt.Sprintf("request %s on %s %d %s%s", excerpt.Quote(loaded[0].ID), s.opts.unit(), e.line, how, andMore(edited)))
	}
	if s.removed > 0 && s.opts.Limit > 0 {
		return refuse("%s has answers that --limit %d leaves out, such as that to %s; raise the limit, choose another output, "+
			"or pass --redo-changed to set those answers aside", s.opts.Output, s.opts.Limit, s.example)
	} else if s.removed > 0 {
		changes = append(changes, fmt.Sprintf("request %s was removed or is no longer valid%s", s.example, andMore(s.removed)))
	}
	return refuse("%s has changed since answers to it were stored for %s: %s; pass --redo-changed to run edited requests again, "+
		"set the old answers aside and keep the rest, or --overwrite to start over", s.opts.Input, s.opts.Output, strings.Join(changes, "; "))
}
