package lightx2v

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"strings"
	"time"

	"lockstep/internal/retry"
	"lockstep/runner"
)

const (
	callTimeout    = 10 * time.Second // beyond any wait that was asked for
	lastReplyWait  = 2 * time.Second
	mostReplyBytes = 64 << 20
	mostSubtasks   = 8192 // in a reply, which is more than a fetch can ask for
)

var (
	errKey   = errors.New("the server refuses " + SecretVar)
	errQueue = errors.New("the server has no such queue; check --task, --model_cls or --model_name, --stage and --worker")
)

// exception is the server's own answer of 500, which it gives for bad calls as well as for its faults.
type exception struct{ message string }

func (e *exception) Error() string {
	return "the server answers 500: " + cmp.Or(e.message, "no message")
}

// ticket names a subtask to the server.
type ticket struct {
	Task   string `json:"task_id"`
	Worker string `json:"worker_name"`
	Queue  string `json:"queue"`
}

// subtask is as the server sends it.
type subtask struct {
	ticket
	Inputs  map[string]string `json:"inputs"`
	Outputs map[string]string `json:"outputs"`
	Params  json.RawMessage   `json:"params"`
}

// subtaskList is a list that is read no further than mostSubtasks.
type subtaskList []subtask

func (list *subtaskList) UnmarshalJSON(text []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(text))
	if token, _ := decoder.Token(); token != json.Delim('[') {
		return errors.New("subtasks is not a list")
	}
	for decoder.More() {
		if len(*list) == mostSubtasks {
			return fmt.Errorf("it has over %d subtasks", mostSubtasks)
		}
		var s subtask
		if err := decoder.Decode(&s); err != nil {
			return err
		}
		*list = append(*list, s)
	}
	return nil
}

// api makes single calls to the server.
type api struct {
	*Feed
	identity string
	client   http.Client
}

func newAPI(f *Feed, identity string) *api {
	return &api{f, identity, http.Client{
		// Each call has a connection of its own, which fetch may shut.
		Transport:     &http.Transport{DisableKeepAlives: true},
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
}

// fetch answers the end of ctx by shutting only its sending side. The server then gives
// up the poll, and a reply that was already on its way is still read, and not lost.
func (a *api) fetch(ctx context.Context, most int) ([]subtask, error) {
	call, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Duration(a.PollSeconds)*time.Second+callTimeout)
	defer cancel()
	connected := make(chan any, 1)
	defer context.AfterFunc(ctx, func() {
		select {
		case conn := <-connected:
			if half, ok := conn.(interface{ CloseWrite() error }); ok && half.CloseWrite() == nil {
				time.Sleep(lastReplyWait)
			}
		default:
		}
		cancel()
	})()
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) { connected <- info.Conn }}

	var reply struct{ Subtasks *subtaskList }
	request := map[string]any{"worker_keys": a.Keys, "max_batch": most, "timeout": a.PollSeconds}
	if err := a.post(httptrace.WithClientTrace(call, trace), "fetch", request, &reply); err != nil {
		// The server says "['t2v', ...] are not in model_pipeline.json!".
		if e, ok := errors.AsType[*exception](err); ok && strings.Contains(e.message, " are not in ") {
			return nil, retry.Final(fmt.Errorf("%w: %s", errQueue, e.message))
		}
		return nil, err
	} else if reply.Subtasks == nil {
		return nil, errors.New("the reply has no subtasks field; check that --server is a LightX2V deploy server")
	}
	return *reply.Subtasks, nil
}

// ping reports whether the server has withdrawn the subtask.
func (a *api) ping(ctx context.Context, t ticket) (withdrawn bool, err error) {
	msg, err := a.about(ctx, "ping/subtask", t, map[string]any{})
	return msg == "delete", err
}

func (a *api) report(ctx context.Context, t ticket, failure *runner.Failure) error {
	request := map[string]any{"status": "SUCCEED", "fail_msg": ""}
	if failure != nil {
		request["status"], request["fail_msg"] = "FAILED", brief(failure.Message)
	}
	_, err := a.about(ctx, "report", t, request)
	return err
}

func (a *api) about(ctx context.Context, path string, t ticket, request map[string]any) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	request["task_id"], request["worker_name"], request["queue"] = t.Task, t.Worker, t.Queue
	var reply struct{ Msg string }
	err := a.post(ctx, path, request, &reply)
	return reply.Msg, err
}

func (a *api) post(ctx context.Context, path string, request map[string]any, reply any) error {
	request["worker_identity"] = a.identity
	body, _ := json.Marshal(request) // it is strings and numbers
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, strings.TrimRight(a.Server, "/")+"/api/v1/worker/"+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	r.Header.Set("Authorization", "Bearer "+a.Secret)
	r.Header.Set("Content-Type", "application/json")
	response, err := a.client.Do(r)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	limited := &io.LimitedReader{R: response.Body, N: mostReplyBytes}
	decoder := json.NewDecoder(limited)
	switch response.StatusCode {
	case http.StatusOK:
		if err := decoder.Decode(reply); err != nil && limited.N == 0 {
			return fmt.Errorf("the server's reply is over %d MiB", mostReplyBytes>>20)
		} else if err != nil {
			return fmt.Errorf("read the server's reply: %w", err)
		}
		return nil
	case http.StatusUnauthorized, http.StatusForbidden:
		return fmt.Errorf("%w (%s)", errKey, response.Status)
	}
	var fault struct{ Message *string }
	if decoder.Decode(&fault) != nil || fault.Message == nil { // as in a proxy's page
		return fmt.Errorf("the server answers %s", response.Status)
	}
	message := brief(strings.ReplaceAll(*fault.Message, a.Secret, "***"))
	if response.StatusCode == http.StatusInternalServerError {
		return &exception{message}
	}
	return fmt.Errorf("the server answers %s: %s", response.Status, cmp.Or(message, "no message"))
}

// brief leaves out a traceback, since the server shows a failure to the task's owner.
func brief(message string) string {
	line, _, _ := strings.Cut(message, "\n")
	return fmt.Sprintf("%.500s", strings.ReplaceAll(line, "\x00", "")) // PostgreSQL takes no NUL
}
