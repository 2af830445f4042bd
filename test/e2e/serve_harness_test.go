package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

const (
	serverToken = "a-token-for-the-tests-of-serve"
	serverKey   = "a-key-for-the-tests-of-serve"
)

var serverEnv = []string{"LOCKSTEP_TOKEN=" + serverToken, "LOCKSTEP_API_KEY=" + serverKey}

// service is a running `lockstep serve`.
type service struct {
	*process
	url, state, key string
	transport       http.RoundTripper // nil for the default
}

// startServer returns once it listens. A --listen or --state in flags replaces its own.
func startServer(t *testing.T, flags ...string) *service {
	t.Helper()
	return startServerAfter(t, "", flags...)
}

// serveArgs adds a free port and a state folder, unless flags has its own.
func serveArgs(state string, flags ...string) []string {
	args := append([]string{"serve"}, flags...)
	for flag, usual := range map[string]string{"--listen": "127.0.0.1:0", "--state": state} {
		if !slices.ContainsFunc(flags, func(given string) bool { return strings.HasPrefix(given, flag) }) {
			args = append(args, flag, usual)
		}
	}
	return args
}

// startServerAfter first runs a shell command, such as a ulimit, in the server's process.
func startServerAfter(t *testing.T, shell string, flags ...string) *service {
	t.Helper()
	s := &service{state: t.TempDir(), key: serverKey}
	args := serveArgs(s.state, flags...)
	if shell == "" {
		s.process = start(t, serverEnv, args...)
	} else {
		s.process = startProgram(t, serverEnv, "sh", append([]string{"-c", shell + ` && exec "$0" "$@"`, binary}, args...)...)
	}
	t.Cleanup(func() { // the local worker must be gone before its folders are
		_ = s.Process.Signal(syscall.SIGTERM) // it may have ended
		waitFor(t, "the server and its worker to end", func() bool { return s.ended() && len(s.family()) == 0 })
	})
	announcement := regexp.MustCompile(`serving: url=(\S+) `)
	s.await("the server to listen", func() bool { return announcement.MatchString(s.log()) })
	s.url = announcement.FindStringSubmatch(s.log())[1]
	return s
}

// await is waitFor, while the server lives.
func (s *service) await(what string, happened func() bool) {
	s.t.Helper()
	waitFor(s.t, what, func() bool {
		ended := s.ended()
		if happened() {
			return true
		} else if ended {
			s.t.Fatalf("the server ended while waiting for %s\n%s", what, s.log())
		}
		return false
	})
}

// ready waits for the local worker to join.
func (s *service) ready() *service {
	s.t.Helper()
	s.await("the server to be ready", func() bool { status, _ := s.try("GET /readyz", ""); return status == http.StatusOK })
	return s
}

// command starts one of the server's clients, such as "task", "get", "1".
func (s *service) command(args ...string) *process {
	s.t.Helper()
	return start(s.t, append(serverEnv, "LOCKSTEP_SERVER="+s.url), args...)
}

// output is what such a command prints, once it has ended with code.
func (s *service) output(code int, args ...string) string {
	s.t.Helper()
	return s.command(args...).expect(code).stdout.String()
}

func (s *service) worker(flags ...string) *process {
	s.t.Helper()
	p := s.command(append([]string{"worker", "--server", s.url}, flags...)...)
	s.t.Cleanup(func() {
		_ = p.Process.Signal(syscall.SIGTERM) // it may have ended
		waitFor(s.t, "the worker to end", func() bool { return p.ended() && len(p.family()) == 0 })
	})
	return p
}

// try makes a request such as "GET /v1/files", with the API key. A body that starts with -- is a form.
func (s *service) try(line, body string) (status int, answer string) {
	s.t.Helper()
	method, path, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(s.t.Context(), method, s.url+path, strings.NewReader(body))
	fixture.Must(s.t, err)
	request.Close = true
	request.Header.Set("Authorization", "Bearer "+s.key)
	if strings.HasPrefix(body, "--") {
		request.Header.Set("Content-Type", "multipart/form-data; boundary=boundary")
	}
	response, err := (&http.Client{Timeout: patience, Transport: s.transport}).Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	fixture.Must(s.t, err)
	return response.StatusCode, string(data)
}

func (s *service) text(line, body string) string {
	s.t.Helper()
	status, answer := s.try(line, body)
	if status != http.StatusOK {
		s.t.Fatalf("%s: %d %s\n%s", line, status, answer, s.log())
	}
	return answer
}

func (s *service) call(line, body string) gjson.Result {
	s.t.Helper()
	return gjson.Parse(s.text(line, body))
}

// createBatch returns the request that gets the batch.
func (s *service) createBatch(path, endpoint string) string {
	s.t.Helper()
	content, err := os.ReadFile(path)
	fixture.Must(s.t, err)
	const field = "--boundary\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n"
	file := s.call("POST /v1/files", fmt.Sprintf(field+field+"--boundary--", "purpose", "batch", "file; filename=in.jsonl", content))
	return "GET /v1/batches/" + s.call("POST /v1/batches", fmt.Sprintf(`{"input_file_id":%s,"endpoint":%q}`, file.Get("id").Raw, endpoint)).Get("id").Str
}

func (s *service) batchOutput(batch string) []byte {
	s.t.Helper()
	s.await("the batch to end", func() bool { return s.call(batch, "").Get("status").Str == "completed" })
	return []byte(s.text("GET /v1/files/"+s.call(batch, "").Get("output_file_id").Str+"/content", ""))
}

// sameChoices checks that a batch's output has the lines of a run's, in order.
func sameChoices(t *testing.T, output []byte, run *job) {
	t.Helper()
	got, want := readResults(t, output), run.results()
	if len(got) != len(want) {
		t.Fatalf("got %d lines, want %d", len(got), len(want))
	}
	for i, r := range got {
		choices := gjson.GetBytes(want[i].Response.Body, "choices").Raw
		if r.ID != want[i].ID || choices == "" || gjson.GetBytes(r.Response.Body, "choices").Raw != choices {
			t.Fatalf("line %d is %s %s\nwant %s %s", i+1, r.ID, r.Response.Body, want[i].ID, want[i].Response.Body)
		}
	}
}
