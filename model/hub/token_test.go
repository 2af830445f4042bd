package hub

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// wantToken has the hub expect a token on every request, and its store none. renew answers a request for a new token.
func (h *fakeHub) wantToken(token string, renew http.HandlerFunc) {
	h.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodPost {
			renew(w, r)
			return true
		}
		want := token
		if r.Host == h.store.Listener.Addr().String() {
			want = ""
		}
		if got := strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "); got != want {
			h.t.Errorf("%s got the token %q, want %q", r.URL.Path, got, want)
		}
		return false
	})
}

func TestTheTokenCanBeWithheld(t *testing.T) {
	h := newHub(t, tinyModel())
	logIn(t, -time.Hour)
	t.Setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
	t.Setenv("HF_TOKEN", secret)
	h.wantToken("", nil)
	h.wantModel(Options{}, tinyModel())

	h.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		refuse(w, http.StatusUnauthorized, "GatedRepo")
		return true
	})
	_, err := h.resolve(Options{Revision: "other"})
	wantError(t, err, "unset HF_HUB_DISABLE_IMPLICIT_TOKEN")
}

func TestTheTokenFollowsAMirrorOnlyToTheHub(t *testing.T) {
	real := publicHubs
	t.Cleanup(func() { publicHubs = real })
	for _, token := range []string{secret, ""} {
		h := newHub(t, tinyModel())
		mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			http.Redirect(w, r, h.hub.URL+r.URL.Path, http.StatusPermanentRedirect)
		}))
		t.Cleanup(mirror.Close)
		t.Setenv("HF_ENDPOINT", mirror.URL)
		t.Setenv("HF_TOKEN", secret)
		if publicHubs = nil; token != "" {
			publicHubs = []string{h.hub.URL}
		}
		h.wantToken(token, nil)
		h.wantModel(Options{}, tinyModel())
	}
}

// logIn leaves the files of `hf auth login`, with a token that has that long left.
func logIn(t *testing.T, left time.Duration) {
	stored := fmt.Sprintf("[my #1; laptop]\nhf_token = hf_other\n\n[oauth-me]\nhf_token = old\nrefresh_token = r1\nexpires_at = %d\n\n", time.Now().Add(left).Unix())
	must(t, os.WriteFile(storedTokensPath(), []byte(stored), 0o600))
	must(t, os.WriteFile(tokenPath(), []byte("old"), 0o600))
}

func TestAnExpiringTokenIsRenewedOnceAndStored(t *testing.T) {
	for _, profile := range []string{"", "me"} {
		h := newHub(t, tinyModel())
		logIn(t, time.Minute)
		t.Setenv("HF_PROFILE", profile)
		var renewals atomic.Int32
		h.wantToken("new", func(w http.ResponseWriter, r *http.Request) {
			if renewals.Add(1) > 1 || r.FormValue("grant_type") != "refresh_token" || r.FormValue("refresh_token") != "r1" || r.FormValue("client_id") == "" {
				t.Errorf("renewal %d: %v", renewals.Load(), r.Form)
			}
			_, _ = fmt.Fprint(w, renewal)
		})
		h.race()

		for path, parts := range map[string][]string{
			tokenPath():        {"new"},
			storedTokensPath(): {"[my #1; laptop] hf_token = hf_other", "[oauth-me] hf_token = new refresh_token = r2 expires_at = "},
		} {
			text, err := os.ReadFile(path)
			must(t, err)
			for _, part := range parts {
				if !strings.Contains(strings.Join(strings.Fields(string(text)), " "), part) {
					t.Errorf("%s lacks %q:\n%s", path, part, text)
				}
			}
			if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
				t.Errorf("%s is not private, or %v", path, err)
			}
		}
	}
}

const renewal = `{"access_token": "new", "refresh_token": "r2", "expires_in": 86400}`

// wantStored wants the keys of a login to have these values.
func wantStored(t *testing.T, name string, want map[string]string) {
	t.Helper()
	stored, err := readStoredTokens()
	must(t, err)
	for key, value := range want {
		if got := field(stored.Section(name), key); got != value {
			t.Errorf("%s has %s %q, want %q", name, key, got, value)
		}
	}
}

