package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/excerpt"
	"lockstep/internal/version"
)

// client asks the hub about one model's files.
type client struct {
	endpoint *url.URL
	model    string
	login    login
	http     *http.Client
	patience patience
	log      hclog.Logger
}

func newClient(model string, log hclog.Logger, p patience) (*client, error) {
	endpoint, err := endpoint()
	if err != nil {
		return nil, err
	}
	c := &client{endpoint: endpoint, model: model, patience: p, log: log}
	if err := c.login.find(); err != nil {
		// In an HF_HOME that a group shares, the token is one member's.
		log.Warn("going on without a token", "error", err)
	}
	c.http = &http.Client{
		// HTTP/1.1 gives each download its own connection, and a retry a new one.
		Transport: &http.Transport{
			Proxy:       http.ProxyFromEnvironment,
			DialContext: (&net.Dialer{Timeout: 10 * time.Second}).DialContext,
		},
		CheckRedirect: c.redirect,
	}
	return c, nil
}

// publicHubs are trusted with the token whatever the endpoint is, as in Python, since some mirrors redirect to them.
var publicHubs = []string{"https://huggingface.co:443", "https://hf.co:443"}

func origin(u *url.URL) string {
	port := map[string]string{"http": "80", "https": "443"}[u.Scheme]
	return u.Scheme + "://" + net.JoinHostPort(strings.ToLower(u.Hostname()), cmp.Or(u.Port(), port))
}

// isHub is false for the stores and CDNs that the hub redirects to.
func (c *client) isHub(u *url.URL) bool {
	return origin(u) == origin(c.endpoint) || slices.Contains(publicHubs, origin(u))
}

func (c *client) redirect(next *http.Request, via []*http.Request) error {
	if len(via) >= 10 {
		return errors.New("too many redirects")
	}
	// net/http would pass the token on to a subdomain or another port, and keep it from the hub behind a mirror.
	elsewhere := !c.isHub(next.URL)
	next.Header.Del("Authorization")
	if token := via[0].Header.Get("Authorization"); token != "" && !elsewhere {
		next.Header.Set("Authorization", token)
	}
	if elsewhere && next.Method == http.MethodPost { // its body is a refresh token
		return http.ErrUseLastResponse
	}
	// A file's metadata is on the hub's redirect; the store behind it has other etags.
	h := next.Response.Header
	if next.Method == http.MethodHead && (h.Get("X-Linked-Etag") != "" || elsewhere && h.Get("X-Repo-Commit") != "") {
		return http.ErrUseLastResponse
	}
	return nil
}

// request sends for a file, or for the part of it that a Range header names.
func (c *client) request(ctx context.Context, method, revision, file, byteRange string) (*http.Response, error) {
	address := fmt.Sprintf("%s/%s/resolve/%s/%s", c.endpoint, c.model, url.PathEscape(revision), (&url.URL{Path: file}).EscapedPath())
	return c.send(ctx, method, address, byteRange)
}

// bodyStart checks the answer to a request for a file's bytes from offset on, and returns where in the file its body starts.
func (c *client) bodyStart(resp *http.Response, commit string, offset int64) (int64, error) {
	switch resp.StatusCode {
	case http.StatusOK: // the server ignores ranges, or none was asked for
		return 0, nil
	case http.StatusPartialContent:
		if got := resp.Header.Get("Content-Range"); !strings.HasPrefix(got, fmt.Sprintf("bytes %d-", offset)) {
			return 0, fmt.Errorf("asked for the bytes from %d on but got %.80q; check HF_ENDPOINT and any proxy", offset, got)
		}
		return offset, nil
	case http.StatusNotFound: // not errNotFound, which would pass for an absent file
		return 0, errNotServed
	}
	return 0, c.refusal(resp, commit)
}

