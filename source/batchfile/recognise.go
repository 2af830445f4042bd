package batchfile

import (
	"context"
	"fmt"
	"os"
	"slices"

	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
)

// recognise learns what the index alone cannot tell of the stored results: which request a request_hash of
// format 1 belongs to, and what the files of the answered requests hold now. It reads the results and the input
// once more, so a survey calls it only when it meets a result that needs it.
func (s *survey) recognise(ctx context.Context) error {
	s.recognised, s.fromFormat1 = true, map[uint64]uint64{}
	unmatched := map[*entry][]uint64{} // by each answered request, its hashes of format 1 that are not the present one
	for _, path := range s.paths {
		err := eachRecordOf(ctx, path, func(rec record, _ jsonline.Line) error {
			e := s.index.find(rec.id)
			switch {
			case e == nil || !rec.success && !rec.condemned:
			case rec.version == 1 && rec.request != e.request:
				unmatched[e] = append(unmatched[e], rec.request)
			case s.files.declared() && unmatched[e] == nil:
				unmatched[e] = nil
			}
			return nil
		})
		if err != nil {
			return fmt.Errorf("read earlier results: %w", err)
		}
	}
	lines, err := s.input.lines(ctx)
	if err != nil {
		return err
	}
	defer lines.Close()
	for i := range s.index.len {
		e := s.index.at(i)
		stored, answered := unmatched[e]
		if !answered {
			continue
		}
		l, req, err := s.input.reread(lines, e)
		if err != nil {
			return err
		}
		if file, ok := lines.lineSource.(*fileLines); ok && len(stored) > 0 && lines.lacked.text == nil {
			s.matchFormat1(&file.parser, l, req.Labels, e, stored)
		}
		if err := s.files.read(ctx, e, l.Text); err != nil {
			return err
		}
	}
	return nil
}

// matchFormat1 finds the stored hashes that belong to a line. Format 1 hashed as this one does, but counted labels.
// Some may have been added since, so each subset of the line's labels is tried, the whole set first.
func (s *survey) matchFormat1(p *envelope.Parser, l jsonline.Line, present envelope.Labels, e *entry, stored []uint64) {
	for counted := present; len(stored) > 0; counted = (counted - 1) & present {
		if !e.otherModel || counted&envelope.LabelModel != 0 { // to name another model is no mere label
			hash := p.Format1Hash(l, counted)
			if slices.Contains(stored, hash) {
				s.fromFormat1[hash] = e.request
				stored = slices.DeleteFunc(stored, func(h uint64) bool { return h == hash })
			}
		}
		if counted == 0 {
			return
		}
	}
}

func eachRecordOf(ctx context.Context, path string, visit func(record, jsonline.Line) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	return eachRecord(contextReader{ctx, file}, visit)
}

// answers reports whether a stored result is for e as that stands now.
func (f *File) answers(rec record, e *entry) bool {
	return f.sameRequest(rec, e) && f.opts.Params.allows(rec, e)
}

// sameRequest is answers, but for the max_tokens of the Params.
func (f *File) sameRequest(rec record, e *entry) bool {
	request := rec.request
	if now, ok := f.fromFormat1[request]; ok && rec.version == 1 {
		request = now
	}
	// A request that was once for another model is the same request when its model becomes a label again.
	same := request == e.request || request == forOtherModel(e.request)
	return same && f.files.agree(e, rec.files)
}
