package batchfile

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/excerpt"
	"lockstep/internal/filemode"
	"lockstep/source/lease"
)

const (
	partialSuffix = ".partial"
	leaseSuffix   = ".lease"
	droppedSuffix = ".dropped-" // and a number
	resultsSuffix = ".jsonl"
	draftName     = "output.tmp" // OUT or a file of dropped answers in the making, inside OUT.partial
)

// store makes every change to the names OUT and OUT.partial. Each is one system
// call through the lease's fence, so a run that has lost the lease makes none.
// A streamed output has neither those names nor a lease, and only check, storing and failure apply.
type store struct {
	out       string
	lease     *lease.Lease
	afterStep func(step string)
	log       hclog.Logger
	surveyed  fs.FileInfo // OUT as it was read; nil if it was not
	attempt   string      // the name of this attempt's file
	formerOut string      // the name that OUT has taken in OUT.partial
}

func (s *store) partial() string { return s.out + partialSuffix }

func (s *store) fencedOut() string     { return s.lease.Fence(filepath.Base(s.out)) }
func (s *store) fencedPartial() string { return s.fencedOut() + partialSuffix }
func (s *store) fencedDraft() string   { return s.fencedPartial() + "/" + draftName }

// check fails once the lease is lost.
func (s *store) check() error {
	if s.lease == nil {
		return nil
	}
	return s.lease.Check()
}

// storing names the appending of results, for failure.
func (s *store) storing() string {
	if s.lease == nil {
		return "store results in " + spoolPlace()
	}
	return "store results in " + s.partial()
}

// step runs one change on disk.
func (s *store) step(what string, change func() error) error {
	if err := s.lease.Check(); err != nil {
		return err
	}
	if err := change(); err != nil {
		return s.failure(what, err)
	}
	s.afterStep(what)
	return nil
}

