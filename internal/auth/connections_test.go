package auth

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/test/fixture"
)

const patience = time.Minute // bounds every wait of a test

// journal is a log that a test can read while it is written.
type journal struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (j *journal) logger() hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Output: &j.text, Mutex: &j.mu})
}

func (j *journal) count(text string) int {
	j.mu.Lock()
	defer j.mu.Unlock()
	return strings.Count(j.text.String(), text)
}

func say(t *testing.T, l *Listener, text string) net.Conn {
	conn, err := net.Dial("tcp", l.Addr().String())
	fixture.Must(t, err)
	t.Cleanup(func() { conn.Close() })
	fixture.Must(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, text)
	fixture.Must(t, err)
	return conn
}

func expectAdmitted(t *testing.T, conn net.Conn) {
	t.Helper()
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	fixture.Must(t, err)
	defer response.Body.Close()
	if verdict, err := io.ReadAll(response.Body); string(verdict) != "admitted" {
		t.Fatalf("got %q, %v", verdict, err)
	}
}

// awaitCounts waits until the listener has so many connections, of which so many are in use.
func awaitCounts(t *testing.T, l *Listener, open, inUse int) {
	t.Helper()
	for start := time.Now(); time.Since(start) < patience; time.Sleep(time.Millisecond) {
		l.conns.mu.Lock()
		reached := l.conns.open == open && open-l.conns.unproven.Len()-l.conns.idle.Len() == inUse
		l.conns.mu.Unlock()
		if reached {
			return
		}
	}
	t.Fatalf("there were never %d connections with %d in use", open, inUse)
}

const keyedHead = " / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer " + apiKey + "\r\n"

func TestConnectionsWithoutAKeyMakeWay(t *testing.T) {
	const limit = 8
	// Neither server here has a timeout, so only an eviction closes these.
	for name, greeting := range map[string]string{
		"half its headers": "GET / HTTP/1.1\r\nHost:",
		"a kept-alive GET": "GET / HTTP/1.1\r\nHost: x\r\n\r\n",
		"a gRPC probe":     "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var log journal
			l := serveVerdictsAt(t, "127.0.0.1:0", ListenOptions{Log: log.logger()}, limit)
			worker, err := DialGRPC(t.Context(), l.Addr().String(), ServiceTLS([]byte(serverToken)))
			fixture.Must(t, err)
			defer worker.Close()
			desk, err := l.Workers().Accept()
			fixture.Must(t, err)
			defer desk.Close()
			inProgress := say(t, l, "POST"+keyedHead+"Content-Length: 1\r\n\r\n")
			awaitCounts(t, l, 2, 2)

			oldest := say(t, l, greeting)
			for range limit {
				say(t, l, greeting)
			}
			if _, err := io.Copy(io.Discard, oldest); os.IsTimeout(err) {
				t.Fatal("the oldest connection without a key stayed open")
			}
			awaitCounts(t, l, limit, 2)
			expectAdmitted(t, say(t, l, "GET"+keyedHead+"\r\n"))
			fmt.Fprint(inProgress, "x")
			expectAdmitted(t, inProgress)
			fmt.Fprint(worker, "x")
			_, err = desk.Read(make([]byte, 1))
			fixture.Must(t, err)
			if log.count("too many connections") == 0 {
				t.Error("nothing was logged")
			}
		})
	}
}

func TestIdleConnectionsWithAKeyMakeWay(t *testing.T) {
	l := serveVerdictsAt(t, "127.0.0.1:0", ListenOptions{}, 2)
	for n := range 2 {
		expectAdmitted(t, say(t, l, "GET"+keyedHead+"\r\n"))
		awaitCounts(t, l, n+1, 0)
	}
	say(t, l, "POST"+keyedHead+"Content-Length: 1\r\n\r\n")
	awaitCounts(t, l, 2, 1)
}

func TestSilenceBeforeAcceptCountsAsGrace(t *testing.T) {
	port, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Must(t, err)
	defer port.Close()
	for _, greeting := range []string{"", "GET"} {
		peer, err := net.Dial("tcp", port.Addr().String())
		fixture.Must(t, err)
		defer peer.Close()
		fmt.Fprint(peer, greeting)
	}
	time.Sleep(evictionGrace + evictionGrace/2)
	cs := newConnections(1, hclog.NewNullLogger())
	accept := func() *conn {
		raw, err := port.Accept()
		fixture.Must(t, err)
		t.Cleanup(func() { raw.Close() })
		return cs.add(raw)
	}
	if accept(); !cs.evict(false) {
		t.Error("the silent connection has had its grace, and was not closed")
	}
	if before := time.Now(); accept().since.Before(before) {
		t.Error("the connection that has spoken lost some of its grace")
	}
}