func TestARenewalLeavesOtherLoginsAlone(t *testing.T) {
	h := newHub(t, tinyModel())
	// The INI library takes the first section for the parent of the second.
	stored := "[oauth-me]\nhf_token = other\nexpires_at = 7\n[oauth-me.work]\nhf_token = old\nrefresh_token = r1\nexpires_at = 1\n"
	must(t, os.WriteFile(storedTokensPath(), []byte(stored), 0o600))
	t.Setenv("HF_PROFILE", "me.work")
	h.wantToken("new", func(w http.ResponseWriter, _ *http.Request) {
		// `hf auth login` takes no lock.
		if err := os.WriteFile(storedTokensPath(), []byte(stored+"[late]\nhf_token = hf_late\n"), 0o600); err != nil {
			t.Error(err)
		}
		_, _ = fmt.Fprint(w, renewal)
	})
	h.wantModel(Options{}, tinyModel())
	wantStored(t, "oauth-me", map[string]string{"hf_token": "other", "expires_at": "7"})
	wantStored(t, "oauth-me.work", map[string]string{"hf_token": "new", "refresh_token": "r2"})
	wantStored(t, "late", map[string]string{"hf_token": "hf_late"})
}

// Where locks do not cross hosts, a write of what was read could undo another host's renewal.
func TestARefusedRenewalWritesNothing(t *testing.T) {
	h := newHub(t, tinyModel())
	logIn(t, time.Minute)
	before, err := os.ReadFile(storedTokensPath())
	must(t, err)
	h.wantToken("old", func(w http.ResponseWriter, _ *http.Request) {
		http.Error(w, `{"error": "invalid_grant"}`, http.StatusBadRequest)
	})
	h.wantModel(Options{}, tinyModel())
	if after, err := os.ReadFile(storedTokensPath()); string(after) != string(before) {
		t.Errorf("the file became %q (%v)", after, err)
	}
}

// A container runs as root, and often mounts its user's HF_HOME.
func TestARenewalByRootLeavesTheFilesToTheirOwner(t *testing.T) {
	const user = 1234
	h := newHub(t, tinyModel())
	logIn(t, time.Minute)
	if err := errors.Join(os.Chown(tokenPath(), user, user), os.Chown(storedTokensPath(), user, user)); err != nil {
		t.Skip("needs root:", err)
	}
	h.wantToken("new", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, renewal) })
	h.wantModel(Options{}, tinyModel())
	for _, path := range []string{tokenPath(), storedTokensPath(), storedTokensPath() + ".lock"} {
		var st unix.Stat_t
		if err := unix.Stat(path, &st); err != nil || st.Uid != user {
			t.Errorf("%s belongs to %d (%v)", path, st.Uid, err)
		}
	}
}

func TestATokenThatCannotBeRenewedIsSentUntilItExpires(t *testing.T) {
	for left, token := range map[time.Duration]string{48 * time.Hour: "old", 30 * time.Minute: "old", -time.Minute: ""} {
		h := newHub(t, tinyModel())
		logIn(t, left)
		h.wantToken(token, func(w http.ResponseWriter, _ *http.Request) {
			http.Error(w, `{"error": "invalid_grant"}`, http.StatusBadRequest)
		})
		h.wantModel(Options{}, tinyModel())
		if warned := strings.Contains(h.log.String(), "invalid_grant"); warned != (left < renewMargin) {
			t.Errorf("with %v left, the log is %s", left, &h.log)
		}
	}
}

func TestARefreshTokenIsNotRedirectedOffTheHub(t *testing.T) {
	h := newHub(t, tinyModel())
	logIn(t, -time.Minute)
	h.wantToken("", func(w http.ResponseWriter, r *http.Request) {
		if r.Host == h.store.Listener.Addr().String() {
			t.Error("the store got the refresh token")
		}
		http.Redirect(w, r, h.store.URL+r.URL.Path, http.StatusTemporaryRedirect)
	})
	h.wantModel(Options{}, tinyModel())
}
