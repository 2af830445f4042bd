package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/coder/websocket/wsjson"

	"lockstep/test/fixture"
)

const gridToken, gridPassword = "a-token-of-the-grid", "p&ss =wörd"

type frame = map[string]any

// grid is an AntGrid scheduler that verifies its workers, and otherwise says only what a test tells it to.
type grid struct {
	peerTest
	url string

	assign   frame // is added to a verification
	down     bool
	refusals []time.Time
	lines    []*gridLine
}

// gridLine is one connection.
type gridLine struct {
	*grid
	conn  *websocket.Conn
	login frame
	heard []frame // and not yet taken
}

func newGrid(t *testing.T, assign frame) *grid {
	g := &grid{peerTest: peerTest{t: t, marks: t.TempDir()}, assign: assign}
	mux := http.NewServeMux()
	mux.HandleFunc("POST /login", func(w http.ResponseWriter, r *http.Request) {
		if r.PostFormValue("username") == "ann" && r.PostFormValue("password") == gridPassword {
			w.Header().Set("authorization", gridToken)
		}
	})
	mux.HandleFunc("/ws", g.attend)
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	g.url = "ws" + strings.TrimPrefix(server.URL, "http")
	return g
}

func (g *grid) attend(w http.ResponseWriter, r *http.Request) {
	var down bool
	verification := frame{"type": 1, "state": "success"}
	g.locked(func() {
		if down = g.down; down {
			g.refusals = append(g.refusals, time.Now())
		}
		for name, value := range g.assign {
			verification[name] = value
		}
	})
	if down {
		w.WriteHeader(http.StatusServiceUnavailable)
		return
	}
	conn, err := websocket.Accept(w, r, nil)
	if err != nil {
		return
	}
	defer func() { _ = conn.CloseNow() }() // the test may have
	l := &gridLine{grid: g, conn: conn}
	if wsjson.Read(r.Context(), conn, &l.login) != nil || l.login["type"] != 0.0 || l.login["authorization"] != gridToken {
		verification = frame{"type": 1, "state": "failed"}
	}
	g.locked(func() { g.lines = append(g.lines, l) }) // before the worker can make another
	err = wsjson.Write(r.Context(), conn, verification)
	for err == nil {
		var f frame
		if err = wsjson.Read(r.Context(), conn, &f); err == nil {
			g.locked(func() { l.heard = append(l.heard, f) })
		}
	}
}

func (g *grid) worker(flags ...string) *process {
	return g.start([]string{"ANTGRID_TOKEN=" + gridToken}, append([]string{"--protocol=antgrid", "--server", g.url, "--nproc-per-node=2"}, flags...)...)
}

// line waits for the nth connection, from 0, and for its answer to the verification.
func (g *grid) line(n int, state, model string) (l *gridLine) {
	g.t.Helper()
	g.await(fmt.Sprint("connection ", n), func() bool { return len(g.lines) > n })
	g.locked(func() { l = g.lines[n] })
	l.expect(frame{"type": 2, "state": state, "model": model})
	return l
}

func (l *gridLine) send(f frame) { fixture.Must(l.t, wsjson.Write(l.t.Context(), l.conn, f)) }

func (l *gridLine) ask(tid int, payload frame) {
	l.send(frame{"type": 3, "tid": tid, "servername": "s1", "payload": payload})
}

func (l *gridLine) next() (f frame) {
	l.t.Helper()
	l.await("a message", func() bool { return len(l.heard) > 0 })
	l.locked(func() { f, l.heard = l.heard[0], l.heard[1:] })
	return f
}

func (l *gridLine) expect(want frame) {
	l.t.Helper()
	l.compare(l.next(), want)
}

func (l *gridLine) compare(got, want frame) {
	l.t.Helper()
	text, err := json.Marshal(want)
	fixture.Must(l.t, err)
	var decoded frame
	if fixture.Must(l.t, json.Unmarshal(text, &decoded)); !reflect.DeepEqual(got, decoded) {
		l.t.Fatalf("got %q\nwant %s\n%s", got, text, l.p.log())
	}
}

func gridAnswer(tid int, payload frame) frame {
	payload["servername"] = "s1"
	return frame{"type": 5, "tid": tid, "payload": payload}
}