// send makes a request that is given up, during the body too, when the server falls silent. The caller closes the body.
func (c *client) send(ctx context.Context, method, address, byteRange string) (*http.Response, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	req, err := http.NewRequestWithContext(ctx, method, address, nil)
	if err != nil {
		cancel(nil)
		return nil, withoutURL(err)
	}
	req.Header.Set("User-Agent", "lockstep/"+version.Version)
	req.Header.Set("Accept-Encoding", "identity") // sizes and ranges must count the file's own bytes
	if token := c.token(ctx); token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	if byteRange != "" {
		req.Header.Set("Range", byteRange)
	}
	stall := c.patience.stall
	timer := time.AfterFunc(stall, func() { cancel(fmt.Errorf("nothing arrived for %v (HF_HUB_DOWNLOAD_TIMEOUT)", stall)) })
	resp, err := c.http.Do(req)
	timer.Stop()
	if err != nil {
		defer cancel(nil)
		return nil, unreachable(c.failedHost(err), cmp.Or(context.Cause(ctx), withoutURL(err)))
	}
	resp.Body = &watchedBody{resp.Body, timer, stall, cancel}
	return resp, nil
}

// failedHost names the server at which a request failed, which after a redirect is not the endpoint.
func (c *client) failedHost(err error) string {
	if failed, ok := errors.AsType[*url.Error](err); ok {
		if u, err := url.Parse(failed.URL); err == nil && u.Host != "" && origin(u) != origin(c.endpoint) {
			return excerpt.Line(u.Host)
		}
	}
	return c.endpoint.Redacted()
}

// withoutURL drops the address from an error: after a redirect it holds a signature.
func withoutURL(err error) error {
	if u, ok := errors.AsType[*url.Error](err); ok {
		return u.Err
	}
	return err
}

// watchedBody runs the stall timer only while it waits for the server, so that
// a slow disk is not taken for a dead connection.
type watchedBody struct {
	io.ReadCloser
	timer  *time.Timer
	stall  time.Duration
	cancel context.CancelCauseFunc
}

func (b *watchedBody) Read(p []byte) (int, error) {
	b.timer.Reset(b.stall)
	n, err := b.ReadCloser.Read(p)
	b.timer.Stop()
	if err != nil && !errors.Is(err, io.EOF) {
		err = transient{error: fmt.Errorf("the download broke off: %w; run again to resume", err)}
	}
	return n, err
}

func (b *watchedBody) Close() error {
	defer b.cancel(nil)
	return b.ReadCloser.Close()
}

// metadata describes a file on the hub. The commit and etag are safe as file names.
type metadata struct {
	commit, etag string
	size         int64 // -1 if unknown
}

var etagPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^\w[\w+=-]{0,127}$`) })

// stat describes a file, or fails with errNotFound.
func (c *client) stat(ctx context.Context, revision, file string) (m metadata, err error) {
	err = c.retry(ctx, file, func() (bool, error) {
		m, err = c.head(ctx, revision, file)
		return false, err
	})
	return m, err
}

// probe is stat with one short try.
func (c *client) probe(ctx context.Context, revision, file string) (metadata, error) {
	ctx, cancel := context.WithTimeout(ctx, c.patience.probe)
	defer cancel()
	return c.head(ctx, revision, file)
}

func (c *client) head(ctx context.Context, revision, file string) (metadata, error) {
	resp, err := c.request(ctx, http.MethodHead, revision, file, "")
	if err != nil {
		return metadata{}, err
	}
	defer func() { _ = resp.Body.Close() }()
	if resp.StatusCode >= http.StatusBadRequest {
		return metadata{}, c.refusal(resp, revision)
	}
	h := resp.Header
	m := metadata{
		commit: h.Get("X-Repo-Commit"),
		etag:   strings.Trim(strings.TrimPrefix(cmp.Or(h.Get("X-Linked-Etag"), h.Get("Etag")), "W/"), `"`),
		size:   -1,
	}
	if size, err := strconv.ParseInt(h.Get("X-Linked-Size"), 10, 64); err == nil {
		m.size = size
	} else if resp.StatusCode == http.StatusOK {
		m.size = resp.ContentLength
	}
	if !commitPattern().MatchString(m.commit) || !etagPattern().MatchString(m.etag) {
		return metadata{}, fmt.Errorf("%s does not answer like a Hugging Face hub (commit %.80q, etag %.80q); check HF_ENDPOINT and any proxy",
			c.endpoint.Redacted(), m.commit, m.etag)
	}
	if commitPattern().MatchString(revision) && m.commit != revision {
		return metadata{}, fmt.Errorf("%s offered commit %s when asked for %s; run again, or check HF_ENDPOINT", c.endpoint.Redacted(), m.commit, revision)
	}
	return m, nil
}
