package hub

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"gopkg.in/ini.v1"

	"lockstep/internal/excerpt"
)

const (
	// A token from a login in the browser is renewed when it has less than renewMargin left, and at most once in renewInterval.
	renewMargin   = time.Hour
	renewInterval = 5 * time.Minute

	// loginClient is the public OAuth client of `hf auth login`, to which such tokens are issued.
	loginClient = "26be6b09-91c5-47da-9861-d2d2bb7a7e36"
)

// login is the user's token, found where huggingface_hub finds it.
type login struct {
	mu      sync.Mutex
	token   string    // empty if there is none
	name    string    // its section in stored_tokens, if it expires
	expires time.Time // zero if it does not
	tried   time.Time // when a renewal last was

	unmatched bool // the token is the file's, and none of stored_tokens
}

func tokenWithheld() bool { return isTrue(os.Getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")) }

func tokenPath() string { return cmp.Or(envPath("HF_TOKEN_PATH"), under(homeFolder(), "token")) }

// storedTokensPath is an INI file with a section for each login: hf_token, and if that expires, expires_at and refresh_token.
func storedTokensPath() string { return filepath.Join(filepath.Dir(tokenPath()), "stored_tokens") }

func readStoredTokens() (*ini.File, error) {
	file, err := ini.LoadSources(ini.LoadOptions{Loose: true, IgnoreInlineComment: true, PreserveSurroundedQuote: true}, storedTokensPath())
	if err != nil {
		return nil, fmt.Errorf("%s is unreadable or damaged", storedTokensPath()) // the parser's error would quote a token
	}
	return file, nil
}

// field is a key's value, or empty. Section.Key would add a key that is missing.
func field(s *ini.Section, key string) string { return s.KeysHash()[key] }

func readTokenFile() (string, error) {
	text, err := os.ReadFile(tokenPath())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", fmt.Errorf("read the Hugging Face token: %w", err)
	}
	return strings.TrimSpace(string(text)), nil
}

// find leaves l without a token if it fails.
func (l *login) find() (err error) {
	if tokenWithheld() {
		return nil
	}
	if profile := os.Getenv("HF_PROFILE"); profile != "" {
		stored, err := readStoredTokens()
		if err != nil {
			return err
		}
		if l.take(stored.Section("oauth-" + profile)); l.token == "" {
			return fmt.Errorf("HF_PROFILE names %s, which is not in %s", excerpt.Quote(profile), storedTokensPath())
		}
		return nil
	}
	if l.token = strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))); l.token != "" {
		return nil
	}
	if l.token, err = readTokenFile(); l.token == "" {
		return err
	}
	if stored, err := readStoredTokens(); err == nil {
		sections := stored.Sections()
		if i := slices.IndexFunc(sections, func(s *ini.Section) bool { return field(s, "hf_token") == l.token }); i >= 0 {
			l.take(sections[i])
		} else {
			l.unmatched = true
		}
	}
	return nil
}

func (l *login) take(s *ini.Section) {
	l.token, l.name, l.expires = field(s, "hf_token"), s.Name(), time.Time{}
	if seconds, err := strconv.ParseInt(field(s, "expires_at"), 10, 64); err == nil {
		l.expires = time.Unix(seconds, 0)
	}
}

func (l *login) expiresWithin(d time.Duration) bool {
	return !l.expires.IsZero() && time.Until(l.expires) < d
}

// token returns the token to send now, which is empty if there is none or it has expired.
func (c *client) token(ctx context.Context) string {
	l := &c.login
	l.mu.Lock()
	defer l.mu.Unlock()
	// A renewal replaces the two files one after the other, and this process may have read between them.
	if _, err := os.Stat(storedTokensPath() + ".lock"); err == nil && l.unmatched {
		if unlock, err := c.lockStoredTokens(ctx); err == nil {
			_ = l.find() // which worked a moment ago
			unlock()
		}
	}
	l.unmatched = false
	if l.expiresWithin(renewMargin) && time.Since(l.tried) > renewInterval {
		l.tried = time.Now()
		if err := c.renew(ctx); err != nil {
			c.log.Warn("cannot renew the Hugging Face token; for a private or gated model, run `hf auth login`",
				"expiry", l.expires.Format(time.DateTime), "error", err)
		}
	}
	if l.expiresWithin(0) {
		return "" // the hub would refuse even a public model
	}
	return l.token
}

