package antgrid

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/coder/websocket"

	"lockstep/runner"
	"lockstep/source/feed"
)

const (
	mostWaiting   = 1024
	mostHeldBytes = 512 << 20 // of the requests that wait, or whose answers do
	mostUnsent    = 4 * mostWaiting
	closePatience = 5 * time.Second
)

// await does not call ready once ctx or the link has ended.
func (l *link) await(ctx context.Context, ready func() bool) error {
	if err := cmp.Or(ctx.Err(), context.Cause(l.alive)); err != nil {
		return err
	}
	return l.mu.Await(ctx, l.alive, ready)
}

func (l *link) accept(c *connection, m *message) (err error) {
	r := readRequest(c, m)
	l.mu.Update(func() {
		if c.name == "" || l.Allowed[c.name] != l.model {
			r.failure = &runner.Failure{Message: "the worker has not loaded that model yet"}
		}
		l.supersede(r)
		held := r.size()
		for _, other := range slices.Concat(l.waiting, l.unsent) {
			held += other.size()
		}
		switch {
		case len(l.unsent) >= mostUnsent:
			err = fmt.Errorf("the scheduler has left %d answers unread", mostUnsent)
		case len(l.waiting) < mostWaiting && held <= mostHeldBytes:
			l.waiting = append(l.waiting, r)
		case r.ordered():
			err = fmt.Errorf("the scheduler has sent over %d requests or %d MiB that wait", mostWaiting, mostHeldBytes>>20)
		default:
			r.params, r.history = nil, nil
			if r.input != nil {
				r.input = quote("") // the answer's form depends only on there being one
			}
			l.finish(r, nil, &runner.Failure{Message: "the worker has too many requests"})
		}
	})
	return err
}

// supersede silences the requests of earlier connections that have r's tid. A scheduler that
// has restarted may number its requests anew, and would take their answers for r's. It needs the lock.
func (l *link) supersede(r *request) {
	for _, old := range slices.AppendSeq(slices.Concat(l.waiting, l.unsent), maps.Values(l.running)) {
		if !r.ordered() && old.conn != r.conn && bytes.Equal(old.tid, r.tid) && bytes.Equal(old.servername, r.servername) {
			old.superseded = true
		}
	}
}

// finish needs the lock, as does post.
func (l *link) finish(r *request, output []byte, failure *runner.Failure) {
	if r.ended, r.output, r.failure = true, output, failure; failure != nil {
		l.Retry.Log.Warn("request failed", "tid", string(r.tid), "cause", r.cause())
	}
	l.post(r)
}

// post has a request's latest state sent. Each says all the text so far, so a slow reader just gets fewer.
func (l *link) post(r *request) {
	if !r.posted {
		r.posted, l.unsent = true, append(l.unsent, r)
	}
}

// sendAnswers leaves what it could not write for the next connection.
func (l *link) sendAnswers(ctx context.Context, c *connection) error {
	for {
		var r *request
		var state request
		if err := l.await(ctx, func() bool {
			if len(l.unsent) > 0 {
				r, state = l.unsent[0], *l.unsent[0]
			}
			return r != nil
		}); err != nil {
			return err
		}
		if !state.superseded && (!r.ordered() || r.conn == c) { // else it would pass for another's answer
			for _, response := range state.responses() {
				if err := c.send(ctx, response); err != nil {
					return err
				}
			}
		}
		l.mu.Update(func() {
			if len(l.unsent) == 0 || l.unsent[0] != r { // the next connection was quicker
				return
			}
			l.unsent[0] = nil // so that it can be freed
			if l.unsent, r.posted = l.unsent[1:], false; r.ended != state.ended || len(r.text) != len(state.text) {
				l.post(r)
			}
		})
	}
}

// session is a link with ranks to run its requests.
type session struct {
	*link
	generates bool // they are a language model's, and not a handler's
}

func (s *session) Orders() <-chan feed.Orders { return s.orders }

func (s *session) Fetch(ctx context.Context, limit int) (subtasks []runner.Subtask, err error) {
	for len(subtasks) == 0 && err == nil {
		if err = s.await(ctx, s.canStart); err == nil {
			s.mu.Update(func() { subtasks = s.start(limit) })
		}
	}
	return subtasks, err
}

func (s *session) canStart() bool {
	return len(s.waiting) > 0 && (!s.waiting[0].ordered() || len(s.running) == 0)
}

func (s *session) start(limit int) (subtasks []runner.Subtask) {
	for len(subtasks) < limit && s.canStart() {
		r := s.waiting[0]
		if s.waiting[0], s.waiting = nil, s.waiting[1:]; r.superseded || r.ordered() && r.conn != s.conn {
			continue
		}
		subtask := runner.Subtask{Payload: r.params}
		if s.generates && r.failure == nil {
			subtask.Payload, r.failure = r.chat()
			subtask.Stream = r.streams
		}
		if r.failure != nil {
			s.finish(r, nil, r.failure)
			continue
		}
		s.count++
		subtask.ID = string(r.tid) + "#" + strconv.Itoa(s.count)
		s.running[subtask.ID], subtasks = r, append(subtasks, subtask)
	}
	return subtasks
}

// Partial implements rank.Listener.
func (s *session) Partial(id string, _ int, chunk []byte) {
	text := choiceText(chunk)
	if text == "" {
		return
	}
	s.mu.Update(func() {
		if r := s.running[id]; r != nil && r.streams {
			r.text = append(r.text, text...)
			s.post(r)
		}
	})
}

func (s *session) Report(results []runner.Result) error {
	s.mu.Update(func() {
		for _, result := range results {
			r := s.running[result.ID]
			if delete(s.running, result.ID); r == nil { // Close has answered it
				continue
			}
			if s.generates && r.lift(result.Failure) {
				s.waiting = slices.Insert(s.waiting, 0, r)
			} else if s.generates && result.Failure == nil {
				s.finish(r, quote(choiceText(result.Output)), nil)
			} else {
				s.finish(r, result.Output, result.Failure)
			}
		}
	})
	return nil
}

// Close answers every request that is left with a failure, so that no client waits for ever.
func (s *session) Close() error {
	defer s.end(errors.New("the worker has left"))
	s.mu.Update(func() {
		for _, r := range s.running {
			s.finish(r, nil, runner.Interrupted)
		}
		for _, r := range s.waiting {
			s.finish(r, nil, runner.Interrupted)
		}
		clear(s.running)
		s.waiting = nil
	})
	ctx, cancel := context.WithTimeout(context.Background(), closePatience)
	defer cancel()
	_ = s.await(ctx, func() bool { return len(s.unsent) == 0 }) // what is left is counted next
	s.mu.Lock()
	conn, unsent := s.conn, len(s.unsent)
	s.mu.Unlock()
	if unsent > 0 {
		s.Retry.Log.Error("the scheduler is away, so the last answers are lost", "answers", unsent)
	} else if conn != nil {
		s.leaving.Store(true)
		_ = conn.Close(websocket.StatusGoingAway, "") // all is sent
	}
	return nil
}
