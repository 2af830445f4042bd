package server

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/tidwall/gjson"

	"lockstep/internal/auth"
	"lockstep/runner"
	"lockstep/service/client"
	"lockstep/source/feed"
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

const (
	patience = 2 * time.Minute // bounds every wait of a test
	token    = "a-token-for-the-tests-of-the-server"
	apiKey   = "a-key-for-users"
	chat     = "/v1/chat/completions"
	complete = "/v1/completions"
	// hello is the least that a chat needs, and opening is the same before more members.
	hello   = `{"messages":[{"role":"user","content":"Hi"}]}`
	opening = `{"messages":[{"role":"user","content":"Hi"}],`
)

// site is a server in the test's process, whose workers do only what the test tells them.
type site struct {
	t       *testing.T
	ctx     context.Context
	address string
	client  *client.Client
	stop    func()
}

func newSite(t *testing.T, change func(*Options)) *site {
	o := Defaults()
	o.State, o.Models, o.Log = t.TempDir(), []string{"m", "org/other"}, hclog.NewNullLogger()
	o.LeaseTimeout, o.WorkerWait, o.Patience, o.Grace = time.Hour, time.Hour, patience, 0
	if change != nil {
		change(&o)
	}
	port, err := auth.Listen("127.0.0.1:0", auth.ListenOptions{Token: []byte(token), APIKeys: []string{apiKey}})
	fixture.Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	s := &site{t: t, ctx: ctx, address: port.Addr().String()}
	s.client, err = client.New(s.address, []byte(token))
	fixture.Must(t, err)
	running, stop := context.WithCancel(context.Background())
	ended := make(chan error)
	go func() { ended <- Run(running, port, o) }()
	s.stop = sync.OnceFunc(func() {
		stop()
		if err := <-ended; err != nil {
			t.Error(err)
		}
	})
	t.Cleanup(s.stop)
	s.eventually("the server is ready", func() bool { return s.call("GET /readyz", "").status == http.StatusOK })
	return s
}

// request makes a request such as "GET /v1/files", with the API key unless headers, in pairs, say otherwise.
func (s *site) request(line string, body io.Reader, headers ...string) *http.Request {
	method, path, _ := strings.Cut(line, " ")
	r, err := http.NewRequestWithContext(s.ctx, method, "http://"+s.address+path, body)
	fixture.Must(s.t, err)
	r.Close = true
	r.Header.Set("Authorization", "Bearer "+apiKey)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	return r
}

type reply struct {
	status int
	header http.Header
	body   string
}

func (r reply) get(path string) string { return gjson.Get(r.body, path).String() }

// send gives a failure to connect as a status of 0, so that any goroutine may call it.
func send(r *http.Request) reply {
	response, err := http.DefaultClient.Do(r)
	if err != nil {
		return reply{body: err.Error()}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body) // the test misses what is missing
	return reply{response.StatusCode, response.Header, string(body)}
}

func sendAside(r *http.Request) <-chan reply {
	replied := make(chan reply, 1)
	go func() { replied <- send(r) }()
	return replied
}

func (s *site) call(line, body string, headers ...string) reply {
	return send(s.request(line, strings.NewReader(body), headers...))
}

func (s *site) ok(line, body string, headers ...string) reply {
	s.t.Helper()
	r := s.call(line, body, headers...)
	if r.status != http.StatusOK {
		s.t.Fatalf("%s: %d %s", line, r.status, r.body)
	}
	return r
}

// refused checks for an error of OpenAI's shape.
func (s *site) refused(r reply, status int, code string) {
	s.t.Helper()
	if r.status != status || r.get("error.code") != code || r.get("error.message") == "" ||
		r.get("error.@keys") != `["message","type","param","code"]` || r.header.Get("Content-Type") != "application/json" {
		s.t.Errorf("got %d %.500s, want %d with the code %s", r.status, r.body, status, code)
	}
}

// form has fields in pairs. The one named file is sent as a file.
func form(filename string, fields ...string) (body, contentType string) {
	var text bytes.Buffer
	w := multipart.NewWriter(&text)
	for i := 0; i < len(fields); i += 2 {
		if fields[i] == "file" {
			part, _ := w.CreateFormFile("file", filename)
			_, _ = io.WriteString(part, fields[i+1])
		} else {
			_ = w.WriteField(fields[i], fields[i+1])
		}
	}
	w.Close()
	return text.String(), w.FormDataContentType()
}

func (s *site) post(fields ...string) reply {
	body, contentType := form("in.jsonl", fields...)
	return s.call("POST /v1/files", body, "Content-Type", contentType)
}

func (s *site) upload(content string) string {
	s.t.Helper()
	r := s.post("file", content, "purpose", "batch")
	expect(s.t, r.status, http.StatusOK)
	return r.get("id")
}

func (s *site) createBatch(content string) string {
	s.t.Helper()
	return s.ok("POST /v1/batches", fmt.Sprintf(`{"input_file_id":%q,"endpoint":%q,"completion_window":"24h"}`, s.upload(content), complete)).get("id")
}

func (s *site) awaitBatch(id string) (b reply) {
	s.t.Helper()
	s.eventually("the batch ends", func() bool {
		b = s.ok("GET /v1/batches/"+id, "")
		return b.get("completed_at")+b.get("failed_at")+b.get("cancelled_at") != ""
	})
	return b
}

// column lists a value from each line of a file.
func (s *site) column(file, path string) string {
	s.t.Helper()
	return s.ok("GET /v1/files/"+file+"/content", "").get("..#." + path)
}

func (s *site) eventually(what string, done func() bool) {
	s.t.Helper()
	for ; !done(); time.Sleep(2 * time.Millisecond) {
		if s.ctx.Err() != nil {
			s.t.Fatal("gave up waiting until", what)
		}
	}
}

func (s *site) join(p feed.Profile) *worker.Client {
	if p.ID = feed.NewID(); !p.Assignable {
		p.Slots, p.Capacity = 16, 16
	}
	w, err := worker.Join(s.ctx, worker.JoinOptions{Servers: []string{s.address}, Token: []byte(token), Profile: p})
	fixture.Must(s.t, err)
	s.t.Cleanup(w.Close)
	return w
}

func (s *site) fetch(w *worker.Client, n int) (subtasks []runner.Subtask) {
	s.t.Helper()
	for len(subtasks) < n {
		more, err := w.Fetch(s.ctx, n-len(subtasks))
		fixture.Must(s.t, err)
		subtasks = append(subtasks, more...)
	}
	return subtasks
}

// answer reports the subtask's own payload as its output, unless there is a failure.
func (s *site) answer(w *worker.Client, subtask runner.Subtask, f *runner.Failure) {
	s.t.Helper()
	fixture.Must(s.t, w.Report([]runner.Result{{ID: subtask.ID, Attempt: subtask.Attempt, Output: subtask.Payload, Failure: f}}))
	fixture.Must(s.t, w.Flush(s.ctx))
}

func lines(n int) string {
	var text strings.Builder
	for i := range n {
		fmt.Fprintf(&text, "%s\n", fixture.Line(fmt.Sprint("r", i), map[string]any{"prompt": "é"}))
	}
	return text.String()
}

func asJSON(v any) string {
	text, _ := json.Marshal(v)
	return string(text)
}

func expect[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}
