package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"lockstep/test/fixture"
)

func TestServeOnAUnixSocketInAUsersFolder(t *testing.T) {
	project := t.TempDir()
	theirs := []string{"scratch/notes.txt", "data/train.csv", "data/files/a"}
	for _, name := range theirs {
		fixture.Must(t, os.MkdirAll(filepath.Dir(filepath.Join(project, name)), 0o700))
		fixture.Must(t, os.WriteFile(filepath.Join(project, name), []byte(name), 0o600))
	}
	address := "unix:" + filepath.Join(scratch, fmt.Sprint("socket", time.Now().UnixNano())) // a test's own folder has too long a name
	waiting := start(t, serverEnv, "status", "--wait", "--server", address)
	s := startServer(t, "--listen="+address, "--state="+project, "--model", fixture.Dir(tiny), "--lease-timeout=1h")
	if status := waiting.expect(0).stdout.String(); !strings.Contains(status, "local-") {
		t.Errorf("--wait ended before the local worker had joined:\n%s", status)
	}
	if id := s.output(0, "task", "submit", "--handler=h"); id != "1\n" {
		t.Errorf("the task's id is %q", id)
	}
	for _, name := range theirs {
		if text, err := os.ReadFile(filepath.Join(project, name)); string(text) != name {
			t.Errorf("%s holds %q, %v", name, text, err)
		}
	}
}

func TestWaitFailsAtAStrangersPort(t *testing.T) {
	stranger := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Error("the stranger got", r.URL) }))
	defer stranger.Close()
	start(t, serverEnv, "status", "--wait", "--server", stranger.URL).expect(1, "is not lockstep serve")
	start(t, []string{"LOCKSTEP_TOKEN=that of another user"}, "status", "--wait", "--server", startServer(t).url).expect(1, "another token")
}

func TestIdleConnectionsKeepNobodyOut(t *testing.T) {
	s := startServerAfter(t, "ulimit -n 256", "--client-timeout=1h")
	for i := range 300 {
		conn, err := net.Dial("tcp", strings.TrimPrefix(s.url, "http://"))
		fixture.Must(t, err)
		defer conn.Close()
		_, err = io.WriteString(conn, []string{"GET /healthz HTTP/1.1\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"}[i%2])
		fixture.Must(t, err)
	}
	// These need files as well as connections.
	batch := s.createBatch("../../examples/chat.jsonl", "/v1/chat/completions")
	s.await("the batch to be read", func() bool { return s.call(batch, "").Get("status").Str == "failed" }) // there is no model
	s.worker("--model", fixture.Dir(tiny))
	s.await("a worker to join", func() bool { return s.call("GET /v1/status", "").Get("workers.#").Int() == 1 })
	if log := s.log(); !strings.Contains(log, "too many connections") || strings.Contains(log, "too many open files") {
		t.Errorf("the log has:\n%s", log)
	}
}
