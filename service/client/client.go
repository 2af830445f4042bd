// Package client calls a server's task API as the holder of its token.
//
// The server proves that it holds the token before anything is sent, and the token itself is never sent.
// A refusal is an *httpapi.Error.
package client

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/auth"
	"lockstep/internal/retry"
	"lockstep/service/httpapi"
	"lockstep/service/store"
)

const (
	// answerTimeout is how long a server may take to begin an answer, beyond what it was asked to wait.
	answerTimeout = time.Minute
	pollSeconds   = 30
	outage        = 10 * time.Minute // that a wait rides out
	startPoll     = 100 * time.Millisecond
	startOutage   = 30 * time.Second // that a server may take to open its port
	tasksAtOnce   = 1000
)

// Client is safe for concurrent use.
type Client struct {
	address string
	http    *http.Client
	// Log is told why a wait has to ask again. It starts as a silent one.
	Log hclog.Logger
}

// New connects to nothing yet.
func New(server string, token []byte) (*Client, error) {
	address, err := auth.Address(server)
	if err != nil {
		return nil, err
	}
	c := &Client{address: address, http: auth.HTTPClient(address, token), Log: hclog.NewNullLogger()}
	c.http.Transport.(*http.Transport).ResponseHeaderTimeout = pollSeconds*time.Second + answerTimeout
	return c, nil
}

// send returns the body of a success.
func (c *Client) send(ctx context.Context, method, path string, header http.Header, body io.Reader) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://lockstep"+path, body)
	if err != nil {
		return nil, err
	}
	request.Header = header
	response, err := c.http.Do(request)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return nil, fmt.Errorf("the server at %s: %w", c.address, failed.Err)
	} else if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	refusal := httpapi.ErrorBody{Error: &httpapi.Error{Status: response.StatusCode, Message: "the server answered " + response.Status}}
	_ = json.NewDecoder(response.Body).Decode(&refusal) // else the status says it
	return nil, refusal.Error
}

func decode[T any](body io.ReadCloser, err error) (answer T, _ error) {
	if err != nil {
		return answer, err
	}
	defer body.Close()
	data, err := io.ReadAll(body) // to its end, so that the connection is used again
	if err == nil {
		err = json.Unmarshal(data, &answer)
	}
	return answer, err
}

func call[T any](ctx context.Context, c *Client, method, path string, request any) (answer T, err error) {
	var body bytes.Buffer
	if request != nil {
		encoder := json.NewEncoder(&body)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(request); err != nil {
			return answer, err
		}
	}
	return decode[T](c.send(ctx, method, path, http.Header{"Content-Type": {"application/json"}}, &body))
}

