package server

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lockstep/internal/auth"
	"lockstep/service/client"
	"lockstep/service/httpapi"
	"lockstep/service/pipeline"
	"lockstep/source/feed"
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

func TestEveryCallButHealthNeedsAKey(t *testing.T) {
	s := newSite(t, nil)
	for _, line := range []string{
		"POST " + chat, "POST " + complete, "POST /v1/embeddings", "GET /v1/models", "GET /v1/models/m", "GET /v1/status", "GET /elsewhere",
		"POST /v1/files", "GET /v1/files", "GET /v1/files/f", "DELETE /v1/files/f", "GET /v1/files/f/content", "PUT /v1/files",
		"POST /v1/batches", "GET /v1/batches", "GET /v1/batches/b", "POST /v1/batches/b/cancel",
		"POST /v1/tasks", "GET /v1/tasks", "POST /v1/tasks/wait", "GET /v1/tasks/1", "POST /v1/tasks/1/cancel", "POST /v1/tasks/1/resume", "GET /v1/tasks/1/files/f",
	} {
		for _, header := range []string{"", "Bearer " + apiKey[1:]} {
			s.refused(s.call(line, "", "Authorization", header), 401, "invalid_api_key")
		}
	}
	s.ok("GET /healthz", "", "Authorization", "")
	s.ok("GET /health", "", "Authorization", "")
	s.ok("GET /readyz", "", "Authorization", "")
	expect(t, s.ok("GET /v1/models", "", "Authorization", "Bearer "+token).get("data.#.id"), `["m","org/other"]`)
	expect(t, s.ok("GET /v1/models/org/other", "").get("id"), "org/other")

	// An API key is not the token.
	s.join(feed.Profile{Model: "m"})
	if _, err := worker.Order(s.ctx, s.address, []byte(apiKey), "", false); err == nil {
		t.Error("an API key drained the workers")
	}
	expect(t, s.ok("GET /v1/status", "").get("workers.#.state"), `["idle"]`)
	stranger, err := client.New(s.address, []byte(apiKey))
	fixture.Must(t, err)
	if _, err := stranger.Status(s.ctx); err == nil || !strings.Contains(err.Error(), auth.ErrToken.Error()) {
		t.Errorf("a client with another token: %v", err)
	}
}

