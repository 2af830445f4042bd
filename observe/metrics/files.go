package metrics

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/common/expfmt"
	"golang.org/x/sys/unix"

	"lockstep/internal/draft"
	"lockstep/observe/trace"
)

// fileEvery is how often Outlets.File is written while the job runs.
const fileEvery = 5 * time.Second

// checkFiles refuses now what could not be written when the job ends.
func (o Outlets) checkFiles() error {
	for flag, path := range map[string]string{"--metrics-file": o.File, "--summary": o.Summary, "--trace": o.Trace} {
		if path == "" {
			continue
		}
		if info, err := os.Stat(path); path == "-" || strings.HasSuffix(path, "/") || strings.HasPrefix(path, "/dev/std") || err == nil && !info.Mode().IsRegular() {
			return fmt.Errorf("%s %s: want a plain file, since it is replaced as a whole", flag, path)
		}
		trial, err := draftFor(path, draft.Bytes(nil)) // permissions would not tell of a quota, a name that is too long, or where a link leads
		if err != nil {
			return fmt.Errorf("%s %s: cannot write in its folder: %w", flag, path, err)
		}
		trial.Discard()
	}
	return nil
}

// exclusively keeps the host's agents from writing at the same time.
func (h *Host) exclusively(write func() error) error {
	h.writing.Lock() // the other lock is a process's
	defer h.writing.Unlock()
	lock := func(kind int16) error {
		return unix.FcntlFlock(h.ledger.file.Fd(), unix.F_SETLKW, &unix.Flock_t{Type: kind})
	}
	if err := lock(unix.F_WRLCK); err != nil {
		return err
	}
	return errors.Join(write(), lock(unix.F_UNLCK))
}

func (h *Host) keepFile(ctx context.Context) {
	for tick, warned := time.Tick(fileEvery), false; ; {
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
		err := h.exclusively(func() error {
			if ctx.Err() != nil || h.ledger.changes.Load() == 0 { // until a rank starts, the file's name is not known
				return nil
			}
			return h.writeText(h.Report())
		})
		if err != nil && !warned {
			h.o.Log.Warn("cannot write --metrics-file; the job goes on", "error", err)
		}
		warned = err != nil
	}
}

// finish writes all the files, unless a neighbour has since the last rank ended. Its neighbours
// wait meanwhile, since their launcher may kill the rest as soon as one exits.
func (h *Host) finish(exitCode int) error {
	return h.exclusively(func() error {
		if version := h.ledger.changes.Load() + 1; h.ledger.written.Swap(version) == version {
			return nil
		}
		r := h.Report()
		r.ExitCode = &exitCode
		return errors.Join(h.writeText(r), h.replace(h.o.Summary, r.writeJSON),
			h.replace(h.o.Trace, func(w io.Writer) error { return h.writeTrace(w, r) }))
	})
}

// writeText labels the samples with the file's name. The node exporter serves all its
// files as one, and of two jobs' samples with the same labels it would drop one.
func (h *Host) writeText(r Report) error {
	return h.replace(h.o.File, func(w io.Writer) error {
		families, err := newRegistry(Collector(func(s Sink) { r.Collect(s.With("file", filepath.Base(h.own(h.o.File))), true) })).Gather()
		for i := 0; i < len(families) && err == nil; i++ {
			_, err = expfmt.MetricFamilyToText(w, families[i])
		}
		return err
	})
}

func (r Report) writeJSON(w io.Writer) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(r)
}

func (h *Host) writeTrace(w io.Writer, r Report) error {
	var tracks []trace.Track
	for i, rank := range h.ledger.claimed {
		name := fmt.Sprint("rank ", rank)
		if slices.ContainsFunc(r.Ranks, func(k Rank) bool { return k.Rank == rank && k.Straggler }) {
			name += " (straggler)"
		}
		tracks = append(tracks, trace.Track{Rank: rank, Name: name, Ring: &h.ledger.rings[i]})
	}
	return trace.Write(w, time.Duration(h.ledger.boot.Load()), tracks)
}

// own is this host's name for a file, since the hosts of a job may share its folder.
func (h *Host) own(path string) string {
	if !h.ledger.spansHosts.Load() {
		return path
	}
	host, _ := os.Hostname()
	return strings.TrimSuffix(path, filepath.Ext(path)) + "." + cmp.Or(host, "localhost") + filepath.Ext(path)
}

// replace writes a file whole or not at all.
func (h *Host) replace(path string, write func(io.Writer) error) error {
	if path == "" {
		return nil
	}
	file, err := draftFor(h.own(path), write)
	if err != nil {
		return err
	}
	return file.Replace()
}

// draftFor makes a draft that can replace path, or what that links to.
func draftFor(path string, write func(io.Writer) error) (draft.File, error) {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	return draft.Write(path, 0o666, write)
}