// AwaitReady returns once the server has proved the token and is ready. It waits for as long as the server says that
// it is starting, and for a while if nothing answers. It fails at once if what answers does not hold the token.
func (c *Client) AwaitReady(ctx context.Context) error {
	var failing time.Time // since when
	for {
		_, err := call[struct{}](ctx, c, http.MethodGet, "/readyz", nil)
		refusal, answered := errors.AsType[*httpapi.Error](err)
		switch {
		case err == nil, errors.Is(err, auth.ErrToken), errors.Is(err, auth.ErrStranger):
			return err
		case answered && refusal.Code == httpapi.CodeStarting:
			failing = time.Time{}
		case failing.IsZero():
			failing = time.Now()
		case time.Since(failing) > startOutage:
			return err
		}
		select {
		case <-time.After(startPoll):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Status returns the queues and the workers.
func (c *Client) Status(ctx context.Context) (httpapi.Status, error) {
	return call[httpapi.Status](ctx, c, http.MethodGet, "/v1/status", nil)
}

// Submit queues s.Tasks, however many, in several calls if need be. With an error, it returns the ids of those that are queued.
func (c *Client) Submit(ctx context.Context, s httpapi.Submission) (all httpapi.Receipt, err error) {
	for left := s.Tasks; len(left) > 0; left = left[len(s.Tasks):] {
		n := 0
		for size := 0; n < min(len(left), tasksAtOnce); n++ {
			if size += len(left[n].Params) + len(left[n].Key); n > 0 && size > httpapi.MaxBodyBytes/2 {
				break
			}
		}
		s.Tasks = left[:n]
		receipt, err := call[httpapi.Receipt](ctx, c, http.MethodPost, "/v1/tasks", s)
		if err != nil {
			return all, err
		}
		all = httpapi.Receipt{IDs: append(all.IDs, receipt.IDs...), Unserved: receipt.Unserved}
	}
	return all, nil
}

// Tasks shows tasks to visit, in the order of ids. With wait, each has ended by then, and a server that goes away is waited for too.
func (c *Client) Tasks(ctx context.Context, ids []int64, wait bool, visit func(httpapi.Task) error) error {
	for most := tasksAtOnce; len(ids) > 0; {
		some := ids[:min(most, len(ids))]
		// The first call does not wait, so that a wrong address or id is told at once.
		tasks, err := c.poll(ctx, some, 0)
		for err == nil && len(tasks) > 0 {
			if wait && !tasks[0].Status.Ended() {
				tasks, err = c.pollPatiently(ctx, some[len(some)-len(tasks):])
			} else {
				ids, tasks, err = ids[1:], tasks[1:], visit(tasks[0])
			}
		}
		if e, ok := errors.AsType[*httpapi.Error](err); ok && e.Status == http.StatusRequestEntityTooLarge && len(some) > 1 {
			most = len(some) / 2
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (c *Client) poll(ctx context.Context, ids []int64, seconds int) ([]httpapi.Task, error) {
	list, err := call[httpapi.List[httpapi.Task]](ctx, c, http.MethodPost, "/v1/tasks/wait", httpapi.Wait{IDs: ids, Seconds: seconds})
	return list.Data, err
}

func (c *Client) pollPatiently(ctx context.Context, ids []int64) (tasks []httpapi.Task, err error) {
	err = retry.Policy{Outage: outage, Log: c.Log}.Do(ctx, "reach the server", func() (err error) {
		tasks, err = c.poll(ctx, ids, pollSeconds)
		if e, ok := errors.AsType[*httpapi.Error](err); ok && e.Status < http.StatusTooManyRequests || errors.Is(err, auth.ErrToken) {
			return retry.Final(err)
		}
		return err
	})
	return tasks, err
}

// List returns up to limit tasks, newest first, without their data. An empty status is any.
func (c *Client) List(ctx context.Context, status string, limit int) (tasks []httpapi.Task, more bool, err error) {
	query := url.Values{"status": {status}}
	for more = true; more && len(tasks) < limit; {
		query.Set("limit", strconv.Itoa(min(limit-len(tasks), tasksAtOnce)))
		page, err := call[httpapi.List[httpapi.Task]](ctx, c, http.MethodGet, "/v1/tasks?"+query.Encode(), nil)
		if err != nil {
			return nil, false, err
		}
		if tasks, more = append(tasks, page.Data...), page.HasMore; more {
			query.Set("after", strconv.FormatInt(tasks[len(tasks)-1].ID, 10))
		}
	}
	return tasks, more, nil
}

// Change does "cancel" or "resume" to a task.
func (c *Client) Change(ctx context.Context, id int64, verb string) (httpapi.Task, error) {
	return call[httpapi.Task](ctx, c, http.MethodPost, fmt.Sprintf("/v1/tasks/%d/%s", id, verb), nil)
}

// Upload stores a file as a task's input, and returns its id. With a key, the same bytes get the same id again.
func (c *Client) Upload(ctx context.Context, path, key string) (string, error) {
	file, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer file.Close()
	header := http.Header{}
	if key != "" {
		digest := sha256.New()
		fmt.Fprintf(digest, "%q", key)
		if _, err = io.Copy(digest, file); err == nil {
			_, err = file.Seek(0, io.SeekStart)
		}
		if err != nil {
			return "", err
		}
		header.Set("Idempotency-Key", hex.EncodeToString(digest.Sum(nil)))
	}
	// The file is streamed between the form's opening and its closing. Writes to a buffer cannot fail.
	var framing bytes.Buffer
	form := multipart.NewWriter(&framing)
	_ = form.WriteField("purpose", store.PurposeTask)
	_, _ = form.CreateFormFile("file", filepath.Base(path))
	opening := int64(framing.Len())
	_ = form.Close()
	header.Set("Content-Type", form.FormDataContentType())
	stored, err := decode[httpapi.File](c.send(ctx, http.MethodPost, "/v1/files", header, io.MultiReader(io.LimitReader(&framing, opening), file, &framing)))
	return stored.ID, err
}

// Download opens a file that a task has made.
func (c *Client) Download(ctx context.Context, id int64, name string) (io.ReadCloser, error) {
	return c.send(ctx, http.MethodGet, fmt.Sprintf("/v1/tasks/%d/files/%s", id, url.PathEscape(name)), http.Header{}, nil)
}