func TestRefusals(t *testing.T) {
	s := newSite(t, nil)
	file, taskFile := s.upload(lines(1)), s.post("purpose", "task", "file", "x").get("id")
	batch := func(file, more string) string {
		return fmt.Sprintf(`{"input_file_id":%q,"endpoint":%q%s}`, file, chat, more)
	}
	for _, c := range []struct {
		line, body  string
		status      int
		code, param string
	}{
		{"GET /v2", "", 404, "unknown_url", ""},
		{"GET " + chat, "", 405, "method_not_allowed", ""},
		{"POST " + chat, "", 400, "invalid_json", ""},
		{"POST " + chat, "null", 400, "invalid_json", ""},
		{"POST " + chat, `{"model":"m"},"url":"/v1/embeddings","x":{}`, 400, "invalid_json", ""},
		{"POST " + chat, opening + `"model":"m","model":"org/other"}`, 400, "invalid_json", ""},
		{"POST " + chat, "{\"user\":\"\xff\"}", 400, "invalid_json", ""},
		{"POST " + chat, `{"stream":"yes"}`, 400, "invalid_request", "stream"},
		{"POST " + chat, opening + `"model":"gpt-4"}`, 404, "model_not_found", "model"},
		{"POST " + chat, "\ufeff" + hello, 503, "no_worker", "model"},
		{"POST " + chat, opening + `"temperature":-1}`, 400, "invalid_request", "temperature"},
		{"POST " + complete, `{"prompt":["a"` + strings.Repeat(`,"a"`, 100_000) + "]}", 400, "invalid_request", "prompt"},
		{"GET /v1/tasks?order=asc", "", 400, "invalid_request", "order"},
		{"POST /v1/tasks/wait", `{"ids":[1` + strings.Repeat(",1", 1<<19) + "]}", 413, "request_too_large", ""},
		{"GET /v1/models/gpt-4", "", 404, "model_not_found", "model"},
		{"POST /v1/files", "{}", 400, "invalid_request", ""},
		{"GET /v1/files/%00", "", 404, "not_found", ""},
		{"GET /v1/files/..%2Fstate/content", "", 404, "not_found", ""},
		{"DELETE /v1/files/file-0", "", 404, "not_found", ""},
		{"GET /v1/files?limit=0", "", 400, "invalid_request", "limit"},
		{"GET /v1/files?order=up", "", 400, "invalid_request", "order"},
		{"GET /v1/batches?after=%ff", "", 400, "invalid_request", "after"},
		{"POST /v1/batches", "{}", 400, "invalid_request", "input_file_id"},
		{"POST /v1/batches", batch("file-0", ""), 404, "not_found", ""},
		{"POST /v1/batches", batch(taskFile, ""), 400, "invalid_request", "input_file_id"},
		{"POST /v1/batches", batch(file, `,"completion_window":"1h"`), 400, "invalid_request", "completion_window"},
		{"POST /v1/batches", batch(file, `,"priority":1000`), 400, "invalid_request", "priority"},
		{"POST /v1/batches", batch(file, `,"metadata":{"a":1}`), 400, "invalid_request", "metadata.a"},
		{"POST /v1/batches", batch(file, `,"output_expires_after":{}`), 400, "unsupported_parameter", "output_expires_after"},
		{"POST /v1/batches", `{"input_file_id":"f","endpoint":"/v1/responses"}`, 400, "invalid_request", "endpoint"},
		{"POST /v1/batches/b/cancel", "", 404, "not_found", ""},
		{"POST /v1/tasks", "{}", 400, "invalid_request", "pipeline"},
		{"POST /v1/tasks", `{"pipeline":"p"}`, 404, "not_found", "pipeline"},
		{"POST /v1/tasks", `{"handler":"python x.py"}`, 400, "invalid_request", "handler"},
		{"POST /v1/tasks", `{"handler":"h","command":"x"}`, 400, "unsupported_parameter", "command"},
		{"POST /v1/tasks", `{"handler":"h","params":[]}`, 400, "invalid_request", ""},
		{"POST /v1/tasks", `{"handler":"h","priority":1000}`, 400, "invalid_request", "priority"},
		{"POST /v1/tasks", `{"handler":"h","tasks":[]}`, 400, "invalid_request", "tasks"},
		{"POST /v1/tasks", `{"handler":"h","params":{},"tasks":[{}]}`, 400, "invalid_request", "tasks"},
		{"POST /v1/tasks", `{"handler":"h","tasks":[{}` + strings.Repeat(",{}", httpapi.MaxTasks) + "]}", 413, "request_too_large", "tasks"},
		{"POST /v1/tasks/wait", `{"ids":[7]}`, 404, "not_found", ""},
		{"GET /v1/tasks/7?wait=9", "", 404, "not_found", ""},
		{"GET /v1/tasks/seven", "", 404, "not_found", ""},
		{"GET /v1/tasks?status=odd", "", 400, "invalid_request", ""},
	} {
		r := s.call(c.line, c.body)
		if s.refused(r, c.status, c.code); r.get("error.param") != c.param {
			t.Errorf("%s %.80s: %s, want the param %q", c.line, c.body, r.body, c.param)
		}
	}
	expect(t, s.ok("GET /v1/tasks", "").get("data"), "[]")
	expect(t, s.ok("GET /v1/batches", "").get("data"), "[]")
}

