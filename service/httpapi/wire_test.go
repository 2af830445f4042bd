package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
)

// Whatever is taken is one whole object, so that it cannot reach outside its place in a payload.
func FuzzReadJSON(f *testing.F) {
	for _, seed := range []string{`{"handler":"h","tasks":[{"params":{"a":1},"inputs":{"b":"c"}}]}`, `{"tasks":[1]}`, `{"priority":1e99}`, `{},"url":{}`, "\xff\xfe{\x00}\x00"} {
		f.Add([]byte(seed))
	}
	a := withRoomFor(1)
	f.Fuzz(func(t *testing.T, body []byte) {
		request := func() *http.Request {
			r, end := withEnd(httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/", bytes.NewReader(body)))
			t.Cleanup(end)
			return r
		}
		_, err := a.readSubmission(request())
		if e, ok := errors.AsType[*Error](err); err != nil && (!ok || e.Status != http.StatusBadRequest) {
			t.Fatal(err)
		}
		text, _ := a.readBody(request(), MaxBodyBytes)
		var object map[string]json.RawMessage
		if decode(text, &struct{}{}) == nil && (json.Unmarshal(text, &object) != nil || object == nil) {
			t.Fatalf("%q was taken", text)
		}
	})
}
