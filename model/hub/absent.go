package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
)

var (
	// errNotFound is a 404. Mirrors give one for an absent file, but also when their own source fails them.
	errNotFound = errors.New("the hub has no such file")
	// errAbsent is an errNotFound that the hub has vouched for, and that so holds for good.
	errAbsent = fmt.Errorf("%w", errNotFound)
)

// stat describes a file of the snapshot's commit. It asks for each file once, since the hub limits requests.
func (f *fetcher) stat(ctx context.Context, file string) (metadata, error) {
	if m, ok := f.described.Load(file); ok {
		return m.(metadata), nil
	}
	m, err := f.ask(ctx, file)
	if err == nil {
		f.described.Store(file, m)
	}
	return m, err
}

// ask has the hub describe a file. It does not take a bare 404 at its word: it looks
// in the list of the commit's files, or if the hub serves none, asks for the file once more.
func (f *fetcher) ask(ctx context.Context, file string) (metadata, error) {
	commit := f.snapshot.commit
	m, err := f.client.stat(ctx, commit, file)
	if !errors.Is(err, errNotFound) || errors.Is(err, errAbsent) {
		return m, err
	}
	f.listOnce.Do(func() { f.listed = f.client.list(ctx, commit) })
	if f.listed != nil && !slices.Contains(f.listed, file) {
		return m, errAbsent
	}
	if f.listed == nil {
		return f.client.stat(ctx, commit, file)
	}
	err = f.client.retry(ctx, file, func() (bool, error) {
		if m, err = f.client.head(ctx, commit, file); errors.Is(err, errNotFound) {
			return false, errNotServed
		}
		return false, err
	})
	return m, err
}

// list returns the names of all a commit's files, or nil if the hub does not give them.
func (c *client) list(ctx context.Context, commit string) []string {
	const surelyWhole = 1000 // the hub cuts longer lists short
	listed, files := c.files(ctx, commit)
	if listed != commit || len(files) >= surelyWhole || !slices.Contains(files, configFile) {
		return nil
	}
	return files
}

// files returns a revision's commit and files, as far as the hub lists them.
func (c *client) files(ctx context.Context, revision string) (commit string, names []string) {
	resp, err := c.send(ctx, http.MethodGet, fmt.Sprintf("%s/api/models/%s/revision/%s", c.endpoint, c.model, url.PathEscape(revision)), "")
	if err != nil {
		return "", nil
	}
	defer func() { _ = resp.Body.Close() }()
	var info struct {
		Commit string `json:"sha"`
		Files  []struct {
			Name string `json:"rfilename"`
		} `json:"siblings"`
	}
	if json.NewDecoder(io.LimitReader(resp.Body, 4<<20)).Decode(&info) != nil {
		return "", nil
	}
	for _, file := range info.Files {
		names = append(names, file.Name)
	}
	return info.Commit, names
}
