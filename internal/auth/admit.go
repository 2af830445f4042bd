package auth

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"net/http"
	"net/netip"
	"strings"
)

// Admit checks that the sender of an HTTP request holds the token or an API key. An error is for the sender to read.
// No HTTP call acts as a worker or commands one: those come through Workers.
func (l *Listener) Admit(r *http.Request) error {
	if err := l.checkSender(r); err != nil {
		return err
	}
	if c, ok := r.Context().Value(connKey{}).(*conn); ok {
		context.AfterFunc(r.Context(), c.use())
	}
	return nil
}

// onThisHost reports whether a request came through a Unix socket or from a loopback address.
func (l *Listener) onThisHost(r *http.Request) bool {
	peer, _ := netip.ParseAddrPort(r.RemoteAddr)
	return l.Addr().Network() == "unix" || peer.Addr().IsLoopback()
}

func (l *Listener) checkSender(r *http.Request) error {
	if r.TLS != nil && l.key.verify(*r.TLS) == nil {
		return nil
	}
	if r.TLS == nil && !l.options.AllowPlain && !l.onThisHost(r) {
		return errors.New("this server takes no plain HTTP from other hosts; use https://")
	}
	scheme, secret, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if secret = strings.TrimSpace(secret); !strings.EqualFold(scheme, "Bearer") || secret == "" {
		return errors.New("no key was given; send the header Authorization: Bearer KEY, with the server's --api-key or its token")
	}
	if same(secret, string(l.options.Token)) {
		return nil
	}
	for _, key := range l.options.APIKeys {
		if same(secret, key) {
			return nil
		}
	}
	return errors.New("the key is wrong; use the server's --api-key or its token")
}

// same takes a time that tells nothing of either secret.
func same(a, b string) bool {
	x, y := sha256.Sum256([]byte(a)), sha256.Sum256([]byte(b))
	return subtle.ConstantTimeCompare(x[:], y[:]) == 1
}

func (o ListenOptions) checkSecrets() error {
	if len(o.Token) == 0 {
		return errors.New("a server needs a token")
	}
	for _, key := range o.APIKeys {
		if key == "" || key != strings.TrimSpace(key) {
			return errors.New("an API key is empty, or starts or ends with a space")
		}
		if key == string(o.Token) {
			return errors.New("an API key equals the token, so its holders could act as workers; choose another")
		}
	}
	return nil
}
