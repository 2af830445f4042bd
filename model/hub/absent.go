package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
)

var (
	// errNotFound is a 404. Mirrors give one for an absent file, but also when their own source fails them.
	errNotFound = errors.New("the hub has no such file")
	// errAbsent is an errNotFound that the hub has vouched for, and that so holds for good.
	errAbsent = fmt.Errorf("%w", errNotFound)
)

// stat describes a file of the snapshot's commit. It does not take a bare 404 at its word: it looks
// in the list of the commit's files, or if the hub serves none, asks for the file once more.
func (f *fetcher) stat(ctx context.Context, file string) (metadata, error) {
	commit := f.snapshot.commit
	m, err := f.client.stat(ctx, commit, file)
	if !errors.Is(err, errNotFound) || errors.Is(err, errAbsent) {
		return m, err
	}
	f.listOnce.Do(func() { f.listed = f.client.list(ctx, commit) })
	if f.listed != nil && !f.listed[file] {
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
func (c *client) list(ctx context.Context, commit string) map[string]bool {
	resp, err := c.send(ctx, http.MethodGet, fmt.Sprintf("%s/api/models/%s/revision/%s", c.endpoint, c.model, commit), 0)
	if err != nil {
		return nil
	}
	defer func() { _ = resp.Body.Close() }()
	var info struct {
		Commit string `json:"sha"`
		Files  []struct {
			Name string `json:"rfilename"`
		} `json:"siblings"`
	}
	const surelyWhole = 1000 // the hub cuts longer lists short
	if json.NewDecoder(io.LimitReader(resp.Body, 4<<20)).Decode(&info) != nil || info.Commit != commit || len(info.Files) >= surelyWhole {
		return nil
	}
	names := map[string]bool{}
	for _, file := range info.Files {
		names[file.Name] = true
	}
	if !names[configFile] {
		return nil
	}
	return names
}
