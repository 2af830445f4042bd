// Package hub turns a model's name into a folder, downloading from the Hugging
// Face hub whatever the cache lacks.
//
// It keeps the cache in huggingface_hub's layout and reads the same environment
// variables, so each program reuses the other's files. A file enters a snapshot
// only once it is whole and verified. After any failure or kill, the next call
// carries on from the bytes already on disk. Any number of processes may
// resolve one model at once.
package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/permanent"
	"lockstep/model/checkpoint"
	"lockstep/model/modeldir"
)

// ErrBadName is in Resolve's error when the model and revision cannot name any model.
var ErrBadName = permanent.Usage(errors.New("no such model"))

// Options adjust Resolve. The zero value is valid.
type Options struct {
	// Revision is a branch, tag or commit; "main" if empty. A folder has none.
	Revision string

	// Check is called once with the folder that Resolve would return, when the
	// configuration and tokenizer files are there and before any weights are
	// fetched. Its error ends Resolve.
	Check func(dir string) error

	// CheckHeaders is called after Check if any weights have yet to be downloaded. It gets the
	// names, types and shapes of their tensors, but no data. Its error ends Resolve.
	CheckHeaders func(dir string, headers *checkpoint.Checkpoint) error

	// NoWeights ends Resolve after those checks, so the folder may lack its weights.
	NoWeights bool

	// Progress reports the bytes on disk of a file being downloaded. Calls for
	// several files interleave but never overlap. total is -1 while unknown, and
	// equals done in a finished file's last call.
	Progress func(file string, done, total int64)

	Log hclog.Logger
}

// Resolve returns the folder of a model, given that folder or a name on the hub.
//
// A revision that is complete in the cache is used with no network call and no
// write, even if the hub has moved on; name a commit to get a newer one. If the
// cache has the weights but cannot tell whether the model has some optional
// file, the hub is asked about that same commit, and only when it cannot be
// asked is the snapshot used as it is, with a warning.
func Resolve(ctx context.Context, model string, o Options) (dir string, err error) {
	return resolve(ctx, model, o, defaultPatience())
}

func (o Options) withDefaults() Options {
	o.Revision = cmp.Or(o.Revision, "main")
	if o.Check == nil {
		o.Check = func(string) error { return nil }
	}
	if o.Progress == nil {
		o.Progress = func(string, int64, int64) {}
	}
	if o.Log == nil {
		o.Log = hclog.NewNullLogger()
	}
	return o
}

func resolve(ctx context.Context, model string, o Options, p patience) (string, error) {
	o = o.withDefaults()
	local, err := isFolder(model)
	if err != nil {
		return "", err
	}
	if local && o.Revision != "main" {
		return "", fmt.Errorf("%w: %s is a folder, which has no revision %q", ErrBadName, model, o.Revision)
	}
	dir := model
	if local {
		err = blameGGUF(o.Check(dir), dir)
	} else {
		dir, err = resolveName(ctx, model, o, p)
	}
	if err != nil {
		return "", fmt.Errorf("model %s: %w", model, err)
	}
	return dir, nil
}

var namePattern = regexp.MustCompile(`^(\w[\w.-]*/)?\w[\w.-]*$`)

// isFolder reports false for a name on the hub, and fails if model is neither.
func isFolder(model string) (bool, error) {
	info, err := os.Stat(model)
	switch {
	case err == nil && info.IsDir():
		return true, nil
	case ggufName.MatchString(model):
		return false, fmt.Errorf("%w: %s: %w", ErrBadName, model, checkpoint.ErrGGUF)
	case err == nil:
		return false, fmt.Errorf("%w: %s is a file; name the folder that holds it", ErrBadName, model)
	case namePattern.MatchString(model) && !strings.Contains(model, "--") && !strings.Contains(model, ".."):
		return false, nil
	case errors.Is(err, fs.ErrNotExist):
		return false, fmt.Errorf("%w: folder %q does not exist, and a Hugging Face name has the form OWNER/MODEL", ErrBadName, model)
	}
	return false, fmt.Errorf("model folder: %w", err)
}

func resolveName(ctx context.Context, model string, o Options, p patience) (string, error) {
	if !filepath.IsLocal(o.Revision) || filepath.Clean(o.Revision) != o.Revision {
		return "", fmt.Errorf("%w: revision %q is not a branch, tag or commit", ErrBadName, o.Revision)
	}
	cache, err := cacheFolder()
	if err != nil {
		return "", err
	}
	repo := repo{cache, model}
	cached := repo.lookup(o.Revision)
	gaps := cached.gaps()
	usable := len(gaps.missing) == 0
	if usable && len(gaps.unknown) == 0 && !gaps.doubt {
		return cached.dir(), o.Check(cached.dir())
	}
	useCached := func(why error) (string, error) {
		if len(gaps.unknown) > 0 {
			o.Log.Warn("using the cached model without these files, which it may or may not have; run once with access to the hub to settle it",
				"model", model, "files", strings.Join(gaps.unknown, " "), "reason", why)
		}
		return cached.dir(), o.Check(cached.dir())
	}

	if offline() {
		if usable {
			return useCached(errOffline)
		}
		return "", fmt.Errorf("%w, and the cache %s lacks %s of revision %s; unset it, or run once on a host with network access and the same cache",
			errOffline, cache, strings.Join(gaps.missing, ", "), o.Revision)
	}
	c, err := newClient(model, o.Log, p)
	if err != nil {
		return "", err
	}
	defer c.http.CloseIdleConnections()

	// Cached weights fix the commit: a job that ran on them must see them again.
	revision := o.Revision
	if len(cached.missingWeights()) == 0 {
		revision = cached.commit
	}
	var config metadata
	if usable {
		config, err = c.probe(ctx, revision, configFile)
	} else {
		config, err = c.stat(ctx, revision, configFile)
	}
	switch {
	case ctx.Err() != nil:
		return "", ctx.Err()
	case err != nil && usable:
		return useCached(err)
	case errors.Is(err, errNotFound):
		if _, err := c.probe(ctx, revision, modeldir.AdapterFile); err == nil {
			return "", fmt.Errorf("it is only an adapter (%s), which Lockstep cannot apply; merge it into its base model with PEFT's merge_and_unload", modeldir.AdapterFile)
		}
		err = fmt.Errorf("it is not a folder, and %s has no %s for it at revision %s; check that it names a Transformers model",
			c.endpoint.Redacted(), configFile, revision)
		return "", c.blameGGUF(ctx, err, revision)
	case err != nil:
		return "", err
	}

	f := &fetcher{client: c, snapshot: snapshot{repo, config.commit}, options: o}
	if err := f.complete(ctx); err != nil {
		return "", c.blameGGUF(ctx, explainDisk(err, cache), config.commit)
	}
	if len(f.snapshot.missingWeights()) > 0 { // by NoWeights
		return f.snapshot.dir(), nil
	}
	// The ref moves last, so that it never leaves a whole snapshot for a partial one.
	if err := repo.setRef(o.Revision, config.commit); err != nil {
		o.Log.Warn("cannot record the revision in the cache, so the next run will need the hub", "error", err)
	}
	return f.snapshot.dir(), nil
}
