package hub

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
)

// cancelOnWrite is a log that ends the wait which it is told of.
type cancelOnWrite struct {
	strings.Builder
	cancel func()
}

func (c *cancelOnWrite) Write(p []byte) (int, error) {
	c.cancel()
	return c.Builder.Write(p)
}

func TestTheWaitThatTheHubAsksForIsKept(t *testing.T) {
	for _, c := range []struct{ header, value, wait string }{
		{"RateLimit", `"resolvers";r=0;t=25`, "in=26s"},
		{"RateLimit", `"api"; r=9; t=5, "resolvers"; r=0; t=299`, "in=5m0s"},
		{"RateLimit", `"resolvers";r=10;t=25`, "in=20s"},
		{"Retry-After", "120", "in=2m0s"},
	} {
		h := newHub(t, tinyModel())
		h.patience.backoff = 20 * time.Second
		h.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
			w.Header().Set(c.header, c.value)
			w.WriteHeader(http.StatusTooManyRequests)
			return true
		})
		ctx, cancel := context.WithCancel(t.Context())
		log := &cancelOnWrite{cancel: cancel}
		_, err := resolve(ctx, model, Options{Log: hclog.New(&hclog.LoggerOptions{Output: log})}, h.patience)
		if !errors.Is(err, context.Canceled) || !strings.Contains(log.String(), c.wait) {
			t.Errorf("%+v: got %v, and the log %s", c, err, log)
		}
	}
}

func TestAnEndlessWaitIsRefused(t *testing.T) {
	h := newHub(t, tinyModel())
	h.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("Retry-After", "86400")
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	h.wantError("429", "try again later, in 24h")
}

func TestTheStoresRefusalIsRetriedAndNamed(t *testing.T) {
	h := newHub(t, tinyModel())
	var calls atomic.Int32
	h.onContent(weights, func(w http.ResponseWriter, _ *http.Request) bool {
		if calls.Add(1) > maxAttempts+1 {
			return false
		}
		w.WriteHeader(http.StatusForbidden)
		return true
	})
	_, err := h.resolve(Options{})
	if wantError(t, err, h.store.Listener.Addr().String(), "403", "firewall"); err != nil && strings.Contains(err.Error(), "spelling") {
		t.Error(err)
	}
	h.wantModel(Options{}, tinyModel())
}

func TestTheHubsTextIsEscaped(t *testing.T) {
	h := newHub(t, tinyModel())
	h.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("X-Error-Message", "\u009b2J")
		w.WriteHeader(http.StatusTeapot)
		return true
	})
	h.wantError(`\u009b2J`)
}