// open sends the start of a request.
func (s *site) open(format string, args ...any) net.Conn {
	conn, err := net.Dial("tcp", s.address)
	fixture.Must(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	fixture.Must(s.t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = fmt.Fprintf(conn, format, args...)
	fixture.Must(s.t, err)
	return conn
}

const postHead = "POST %s HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer %s\r\nContent-Type: multipart/form-data; boundary=b\r\nContent-Length: %d\r\n\r\n"

func TestLimits(t *testing.T) {
	state := t.TempDir()
	s := newSite(t, func(o *Options) { o.State, o.MaxFileBytes, o.MaxQueued = state, 1000, 3 })
	for path, size := range map[string]int{chat: httpapi.MaxBodyBytes + 1, "/v1/files": 1 << 30} { // refused before they are sent
		response, err := http.ReadResponse(bufio.NewReader(s.open(postHead, path, apiKey, size)), nil)
		fixture.Must(t, err)
		expect(t, response.StatusCode, 413)
	}
	s.refused(s.post("purpose", "batch", "file", strings.Repeat("x", 1001)), 413, "file_too_large")
	s.refused(s.post("file", "x", "purpose", "fine-tune"), 400, "invalid_request")
	s.refused(s.post("expires_after[seconds]", "3600", "purpose", "batch", "file", "x"), 400, "unsupported_parameter")
	s.refused(s.post("file", "x"), 400, "invalid_request")
	s.refused(s.post("purpose", "batch"), 400, "invalid_request")
	s.refused(s.post("file", "x", "purpose", "batch", "file", "y"), 400, "unsupported_parameter")
	body, contentType := form("f", "purpose", "batch", "file", strings.Repeat("x", 200))
	for cut := 0; cut < len(body)-len("--\r\n"); cut += 7 {
		s.refused(s.call("POST /v1/files", body[:cut], "Content-Type", contentType), 400, "invalid_request")
	}
	if left, _ := os.ReadDir(filepath.Join(state, "data", "files")); len(left) > 0 {
		t.Errorf("refused uploads left %v", left)
	}
	s.upload(strings.Repeat("x", 1000))

	s.ok("POST /v1/tasks", `{"handler":"h","tasks":[{},{}]}`)
	full := s.call("POST /v1/tasks", `{"handler":"h","tasks":[{},{}]}`)
	s.refused(full, 429, "queue_full")
	expect(t, full.header.Get("Retry-After"), "1")
	expect(t, s.ok("POST /v1/tasks", `{"handler":"h"}`).get("ids"), "[3]")
}

func TestRequestsInProgressAreBounded(t *testing.T) {
	s := newSite(t, func(o *Options) { o.MaxRequests = 1 })
	w := s.join(feed.Profile{Model: "m"})
	first := sendAside(s.request("POST "+chat, strings.NewReader(hello)))
	held := s.fetch(w, 1)[0]
	s.refused(s.call("GET /v1/models", ""), 429, "too_many_requests")
	s.ok("GET /healthz", "")
	s.answer(w, held, nil)
	expect(t, (<-first).status, 200)
}

func TestBodiesInProgressAreBounded(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newSite(t, func(o *Options) { o.MaxRequests = 8 })
	w := s.join(feed.Profile{Model: "m"})
	first := sendAside(s.request("POST "+chat, strings.NewReader(hello+strings.Repeat(" ", httpapi.MaxBodyBytes-1000))))
	held := s.fetch(w, 1)[0]
	large := `{"handler":"h"}` + strings.Repeat(" ", 4<<20)
	s.refused(s.call("POST /v1/tasks", large), 429, "too_many_requests")
	s.ok("POST /v1/tasks", `{"handler":"h"}`+strings.Repeat(" ", 60_000)) // a small one needs no share
	s.upload(large)
	s.answer(w, held, nil)
	expect(t, (<-first).status, 200)
	s.eventually("there is room again", func() bool { return s.call("POST /v1/tasks", large).status == 200 })

	// Slow clients hold only what they have sent.
	for range 3 {
		s.open(postHead+"{", chat, apiKey, httpapi.MaxBodyBytes)
	}
	s.eventually("all the room is back", func() bool {
		return s.call("POST /v1/tasks", "["+strings.Repeat(" ", httpapi.MaxBodyBytes-1)).status == 400
	})
}

func TestAnswersToSlowReadersAreBounded(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newSite(t, func(o *Options) { o.MaxRequests = 8 })
	s.ok("POST /v1/tasks", `{"handler":"h","tasks":[{"params":{"text":"`+strings.Repeat("x", 2<<20)+`"}},{}]}`)
	slow, err := http.DefaultClient.Do(s.request("POST /v1/tasks/wait", strings.NewReader(`{"ids":[1`+strings.Repeat(",1", 23)+"]}")))
	fixture.Must(t, err)
	expect(t, slow.StatusCode, 200) // and it is more than sockets hold
	s.refused(s.call("GET /v1/tasks/1", ""), 429, "too_many_requests")
	s.ok("GET /v1/tasks/2", "")
	w := s.join(feed.Profile{Model: "m"})
	answerOf := func(size int) reply { // the worker answers with the request
		replied := sendAside(s.request("POST "+chat, strings.NewReader(opening+`"user":"`+strings.Repeat("x", size)+`"}`)))
		s.answer(w, s.fetch(w, 1)[0], nil)
		return <-replied
	}
	s.refused(answerOf(2<<20), 429, "too_many_requests")
	expect(t, answerOf(500_000).status, 200)
	slow.Body.Close()
	s.eventually("there is room again", func() bool { return s.call("GET /v1/tasks/1", "").status == 200 })
}

func TestRequestsThatNoModelTakesAreNotStored(t *testing.T) {
	s := newSite(t, func(o *Options) {
		o.Pipelines = map[string]*pipeline.Pipeline{"p": {Name: "p", Stages: []pipeline.Stage{
			{Name: "write", Runner: pipeline.Model("m"), URL: complete, Body: []byte(`{"prompt":{"$from":"params.text"}}`)},
		}}}
	})
	s.join(feed.Profile{Model: "m"}) // which answers nothing
	many := `["a"` + strings.Repeat(`,"a"`, 100_000) + "]"
	s.refused(s.call("POST "+complete, `{"prompt":`+many+"}"), 400, "invalid_request")
	s.refused(s.call("POST /v1/embeddings", `{"input":`+many+"}"), 400, "invalid_request")
	s.refused(s.call("POST /v1/tasks", `{"pipeline":"p","tasks":[{"params":{"text":"a"}},{"params":{"text":`+many+"}}]}"), 400, "invalid_request")
	expect(t, s.ok("POST /v1/tasks", `{"pipeline":"p","params":{"text":"a"}}`).get("ids"), "[1]")
}

func TestServerWithoutItsStateTakesNothing(t *testing.T) {
	state := t.TempDir()
	s := newSite(t, func(o *Options) { o.State = state })
	fixture.Must(t, os.RemoveAll(state))
	s.refused(s.call("POST /v1/tasks", `{"handler":"h"}`), 503, "storage_failed")
	s.refused(s.post("purpose", "batch", "file", "x"), 503, "storage_failed")
	s.refused(s.call("GET /readyz", ""), 503, "storage_failed")
	s.ok("GET /healthz", "")
}

func TestModelsNamedByAPath(t *testing.T) {
	s := newSite(t, func(o *Options) { o.Models = []string{"/models/a", "./b", "c/"} })
	for path, want := range map[string]string{"/models/a": "/models/a", "%2Fmodels%2Fa": "/models/a", "./b": "./b", "b": "./b", "c/": "c/"} {
		expect(t, s.ok("GET /v1/models/"+path, "").get("id"), want)
	}
	s.refused(s.call("GET /v1/models/a", ""), 404, "model_not_found")
}

// With so little patience, even a prompt client may be dropped on a busy machine. So what must succeed is tried until it does.
func TestSlowClientsAreDropped(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	state := t.TempDir()
	s := newSite(t, func(o *Options) { o.State = state })
	const size = 64 << 20 // more than sockets hold
	big := s.upload("x")
	s.stop()
	fixture.Must(t, os.Truncate(filepath.Join(state, "data", "files", big), size))

	s = newSite(t, func(o *Options) { o.State, o.Patience, o.MaxRequests = state, 200*time.Millisecond, 1 })
	for what, conn := range map[string]net.Conn{
		"headers":              s.open("GET /healthz HTTP/1.1\r\nHost:"),
		"a body with no key":   s.open(postHead, chat, "wrong", 100_000),
		"a body that is asked": s.open(postHead+"{", chat, apiKey, 100_000),
		"an upload":            s.open(postHead+"--b\r\n", "/v1/files", apiKey, 100_000),
	} {
		go func() { // a trickle does not keep it alive
			for _, err := conn.Write([]byte(" ")); err == nil; _, err = conn.Write([]byte(" ")) {
				time.Sleep(20 * time.Millisecond)
			}
		}()
		if _, err := io.Copy(io.Discard, conn); os.IsTimeout(err) {
			t.Errorf("the server went on waiting for %s", what)
		}
	}

	s.eventually("the server's own wait outlasts its patience", func() bool {
		s.call("POST /v1/tasks", `{"handler":"h"}`)
		return s.call("POST /v1/tasks/wait", `{"ids":[1],"seconds":1}`).status == 200
	})

	var response *http.Response
	s.eventually("a download starts", func() bool {
		var err error
		response, err = http.DefaultClient.Do(s.request("GET /v1/files/"+big+"/content", nil))
		return err == nil && response.StatusCode == 200
	})
	defer response.Body.Close()
	s.eventually("a client that does not read gives up its place", func() bool { return s.call("GET /v1/models", "").status == 200 })
	if n, _ := io.Copy(io.Discard, response.Body); n == size {
		t.Error("the whole file came")
	}
}
