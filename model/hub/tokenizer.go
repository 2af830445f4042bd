package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	"lockstep/model/modeldir"
)

// ResolveTokenizer is Resolve for only the tokenizer and chat template of a folder or model, at the revision
// main. Of the Options it uses Progress and Log. An empty name gives an empty folder.
func ResolveTokenizer(ctx context.Context, name string, o Options) (dir string, err error) {
	if name == "" {
		return "", nil
	}
	local, err := isFolder(name)
	if dir = name; err == nil && !local {
		dir, err = resolveTokenizerName(ctx, name, o.withDefaults())
	}
	if err != nil {
		return "", fmt.Errorf("--tokenizer %s: %w", name, err)
	}
	return filepath.Abs(dir)
}

func resolveTokenizerName(ctx context.Context, name string, o Options) (string, error) {
	cache, err := cacheFolder()
	if err != nil {
		return "", err
	}
	repo := repo{cache, name}
	cached := repo.lookup("main")
	// Python leaves no record of a file that it never asked for, so without the hub only a known gap counts.
	lacks := func(file string) bool {
		record := cached.record(file)
		return !cached.has(file) && (record == present || record == noRecord && !offline())
	}
	if (cached.has(modeldir.TokenizerFile) || cached.has(modeldir.VocabFile)) && !slices.ContainsFunc(cached.tokenizerFiles(), lacks) {
		return cached.dir(), nil
	}
	if offline() {
		return "", fmt.Errorf("%w, and the cache %s lacks its files; unset it, or run once on a host with network access and the same cache", errOffline, cache)
	}
	c, err := newClient(name, o.Log, defaultPatience())
	if err != nil {
		return "", err
	}
	defer c.http.CloseIdleConnections()

	// A cached commit stays: a job that ran on it must see it again.
	found, err := c.stat(ctx, cmp.Or(cached.commit, "main"), modeldir.TokenizerFile)
	if errors.Is(err, errNotFound) {
		found, err = c.stat(ctx, cmp.Or(cached.commit, "main"), modeldir.VocabFile)
	}
	if errors.Is(err, errNotFound) {
		return "", fmt.Errorf("it is not a folder, and %s has no %s for it", c.endpoint.Redacted(), modeldir.TokenizerFile)
	}
	if err != nil {
		return "", err
	}
	f := &fetcher{client: c, snapshot: snapshot{repo, found.commit}, options: o}
	if err = f.fetchListed(ctx, f.snapshot.tokenizerFiles); err == nil {
		err = repo.setRef("main", found.commit)
	}
	return f.snapshot.dir(), explainDisk(err, cache)
}

func (s snapshot) tokenizerFiles() []string {
	return append(modeldir.TokenizerFiles(s.dir()), s.vocabFiles()...)
}

// vocabFiles lists vocab.txt once the commit is known to have no tokenizer.json.
func (s snapshot) vocabFiles() []string {
	if record := s.record(modeldir.TokenizerFile); record == absent || record == probablyAbsent {
		return []string{modeldir.VocabFile}
	}
	return nil
}