// renew exchanges the login's refresh token for a new token. The hub may retire the old refresh
// token, so the answer is stored where Python will find it, under the lock that Python takes.
func (c *client) renew(ctx context.Context) error {
	unlock, err := c.lockStoredTokens(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	stored, err := readStoredTokens()
	if err != nil {
		return err
	}
	l := &c.login
	old, section := l.token, stored.Section(l.name)
	if l.take(section); l.token != old {
		return nil // another process has renewed it, or logged out
	}
	// This shows that the answer can be stored, before the old token is spent.
	trial, err := draftSecret(storedTokensPath(), []byte("\n"))
	if err != nil {
		return err
	}
	trial.Discard()
	renewed, err := c.exchange(ctx, field(section, "refresh_token"))
	if err != nil {
		return err
	}
	// `hf auth login` takes no lock, and may have added a login meanwhile.
	if latest, err := readStoredTokens(); err == nil {
		stored, section = latest, latest.Section(l.name)
	}
	renewed.put(section)
	l.take(section)
	if err := saveStoredTokens(stored); err != nil {
		return err
	}
	if active, err := readTokenFile(); active != old {
		return err
	}
	return writeSecret(tokenPath(), []byte(l.token))
}

func (c *client) lockStoredTokens(ctx context.Context) (unlock func(), err error) {
	ctx, cancel := context.WithTimeout(ctx, c.patience.renewal)
	defer cancel()
	lock := flock.New(storedTokensPath()+".lock", flock.SetFlag(os.O_CREATE|os.O_RDWR))
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		return nil, fmt.Errorf("lock %s: %w", lock.Path(), err)
	}
	_ = copyOwner(storedTokensPath(), lock.Path()) // so that the owner can lock it later
	return func() { _ = lock.Close() }, nil
}

// grant is the hub's answer to a request for a new token.
type grant struct {
	Token   string `json:"access_token"`
	Refresh string `json:"refresh_token"`
	Seconds int64  `json:"expires_in"`
	Error   string `json:"error"`
}

// put writes g in a login's section. Section.Key would not do: for a key that "a.b" lacks, it gives that of "a".
func (g grant) put(s *ini.Section) {
	set := func(key, value string) { _, _ = s.NewKey(key, value) } // only an empty key fails
	set("hf_token", g.Token)
	set("refresh_token", g.Refresh)
	s.DeleteKey("expires_at")
	if g.Seconds > 0 {
		set("expires_at", strconv.FormatInt(time.Now().Unix()+g.Seconds, 10))
	}
}

// exchange asks the hub for a new token.
func (c *client) exchange(ctx context.Context, refresh string) (grant, error) {
	if refresh == "" {
		return grant{}, errors.New("it came with no refresh token")
	}
	// An exchange that was given up halfway would lose the login.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.patience.renewal)
	defer cancel()
	form := url.Values{
		"grant_type": {"refresh_token"}, "refresh_token": {refresh},
		"client_id": {cmp.Or(os.Getenv("HF_DEVICE_CODE_OAUTH_CLIENT_ID"), loginClient)},
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.endpoint.String()+"/oauth/token", strings.NewReader(form.Encode()))
	if err != nil {
		return grant{}, withoutURL(err)
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := c.http.Do(req)
	if err != nil {
		return grant{}, withoutURL(err)
	}
	defer func() { _ = resp.Body.Close() }()
	var g grant
	err = json.NewDecoder(io.LimitReader(resp.Body, 1<<20)).Decode(&g)
	if tokens := g.Token + g.Refresh; err != nil || g.Token == "" || excerpt.Line(tokens) != tokens {
		return grant{}, fmt.Errorf("%s answered %d %s", c.endpoint.Redacted(), resp.StatusCode, excerpt.Quote(g.Error))
	}
	g.Refresh = cmp.Or(g.Refresh, refresh)
	return g, nil
}

func saveStoredTokens(stored *ini.File) error {
	var text bytes.Buffer
	if _, err := stored.WriteTo(&text); err != nil {
		return err
	}
	return writeSecret(storedTokensPath(), text.Bytes())
}
