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
	// A renewal that was given up halfway would lose the login.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.patience.renewal)
	defer cancel()
	lock := flock.New(storedTokensPath()+".lock", flock.SetFlag(os.O_CREATE|os.O_RDWR))
	defer func() { _ = lock.Close() }()
	if _, err := lock.TryLockContext(ctx, 50*time.Millisecond); err != nil {
		return fmt.Errorf("lock %s: %w", lock.Path(), err)
	}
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
	if err := saveStoredTokens(stored); err != nil {
		return err
	}
	if err := c.exchange(ctx, section); err != nil {
		return err
	}
	l.take(section)
	if err := saveStoredTokens(stored); err != nil {
		return err
	}
	if active, err := readTokenFile(); active != old {
		return err
	}
	return writeSecret(tokenPath(), []byte(l.token))
}

// exchange asks the hub for a new token, and puts the answer in the login's section.
func (c *client) exchange(ctx context.Context, s *ini.Section) error {
	refresh := field(s, "refresh_token")
	if refresh == "" {
		return errors.New("it came with no refresh token")
	}
	form := url.Values{
		"grant_type": {"refresh_token"}, "refresh_token": {refresh},
		"client_id": {cmp.Or(os.Getenv("HF_DEVICE_CODE_OAUTH_CLIENT_ID"), loginClient)},
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, c.endpoint.String()+"/oauth/token", strings.NewReader(form.Encode()))
	if err != nil {
		return withoutURL(err)
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := c.http.Do(req)
	if err != nil {
		return withoutURL(err)
	}
	defer func() { _ = resp.Body.Close() }()
	var answer struct {
		Token   string `json:"access_token"`
		Refresh string `json:"refresh_token"`
		Seconds int64  `json:"expires_in"`
		Error   string `json:"error"`
	}
	err = json.NewDecoder(io.LimitReader(resp.Body, 1<<20)).Decode(&answer)
	if tokens := answer.Token + answer.Refresh; err != nil || answer.Token == "" || excerpt.Line(tokens) != tokens {
		return fmt.Errorf("%s answered %d %s", c.endpoint.Redacted(), resp.StatusCode, excerpt.Quote(answer.Error))
	}
	s.Key("hf_token").SetValue(answer.Token)
	s.Key("refresh_token").SetValue(cmp.Or(answer.Refresh, refresh))
	s.DeleteKey("expires_at")
	if answer.Seconds > 0 {
		s.Key("expires_at").SetValue(strconv.FormatInt(time.Now().Unix()+answer.Seconds, 10))
	}
	return nil
}

func saveStoredTokens(stored *ini.File) error {
	var text bytes.Buffer
	if _, err := stored.WriteTo(&text); err != nil {
		return err
	}
	return writeSecret(storedTokensPath(), text.Bytes())
}

// writeSecret atomically replaces the file that path leads to with one that only its owner can read.
func writeSecret(path string, text []byte) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	temp, err := os.CreateTemp(filepath.Dir(path), ".lockstep-*")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(temp.Name()) }()
	_, err = temp.Write(text)
	if err := errors.Join(err, temp.Sync(), temp.Close()); err != nil {
		return err
	}
	return os.Rename(temp.Name(), path)
}