// failure words an error of storage, leaving out the fenced path that it carries.
func (s *store) failure(what string, err error) error {
	if s.lease != nil {
		if _, statErr := os.Stat(s.lease.Private()); errors.Is(statErr, fs.ErrNotExist) {
			return fmt.Errorf("%s: %w; another run may have taken over %s", what, lease.ErrLost, s.out)
		}
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return ExplainSpace(fmt.Errorf("%s: %w", what, err))
}

// attemptNumber returns N for the name of attempt N's file, and otherwise 0.
func attemptNumber(name string) int {
	digits, ok := strings.CutSuffix(name, resultsSuffix)
	if n, err := strconv.Atoi(digits); ok && err == nil && name == attemptName(n) {
		return max(n, 0)
	}
	return 0
}

func attemptName(n int) string { return fmt.Sprintf("%06d%s", n, resultsSuffix) }

// isOwn reports whether a run made an entry of OUT.partial, or the system did on its behalf.
func isOwn(e fs.DirEntry) bool {
	switch name := e.Name(); name {
	case draftName, ledgerName, ledgerDraftName, overwrittenName, modulesName, ".DS_Store":
		return !e.IsDir()
	default:
		return e.Type().IsRegular() && (attemptNumber(name) > 0 || strings.HasPrefix(name, ".nfs"))
	}
}

// attempts lists the files of earlier attempts, oldest first. It refuses an OUT.partial that holds anything else.
func (s *store) attempts() (paths []string, err error) {
	info, err := os.Lstat(s.partial())
	if err != nil {
		return nil, ignoreMissing(err)
	}
	if !info.IsDir() {
		return nil, refuse("%s exists and is not a folder of Lockstep's results; move it away, or choose another output", s.partial())
	}
	entries, err := os.ReadDir(s.partial())
	if err != nil {
		return nil, fmt.Errorf("read earlier results: %w", err)
	}
	for _, e := range entries {
		if !isOwn(e) {
			return nil, refuse("%s holds %s, which Lockstep did not write; move that away, or choose another output", s.partial(), excerpt.Quote(e.Name()))
		}
		if attemptNumber(e.Name()) > 0 {
			paths = append(paths, filepath.Join(s.partial(), e.Name()))
		}
	}
	return paths, nil
}

// checkOut refuses an OUT that is not the one that was surveyed, which this run has no right to move or replace.
func (s *store) checkOut() (exists bool, err error) {
	now, err := os.Lstat(s.fencedOut()) // missing once the lease is lost, which the next step reports
	if err != nil {
		return false, ignoreMissing(err)
	}
	if was := s.surveyed; was != nil && os.SameFile(was, now) && was.Size() == now.Size() && was.ModTime().Equal(now.ModTime()) {
		return true, nil
	}
	return true, refuse("something else wrote %s while the job ran; move that away, and the same command resumes", s.out)
}

// beginAttempt creates this attempt's file. An earlier OUT, which is about to be
// out of date, first becomes one more file of OUT.partial.
func (s *store) beginAttempt(perm fs.FileMode) (*os.File, error) {
	outExists, err := s.checkOut()
	if err != nil {
		return nil, err
	}
	last := 0
	err = s.step("create "+s.partial(), func() error {
		if err := os.Mkdir(s.fencedPartial(), filemode.Folder(perm)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		// An earlier attempt's folder may be more open. Only its owner can change that.
		if info, err := os.Stat(s.fencedPartial()); err == nil && info.Mode().Perm()&^filemode.Folder(perm) != 0 {
			_ = os.Chmod(s.fencedPartial(), info.Mode()&(fs.ModeSetgid|filemode.Folder(perm)))
		}
		entries, err := os.ReadDir(s.fencedPartial())
		for _, e := range entries {
			last = max(last, attemptNumber(e.Name()))
		}
		return errors.Join(err, ignoreMissing(os.Remove(s.fencedDraft())), SyncFolder(filepath.Dir(s.out)))
	})
	if err != nil {
		return nil, err
	}
	if outExists {
		last++
		s.formerOut, s.surveyed = attemptName(last), nil
		err := s.step("move "+s.out+" into "+s.partial(), func() error {
			return os.Rename(s.fencedOut(), s.fencedPartial()+"/"+s.formerOut)
		})
		if err != nil {
			return nil, err
		}
	}
	var file *os.File
	s.attempt = attemptName(last + 1)
	err = s.step("create a file in "+s.partial(), func() (err error) {
		if file, err = os.OpenFile(s.fencedPartial()+"/"+s.attempt, os.O_RDWR|os.O_CREATE|os.O_EXCL, perm); err != nil {
			return err
		}
		if err = errors.Join(SyncFolder(s.partial()), SyncFolder(filepath.Dir(s.out))); err != nil {
			_ = file.Close()
		}
		return err
	})
	return file, err
}

// dropEmptyAttempt leaves no trace of an attempt that stored nothing.
func (s *store) dropEmptyAttempt() {
	path := s.fencedPartial() + "/" + s.attempt
	if info, err := os.Stat(path); err == nil && info.Size() == 0 {
		_ = os.Remove(path)
		_ = syscall.Rmdir(s.fencedPartial()) // stays if earlier attempts are in it
	}
}

// removeAttempt removes an earlier attempt's file, once all that counts in it is durable elsewhere.
func (s *store) removeAttempt(name string) error {
	return s.step("remove a file in "+s.partial(), func() error { return os.Remove(s.fencedPartial() + "/" + name) })
}

// writeDraft has write fill and sync the draft. If that fails, no draft is left.
func (s *store) writeDraft(what string, perm fs.FileMode, write func(*os.File) error) error {
	return s.step(what, func() error {
		draft, err := os.OpenFile(s.fencedDraft(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, perm)
		if err != nil {
			return err
		}
		if err = cmp.Or(write(draft), draft.Close()); err != nil {
			_ = os.Remove(s.fencedDraft())
		}
		return err
	})
}

// publish renames the draft to OUT.
func (s *store) publish() error {
	if _, err := s.checkOut(); err != nil {
		return err
	}
	return s.renameDraft("")
}

// publishDropped renames the draft to the first free name of OUT.dropped-1, OUT.dropped-2 and so on.
func (s *store) publishDropped() (path string, err error) {
	for n := 1; ; n++ {
		suffix := droppedSuffix + strconv.Itoa(n)
		if _, err := os.Lstat(s.out + suffix); errors.Is(err, fs.ErrNotExist) {
			return s.out + suffix, s.renameDraft(suffix)
		} else if err != nil {
			return "", err
		}
	}
}

// renameDraft durably gives the draft the name of OUT with a suffix.
func (s *store) renameDraft(suffix string) error {
	return s.step("create "+s.out+suffix, func() error {
		if err := os.Rename(s.fencedDraft(), s.fencedOut()+suffix); err != nil {
			return err
		}
		return SyncFolder(filepath.Dir(s.out))
	})
}

// discardPartial takes OUT.partial away in one rename, into the lease's private folder, which goes with the
// lease however this process ends. If someone has put a file of their own in it, that and the folder stay.
func (s *store) discardPartial() error {
	trash := filepath.Join(s.lease.Private(), "discarded")
	err := s.step("remove "+s.partial(), func() error {
		entries, err := os.ReadDir(s.partial())
		if err != nil {
			return ignoreMissing(err)
		}
		if slices.ContainsFunc(entries, func(e fs.DirEntry) bool { return !isOwn(e) }) {
			s.log.Warn(s.partial() + " stays, since it holds something that Lockstep did not write")
			return s.removeOwn(entries)
		}
		if err := os.Rename(s.partial(), trash); err != nil {
			return err
		}
		return SyncFolder(filepath.Dir(s.out))
	})
	_ = os.RemoveAll(trash) // only to free the space early
	return err
}

func (s *store) removeOwn(entries []fs.DirEntry) error {
	for _, e := range entries {
		if !isOwn(e) {
			continue
		}
		if err := os.Remove(s.fencedPartial() + "/" + e.Name()); ignoreMissing(err) != nil {
			return err
		}
	}
	return SyncFolder(s.partial())
}

// discardAll removes OUT first, so that it never outlives the start of a new job.
func (s *store) discardAll() error {
	if err := s.step("remove "+s.out, func() error { return ignoreMissing(os.Remove(s.fencedOut())) }); err != nil {
		return err
	}
	return s.discardPartial()
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Rename is durable when it returns.
func Rename(from, to string) error {
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return SyncFolder(filepath.Dir(to))
}

// SyncFolder makes the changes to a folder's names durable.
func SyncFolder(path string) error {
	folder, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = folder.Close() }()
	// Some network file systems cannot sync a folder, and commit its changes at once instead.
	if err := folder.Sync(); err != nil && !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}
