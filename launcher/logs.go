package launcher

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/hashicorp/go-hclog"

	"lockstep/launcher/internal/keeper"
)

// Streams is a set of a rank's output streams, numbered as torchrun does.
type Streams int

// The streams, which combine with |.
const (
	Stdout Streams = 1 << iota
	Stderr
)

// Logs says where the ranks' output goes. Files lie as torchrun's do:
//
//	Dir/RUNID_RANDOM/attempt_N/LOCAL_RANK/{stdout.log,stderr.log,error.json}
//	Dir/RUNID_RANDOM/attempt_N/filtered_{stdout,stderr}.log
type Logs struct {
	// Dir is made if need be. Only this user can read what is made. If it is empty a temporary folder is used, and
	// removed unless it holds a file at the end. If it is os.DevNull there are no
	// files, and Redirects and Tee do nothing.
	Dir string
	// Redirects are the streams that go to a file, and Tee those that go to a file and the console, by local rank.
	Redirects, Tee map[int]Streams
	// Shown are the local ranks whose output reaches the console. Empty means all.
	Shown []int
	// Prefix starts each teed line. It may hold ${role_name}, ${local_rank}, ${rank}
	// and ${hostname}. Empty means "[${role_name}${local_rank}]:".
	Prefix string
	// Filters has, for each stream, texts whose teed lines are also copied to its filtered log.
	Filters map[Streams][]string
}

// logFolder lays out one run's files.
type logFolder struct {
	*Logs
	run     string // empty if there are no files
	scratch string // the temporary folder, if one is used
}

func newLogFolder(logs *Logs, runID string, log hclog.Logger) (*logFolder, error) {
	f := &logFolder{Logs: logs}
	if logs == nil || logs.Dir == os.DevNull {
		return f, nil
	}
	switch err := f.make(runID); {
	case err != nil && (f.Dir != "" || f.hasOutput()):
		return nil, fmt.Errorf("make the log folder: %w; name another with --log-dir", err)
	case err != nil:
		log.Warn("the ranks get no error files; name a folder with --log-dir", "error", err)
	case f.Dir == "" && f.hasOutput():
		log.Info("the ranks' logs are in " + f.run)
	}
	return f, nil
}

func (f *logFolder) hasOutput() bool { return len(f.Redirects)+len(f.Tee) > 0 }

func (f *logFolder) make(runID string) (err error) {
	root := f.Dir
	if root == "" {
		root, err = os.MkdirTemp("", "torchelastic_")
		f.scratch = root
	} else {
		err = os.MkdirAll(root, 0o700)
	}
	if err == nil {
		f.run, err = os.MkdirTemp(root, strings.ReplaceAll(runID, "/", "_")+"_*")
	}
	if err == nil {
		f.run, err = filepath.Abs(f.run) // a rank may change its directory
	}
	return err
}

// assign makes a rank's folder, and directs its output and error file.
func (f *logFolder) assign(s *keeper.Spec, role string, a attempt) error {
	if f.Logs == nil {
		return nil
	}
	hidden := len(f.Shown) > 0 && !slices.Contains(f.Shown, s.Rank)
	s.Stdout.Hidden, s.Stderr.Hidden = hidden, hidden
	defer func() { s.Env = lastOfEach(append(s.Env, "TORCHELASTIC_ERROR_FILE="+s.ErrorFile)) }()
	if f.run == "" {
		return nil
	}
	attemptDir := filepath.Join(f.run, "attempt_"+strconv.Itoa(a.Restart))
	dir := filepath.Join(attemptDir, strconv.Itoa(s.Rank))
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return fmt.Errorf("make the log folder: %w", err)
	}
	s.ErrorFile = filepath.Join(dir, "error.json")

	host, _ := os.Hostname()
	prefix := substitute(cmp.Or(f.Prefix, "[${role_name}${local_rank}]:"), map[string]string{
		"role_name": role, "local_rank": strconv.Itoa(s.Rank), "rank": strconv.Itoa(a.FirstRank + s.Rank), "hostname": host,
	})
	direct := func(r *keeper.Route, stream Streams, name string) {
		if (f.Redirects[s.Rank]|f.Tee[s.Rank])&stream != 0 {
			r.File = filepath.Join(dir, name)
		}
		r.Tee, r.Prefix = f.Tee[s.Rank]&stream != 0 && !hidden, prefix
		r.Filters = f.Filters[stream]
		if len(r.Filters) > 0 {
			r.Filtered = filepath.Join(attemptDir, "filtered_"+name)
		}
	}
	direct(&s.Stdout, Stdout, "stdout.log")
	direct(&s.Stderr, Stderr, "stderr.log")
	return nil
}
