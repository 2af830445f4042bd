package batchfile

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/tidwall/gjson"
	"github.com/zeebo/xxh3"

	"lockstep/source/batchfile/internal/envelope"
	"lockstep/source/internal/jsonline"
)

// Result is a line of a finished output. It is valid until the next is read.
type Result struct {
	Line          int64  // of the input
	Body          string // the JSON of a success
	Code, Message string // of a failure
}

// Results shows visit each result in input order. Call it between Finish and Close.
func (f *File) Results(ctx context.Context, visit func(Result) error) error {
	return eachRecordOf(ctx, f.dir.out, func(rec record, _ jsonline.Line) error {
		r := Result{Line: rec.line}
		if rec.success {
			r.Body = gjson.GetBytes(rec.response, "body").Raw
		} else {
			r.Code = rec.code
			_, r.Message, _ = strings.Cut(gjson.GetBytes(rec.failure, "message").Str, ": ") // after the line's number
		}
		return visit(r)
	})
}

// Digest is equal for two attempts that are to give the same requests the same answers.
func (f *File) Digest() uint64 {
	digest := envelope.Mix(xxh3.HashString(f.job), uint64(f.opts.Params.maxTokens))
	for i := range f.index.len {
		digest = envelope.Mix(digest, f.index.at(i).request)
	}
	return digest
}

// Scratch returns a folder that exists only while this run holds the lease, so that to rename a file
// out of it is fenced, and the mode for files that hold results.
func (f *File) Scratch() (folder string, perm fs.FileMode) { return f.dir.lease.Private(), f.perm }

// Overwrites reports whether Begin discards the earlier results.
func (f *File) Overwrites() bool { return f.opts.Overwrite }

// Stored is what the files of a job say of it.
type Stored struct {
	Complete  bool      `json:"complete"`
	Succeeded int       `json:"succeeded"`
	Failed    int       `json:"failed"`
	Cut       int       `json:"cut_short"`
	Latest    time.Time `json:"last_written,omitzero"`
}

// Inspect reads the results of a job, which may be running elsewhere, and changes nothing. It fails with fs.ErrNotExist if there are none.
func Inspect(ctx context.Context, output string) (s Stored, err error) {
	const tries = 3 // a running job may move a file between its listing and its reading
	for range tries {
		if s, err = inspect(ctx, output); !errors.Is(err, fs.ErrNotExist) {
			break
		}
	}
	return s, err
}

func inspect(ctx context.Context, output string) (s Stored, err error) {
	paths, complete, err := storedPaths(output)
	if err != nil || len(paths) == 0 {
		return s, cmp.Or(err, fs.ErrNotExist)
	}
	var outcomes Outcomes
	succeeded := map[uint64]bool{} // by id, or by line if there is none
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil && info.ModTime().After(s.Latest) {
			s.Latest = info.ModTime()
		}
		err := eachRecordOf(ctx, path, func(rec record, _ jsonline.Line) error {
			key := uint64(rec.line)
			if rec.id != nil && rec.code != codeDuplicateID {
				key = xxh3.Hash(rec.id)
			}
			if !rec.unfinished && !succeeded[key] {
				if succeeded[key] = rec.success; rec.success {
					s.Succeeded++
					outcomes.addStored(rec, false)
				}
			}
			return nil
		})
		if err != nil {
			return s, err
		}
	}
	if info, err := os.Stat(paths[0]); complete && len(succeeded) == 0 && err == nil && info.Size() > 0 {
		return s, refuse("%s is not an output of Lockstep", output)
	}
	s.Complete, s.Failed, s.Cut = complete, len(succeeded)-s.Succeeded, outcomes.Cut
	return s, nil
}

// storedPaths lists a finished output, or else the files of its attempts.
func storedPaths(output string) (paths []string, complete bool, err error) {
	out, err := resolve(output)
	if err != nil {
		return nil, false, ignoreMissing(err)
	}
	if info, err := os.Stat(out); err == nil && info.Mode().IsRegular() {
		return []string{out}, true, nil
	}
	paths, err = (&store{out: out}).attempts()
	return paths, false, err
}