func TestAntGridLoadsTheModelThatItIsAssignedAndStreams(t *testing.T) {
	g, cases := newGrid(t, frame{"model": "chatglm"}), fixture.Of(t, "llama-f32").Cases
	c := cases[slices.IndexFunc(cases, func(c fixture.Case) bool { return len(c.Messages) == 1 })]
	question := c.Messages[0]["content"]
	chat := frame{"input": question, "history": []any{}, "max_length": len(c.TokenIDs), "top_p": 1, "temperature": 0, "ignore_eos": true}
	p := g.worker("--allow-model=chatglm="+fixture.Dir("llama-f32"), "--allow-model=llama2="+fixture.Copy(t, "llama-f32", "config.json", nil), "--max-restarts=0")
	l := g.line(0, "Ready", "chatglm")
	if memory, _ := l.login["devicemem"].(float64); l.login["device"] != "cpu" || memory <= 0 {
		t.Errorf("the login is %v", l.login)
	}
	l.ask(1, chat)
	history, text := [][]string{{question, c.Text}}, ""
	for {
		f := l.next()
		response, _ := f["payload"].(frame)["response"].(string)
		if response == "[STOP]" && text == c.Text {
			l.compare(f, gridAnswer(1, frame{"response": response, "history": history}))
			break
		} else if !strings.HasPrefix(c.Text, response) || len(response) < len(text) {
			t.Fatalf("after %q came %q, want more of %q", text, f, c.Text)
		}
		text = response
	}
	l.ask(2, frame{"prompt": "a cat"})
	l.expect(gridAnswer(2, frame{"payload": "", "error": "a language model needs an input, which is a text or a list of messages"}))

	g.locked(func() { g.assign = frame{"model": "llama2"} })
	fixture.Must(t, l.conn.CloseNow())
	l = g.line(2, "Ready", "llama2") // of the new ranks; the old ones made one more, to hear of it
	l.ask(3, chat)
	l.expect(gridAnswer(3, frame{"response": c.Text}))
	chat["max_length"] = 512 // the whole context
	l.ask(4, chat)
	if got, _ := l.next()["payload"].(frame)["response"].(string); !strings.HasPrefix(got, c.Text) || got == c.Text {
		t.Errorf("got %q, want more than %q", got, c.Text)
	}

	g.locked(func() { g.assign = frame{"model": fixture.Dir(tiny)} })
	fixture.Must(t, l.conn.CloseNow())
	p.expect(2, `only ["chatglm" "llama2"] are allowed`)
}

func TestAntGridIsAnsweredWhileBusyAndAfterAnOutage(t *testing.T) {
	mostlyWaits(t)
	g := newGrid(t, frame{"model": "sd1.5"})
	p := g.worker(stageHandler, "--allow-model=sd1.5", "--device-name=A100", "--device-memory=80GB")
	l := g.line(0, "Ready", "sd1.5")
	l.compare(l.login, frame{"type": 0, "authorization": gridToken, "device": "A100", "devicemem": 80e9})
	l.ask(1, frame{"prompt": "gated"})
	g.awaitRanks("gated-started")
	fixture.Must(t, l.conn.Write(t.Context(), websocket.MessageText, []byte("no JSON")))
	for _, step := range []struct {
		kind               int
		model, echo, state string
	}{{8, "sd2.1", "Leave", "Ready"}, {8, "sd1.5", "Running", "Running"}, {9, "sd1.5", "Leave", "Leave"}} {
		order := frame{"type": step.kind, "model": step.model, "servername": "s1", "tid": 7}
		l.send(order)
		order["state"] = step.echo
		l.expect(order)
		l.send(frame{"type": 7})
		l.expect(frame{"type": 2, "state": step.state, "model": "sd1.5"})
	}

	g.locked(func() { g.down = true })
	fixture.Must(t, l.conn.CloseNow())
	g.await("a try to connect", func() bool { return len(g.refusals) > 0 })
	g.openGate("gated")
	g.await("more tries", func() bool { return len(g.refusals) >= 3 })
	g.locked(func() {
		if g.down = false; g.refusals[2].Sub(g.refusals[1]) < 250*time.Millisecond {
			t.Errorf("the tries came at %v", g.refusals)
		}
	})
	l = g.line(1, "Ready", "sd1.5")
	l.expect(gridAnswer(1, frame{"payload": "drew gated"}))
	l.ask(2, frame{"prompt": "raise"})
	l.expect(gridAnswer(2, frame{"payload": "", "error": "the handler failed on rank 0: it broke"}))
	g.expectHidden(gridToken)

	l.ask(3, frame{"prompt": "endless"})
	l.ask(4, frame{"prompt": "waiting"})
	l.send(frame{"type": 7})
	l.next()
	g.awaitRanks("endless-started")
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
	waitFor(t, "the last answers", func() (ok bool) { g.locked(func() { ok = len(l.heard) == 2 }); return ok })
	for tid := 3; tid <= 4; tid++ {
		l.expect(gridAnswer(tid, frame{"payload": "", "error": "the job was interrupted before this request finished"}))
	}
}

