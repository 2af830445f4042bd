package hub

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"time"

	"lockstep/internal/excerpt"
	"lockstep/internal/retry"
)

const (
	maxAttempts = 5 // in a row that gain nothing
	// maxWait is the longest that a server may ask for. The hub counts requests in windows of five minutes.
	maxWait = 10 * time.Minute
)

// errNotServed is a 404 for a file that is known to exist.
var errNotServed = transient{error: errors.New("the hub lists the file but does not serve it; try again later")}

// transient marks a failure that another attempt may not meet.
type transient struct {
	error
	wait time.Duration // that the server asked for
}

func (t transient) Unwrap() error { return t.error }

// retry calls attempt until it succeeds or fails for good. An attempt that
// gained something starts the count again, so a bad link still gets a large
// file through.
func (c *client) retry(ctx context.Context, file string, attempt func() (gained bool, err error)) error {
	pauses := retry.Pauses(c.patience.backoff, maxWait)
	pauses.RandomizationFactor = 0 // the log tells a person how long
	for failures := 1; ; failures++ {
		gained, err := attempt()
		if err != nil && ctx.Err() != nil {
			return ctx.Err()
		}
		if gained {
			failures = 1
			pauses.Reset()
		}
		t, ok := errors.AsType[transient](err)
		if !ok || failures == maxAttempts {
			return err
		}
		if t.wait > maxWait {
			return fmt.Errorf("%w, in %v", err, t.wait)
		}
		wait := max(t.wait, pauses.NextBackOff())
		c.log.Warn("retrying a request to the hub", "file", file, "in", wait, "error", err)
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(wait):
		}
	}
}

// unreachable explains a request that got no response from a host.
func unreachable(host string, err error) error {
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return fmt.Errorf("cannot trust %s: %w; behind a proxy, set SSL_CERT_FILE to its certificate", host, err)
	}
	return transient{error: fmt.Errorf("cannot reach %s: %w; check the network and HTTPS_PROXY, or fill the cache from a host that can", host, err)}
}

// refusal explains a response with an unwanted status.
func (c *client) refusal(resp *http.Response, revision string) error {
	status, code, hub := resp.StatusCode, resp.Header.Get("X-Error-Code"), c.endpoint.Redacted()
	said := strings.TrimSpace(resp.Status + " " + resp.Header.Get("X-Error-Message"))
	access := "set HF_TOKEN or run `hf auth login`"
	if token := c.token(resp.Request.Context()); token != "" {
		said = strings.ReplaceAll(said, token, "[token]")
		access = "check that your token (HF_TOKEN, or `hf auth login`) is valid and may read it"
	} else if tokenWithheld() {
		access = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token from being sent"
	}
	said = excerpt.Line(fmt.Sprintf("%.300s", said))
	switch {
	case status == http.StatusTooManyRequests, status == http.StatusRequestTimeout, status >= http.StatusInternalServerError:
		return transient{fmt.Errorf("%s answered %s; try again later", hub, said), askedWait(resp)}
	case code == "GatedRepo":
		return fmt.Errorf("it is gated; request access at %s/%s, then %s", hub, c.model, access)
	case code == "RevisionNotFound":
		return fmt.Errorf("%s has no revision %s of it; name one of its branches, tags or commits", hub, revision)
	case code == "EntryNotFound" && resp.Header.Get("X-Repo-Commit") == revision:
		return errAbsent
	case code != "RepoNotFound" && status == http.StatusNotFound:
		return errNotFound
	case code != "RepoNotFound" && !c.isHub(resp.Request.URL):
		// A signed address may have expired, and the next attempt gets a new one.
		return transient{error: fmt.Errorf("%s sent the download to %s, which answered %s; check that no firewall or proxy blocks that host",
			hub, excerpt.Line(resp.Request.URL.Host), said)}
	case code == "RepoNotFound", status == http.StatusUnauthorized:
		// The hub answers alike for a private model and for one that does not exist.
		return fmt.Errorf("it is not a folder, and on %s it is missing or private (%s); check the spelling, and if it is private, %s", hub, said, access)
	case status == http.StatusForbidden:
		return fmt.Errorf("%s refuses access to it (%s); check that no proxy or mirror blocks it, and %s", hub, said, access)
	}
	return fmt.Errorf("%s answered %s; check HF_ENDPOINT and any proxy", hub, said)
}

// spentLimit matches a limit in the RateLimit header that has no requests left, and the seconds until it has.
var spentLimit = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})`) })

// askedWait is how long a response says to wait before the next request, or 0.
func askedWait(resp *http.Response) time.Duration {
	if match := spentLimit().FindStringSubmatch(strings.Join(resp.Header.Values("RateLimit"), ",")); match != nil {
		seconds, _ := strconv.Atoi(match[1])
		return time.Duration(seconds+1) * time.Second // the hub rounds down
	}
	after := resp.Header.Get("Retry-After")
	if date, err := http.ParseTime(after); err == nil {
		return time.Until(date)
	}
	seconds, _ := strconv.ParseInt(after, 10, 32)
	return time.Duration(seconds) * time.Second
}
