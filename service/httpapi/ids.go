package httpapi

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"net/http"
	"strings"

	"lockstep/internal/excerpt"
)

// isName reports whether text could be an id or a handler's name. The database is asked for no others.
func isName(text string) bool {
	return text != "" && len(text) <= 200 && !strings.ContainsFunc(text, func(c rune) bool { return c <= ' ' || c > '~' })
}

func checkID(kind, id string) error {
	if !isName(id) {
		return refuse(http.StatusNotFound, "not_found", "", "there is no %s %s", kind, excerpt.Quote(id))
	}
	return nil
}

const keyHeader = "Idempotency-Key"

func keyTaken(id, kind string) error {
	return refuse(http.StatusConflict, "conflict", "", "that %s belongs to %s, which is a different %s; use a new key for a new %[3]s", keyHeader, id, kind)
}

// keyedID is the same for all requests with one idempotency key, and empty without one. It is stored, so it must never change.
func keyedID(r *http.Request, prefix string) string {
	if key := r.Header.Get(keyHeader); key != "" {
		return hashedID(prefix, key)
	}
	return ""
}

func randomID(prefix string) string { return hashedID(prefix, rand.Text()) }

func hashedID(prefix, key string) string {
	sum := sha256.Sum256([]byte(prefix + key))
	return prefix + hex.EncodeToString(sum[:16])
}