func TestAntGridsOlderFormLogsInAndKeepsTheOrder(t *testing.T) {
	g := newGrid(t, frame{"model": "sd", "model_info": frame{"repo_url": "never/fetched"}})
	password := filepath.Join(t.TempDir(), "password")
	fixture.Must(t, os.WriteFile(password, []byte("\ufeff"+gridPassword+"\r\n"), 0o600))
	g.worker(stageHandler, "--allow-model=sd", "--prefetch=4", "--username=ann", "--password-file", password, "--device-memory=1kB")
	l := g.line(0, "Running", "sd")
	l.compare(l.login, frame{"type": 0, "authorization": gridToken, "device": "cpu", "devicemem": "1000"})
	for _, payload := range []string{`[["prompt", "gated"]]`, `[]`, `[["prompt", "third"]]`, `[["prompt", "gated2"]]`, `[["prompt", "dropped"]]`} {
		l.send(frame{"type": 3, "payload": payload})
	}
	g.openGate("gated")
	l.expect(frame{"type": 5, "payload": "drew gated"})
	if f := l.next(); f["error"] == nil {
		t.Errorf("a bad request got %v", f)
	}
	l.expect(frame{"type": 5, "payload": "drew third"})

	// What came on one connection must not pass for the answer to another's request.
	g.awaitRanks("gated2-started")
	fixture.Must(t, l.conn.CloseNow())
	l = g.line(1, "Running", "sd")
	l.send(frame{"type": 3, "payload": `[["prompt", "fresh"]]`})
	g.openGate("gated2")
	l.expect(frame{"type": 5, "payload": "drew fresh"})
	g.expectHidden(gridPassword)
}

func TestAntGridGivesNoOldAnswerToANewRequestWithItsTid(t *testing.T) {
	g := newGrid(t, frame{"model": "sd"})
	g.worker(stageHandler, "--allow-model=sd")
	l := g.line(0, "Ready", "sd")
	l.ask(1, frame{"prompt": "gated"})
	g.awaitRanks("gated-started")
	fixture.Must(t, l.conn.CloseNow())
	l = g.line(1, "Ready", "sd")
	l.ask(1, frame{"prompt": "fresh"})
	l.send(frame{"type": 7})
	l.next()
	g.openGate("gated")
	l.expect(gridAnswer(1, frame{"payload": "drew fresh"}))
}

func TestAntGridSaysWhyItCannotStart(t *testing.T) {
	g := newGrid(t, frame{"model": "sd"})
	for _, c := range []struct{ phrase, env, flags string }{
		{"set ANTGRID_TOKEN", "ANTGRID_TOKEN=", "--allow-model=sd"},
		{"--allow-model is required", "ANTGRID_TOKEN=x", ""},
		{"takes just a NAME", "ANTGRID_TOKEN=x", "--allow-model=sd=other --model=m"},
		{"refuses this worker's token", "ANTGRID_TOKEN=x", "--allow-model=sd"},
		{"no token", "ANTGRID_PASSWORD=x", "--allow-model=sd --username=ann"},
		{`assigns the model "sd"`, "ANTGRID_TOKEN=" + gridToken, "--allow-model=other"},
	} {
		g.start([]string{c.env}, append([]string{"--protocol=antgrid", "--server", g.url}, strings.Fields(c.flags)...)...).expect(2, c.phrase)
	}
	g.locked(func() { g.down = true })
	g.worker("--allow-model=sd", "--server-timeout=100ms").expect(1, "could not reach the scheduler", "503")
}
