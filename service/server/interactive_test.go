package server

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

func TestInteractiveRequestGoesFirst(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	s.createBatch(lines(3))
	replied := sendAside(s.request("POST "+chat, strings.NewReader(opening+`"n": 1}`)))
	s.eventually("all is queued", func() bool { return s.ok("GET /v1/status", "").get("queues.#") == "2" })
	s.answer(w, s.fetch(w, 1)[0], nil)
	expect(t, (<-replied).get("[url,body]"), `["/v1/chat/completions",`+opening+`"n": 1}]`)

	replied = sendAside(s.request("POST "+chat, strings.NewReader(opening+`"stream":true}`)))
	urgent, err := w.FetchUrgent(s.ctx, 1)
	fixture.Must(t, err)
	s.answer(w, urgent[0], &runner.Failure{Code: "too_long", Message: "no", Invalid: true})
	s.refused(<-replied, 400, "too_long")
	s.eventually("neither is kept", func() bool { return s.ok("GET /v1/tasks", "").get("data.#") == "0" })
}

func TestFinalFailureIsNotToBeRetried(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	replied := sendAside(s.request("POST "+chat, strings.NewReader(hello)))
	for range 3 {
		s.answer(w, s.fetch(w, 1)[0], &runner.Failure{Code: "broken", Message: "no"})
	}
	r := <-replied
	s.refused(r, 500, "broken")
	expect(t, r.header.Get("X-Should-Retry"), "false")
}

// stream starts a stream, and reads its first chunk.
func (s *site) stream(ctx context.Context, w *worker.Client) (runner.Subtask, *bufio.Reader) {
	opened := make(chan *http.Response, 1)
	request := s.request("POST "+chat, strings.NewReader(opening+`"stream":true}`)).WithContext(ctx)
	go func() {
		response, _ := http.DefaultClient.Do(request) // nil fails the test
		opened <- response
	}()
	subtask := s.fetch(w, 1)[0]
	w.Partial(subtask.ID, subtask.Attempt, []byte(`{"n":1}`))
	response := <-opened
	s.t.Cleanup(func() { response.Body.Close() })
	expect(s.t, response.Header.Get("Content-Type"), "text/event-stream")
	events := bufio.NewReader(response.Body)
	first, err := events.ReadString('\n')
	fixture.Must(s.t, err)
	expect(s.t, first, `data: {"n":1}`+"\n")
	return subtask, events
}

func rest(t *testing.T, events io.Reader) string {
	text, err := io.ReadAll(events)
	fixture.Must(t, err)
	return string(text)
}

func lastError(t *testing.T, events io.Reader) string {
	return gjson.Get(strings.TrimPrefix(rest(t, events), "\ndata: "), "error.code").Str
}

func TestStreams(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})

	subtask, events := s.stream(s.ctx, w)
	w.Partial(subtask.ID, subtask.Attempt, []byte(`{"n":2}`))
	s.answer(w, subtask, nil)
	expect(t, rest(t, events), "\ndata: {\"n\":2}\n\ndata: [DONE]\n\n")

	subtask, events = s.stream(s.ctx, w)
	s.answer(w, subtask, runner.Interrupted)
	subtask = s.fetch(w, 1)[0]
	w.Partial(subtask.ID, subtask.Attempt, []byte(`{"n":1}`))
	expect(t, lastError(t, events), "stream_broken")
	expect(t, <-w.Cancels(), subtask.ID)
	s.answer(w, subtask, runner.Cancelled)

	_, events = s.stream(s.ctx, w)
	s.stop()
	expect(t, lastError(t, events), "shutting_down")
}

func TestLeavingAbortsARequest(t *testing.T) {
	s := newSite(t, nil)
	w := s.join(feed.Profile{Model: "m"})
	ctx, leave := context.WithCancel(s.ctx)
	streamed, _ := s.stream(ctx, w)
	leave()
	expect(t, <-w.Cancels(), streamed.ID)

	ctx, leave = context.WithCancel(s.ctx)
	sendAside(s.request("POST "+chat, strings.NewReader(hello)).WithContext(ctx))
	plain := s.fetch(w, 1)[0]
	leave()
	expect(t, <-w.Cancels(), plain.ID)
	expect(t, s.ok("GET /v1/tasks", "").get("data.#"), "0")
}

func TestRequestWithoutAWorkerEnds(t *testing.T) {
	s := newSite(t, func(o *Options) { o.WorkerWait = 10 * time.Millisecond })
	w := s.join(feed.Profile{Model: "brought"})
	replied := sendAside(s.request("POST "+chat, strings.NewReader(opening+`"model":"brought"}`)))
	s.fetch(w, 1)
	w.Close()
	s.refused(<-replied, 503, "no_worker")

	s.join(feed.Profile{Assignable: true}) // and it never loads what it is told to
	s.refused(s.call("POST "+chat, hello), 503, "model_loading")
}

func TestShutdownLetsRequestsFinish(t *testing.T) {
	s := newSite(t, func(o *Options) { o.Grace = patience })
	w := s.join(feed.Profile{Model: "m"})
	replied := sendAside(s.request("POST "+chat, strings.NewReader(hello)))
	held := s.fetch(w, 1)[0]
	go s.stop()
	s.eventually("the server takes no more", func() bool {
		ctx, cancel := context.WithTimeout(s.ctx, time.Second)
		defer cancel()
		return send(s.request("GET /readyz", nil).WithContext(ctx)).status != 200
	})
	fixture.Must(t, w.Report([]runner.Result{{ID: held.ID, Attempt: held.Attempt, Output: []byte("{}")}}))
	expect(t, (<-replied).status, 200)
}
