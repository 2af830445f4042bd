// Package httpapi is a server's HTTP side: OpenAI's files, batches and completions, and Lockstep's tasks.
//
// It keeps no state, and acknowledges only what the store has made durable. Every error has
// OpenAI's shape. The exported types are the JSON of the calls that service/client makes.
package httpapi

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/sync/semaphore"
	"golang.org/x/sync/singleflight"

	"lockstep/internal/blob"
	"lockstep/internal/excerpt"
	"lockstep/service/dispatch"
	"lockstep/service/pipeline"
	"lockstep/service/store"
	"lockstep/text/openai"
)

// Limits that no flag changes.
const (
	MaxBodyBytes = 16 << 20 // of a request to a model, or of new tasks
	maxCallBytes = 1 << 20  // of any other body but an upload
	MaxTasks     = 10_000   // in one call
	maxHeader    = 64 << 10
	idleTimeout  = 2 * time.Minute
)

// Options is what the API serves, and its limits. All of it is required.
type Options struct {
	Store     *store.Store
	Data      blob.Store
	Fleet     *dispatch.Dispatcher
	Models    []string // the first answers the requests that name none
	Pipelines map[string]*pipeline.Pipeline
	Metrics   http.Handler

	// Admit says why a request's sender is not let in.
	Admit func(*http.Request) error
	// Starting says whether the local worker is on its way, and with which model, if any.
	Starting func() (model string, starting bool)
	// Stopping is closed when the server begins to shut down.
	Stopping <-chan struct{}

	MaxFileBytes int64
	MaxRequests  int           // in progress at once
	WorkerWait   time.Duration // of an interactive request, for a worker that has yet to load its model
	Patience     time.Duration // with a client, for its headers, and for each stride of a body or a response

	Log hclog.Logger
}

type api struct {
	Options
	inProgress       chan struct{}
	bodies, answers  *memory
	turns, hugeTurns *semaphore.Weighted // in bytes, of the large bodies that are being worked on
	probes           singleflight.Group
	roster           roster
}

// handler returns what to send as JSON, or nil if it has written the response itself.
type handler func(http.ResponseWriter, *http.Request) (any, error)

// methods is the handlers of one path.
type methods map[string]handler

// New returns a server that has yet to Serve.
func New(o Options) *http.Server {
	a := &api{Options: o, inProgress: make(chan struct{}, o.MaxRequests)}
	a.bodies, a.answers = newMemory(o.MaxRequests), newMemory(o.MaxRequests)
	a.turns, a.hugeTurns = semaphore.NewWeighted(turnBytes), semaphore.NewWeighted(hugeTurnBytes)
	mux := http.NewServeMux()
	mux.Handle("/health", a.serve(methods{"GET": a.ready}.choose)) // as in vLLM, where it means that requests can be sent
	mux.Handle("/healthz", a.serve(methods{"GET": a.health}.choose))
	mux.Handle("/readyz", a.serve(methods{"GET": a.ready}.choose))
	mux.Handle("/", a.serve(a.guard(func(_ http.ResponseWriter, r *http.Request) (any, error) {
		return nil, refuse(http.StatusNotFound, "unknown_url", "", "there is nothing at %s", excerpt.Quote(r.URL.Path))
	})))
	for _, path := range slices.Concat(openai.PoolingURLs(), openai.Aliases()) {
		mux.Handle(path, a.serve(a.guard(methods{"POST": a.interact}.choose)))
	}
	for path, m := range map[string]methods{
		openai.ChatURL:        {"POST": a.interact},
		openai.CompletionsURL: {"POST": a.interact},

		"/v1/models": {"GET": a.listModels},

		"/v1/files":              {"POST": a.upload, "GET": a.listFiles},
		"/v1/files/{id}":         {"GET": a.getFile, "DELETE": a.deleteFile},
		"/v1/files/{id}/content": {"GET": a.fileContent},

		"/v1/batches":             {"POST": a.createBatch, "GET": a.listBatches},
		"/v1/batches/{id}":        {"GET": a.getBatch},
		"/v1/batches/{id}/cancel": {"POST": a.cancelBatch},

		"/v1/tasks":                   {"POST": a.submit, "GET": a.listTasks},
		"/v1/tasks/wait":              {"POST": a.waitForTasks},
		"/v1/tasks/{id}":              {"GET": a.getTask},
		"/v1/tasks/{id}/cancel":       {"POST": a.changeTask(o.Store.Cancel)},
		"/v1/tasks/{id}/resume":       {"POST": a.changeTask(o.Store.Resume)},
		"/v1/tasks/{id}/files/{name}": {"GET": a.taskFile},
		"/v1/status":                  {"GET": a.status},
		"/metrics":                    {"GET": a.metrics},
	} {
		mux.Handle(path, a.serve(a.guard(m.choose)))
	}
	// A model's name may be a folder's path, which the mux would clean and redirect.
	model := a.serve(a.guard(methods{"GET": a.getModel}.choose))
	all := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.URL.Path, modelPrefix) {
			model(w, r)
		} else {
			mux.ServeHTTP(w, r)
		}
	})
	return &http.Server{
		Handler: all, MaxHeaderBytes: maxHeader, IdleTimeout: idleTimeout,
		// These cover what net/http reads and writes by itself. A handler's reads and writes renew them.
		ReadTimeout: o.Patience, WriteTimeout: o.Patience,
		ErrorLog: o.Log.StandardLogger(&hclog.StandardLoggerOptions{ForceLevel: hclog.Warn}),
	}
}

func (m methods) choose(w http.ResponseWriter, r *http.Request) (any, error) {
	method := r.Method
	if method == http.MethodHead {
		method = http.MethodGet
	}
	if h := m[method]; h != nil {
		return h(w, r)
	}
	allowed := strings.Join(slices.Sorted(maps.Keys(m)), ", ")
	w.Header().Set("Allow", allowed)
	return nil, refuse(http.StatusMethodNotAllowed, "method_not_allowed", "", "%s takes only %s", excerpt.Quote(r.URL.Path), allowed)
}

// guard lets through the requests that have a key, while there is room.
func (a *api) guard(h handler) handler {
	return func(w http.ResponseWriter, r *http.Request) (any, error) {
		if err := a.Admit(r); err != nil {
			w.Header().Set("WWW-Authenticate", "Bearer")
			w.Header().Set("Connection", "close")
			return nil, refuse(http.StatusUnauthorized, "invalid_api_key", "", "%v", err)
		}
		select {
		case a.inProgress <- struct{}{}:
			defer func() { <-a.inProgress }()
			return h(w, r)
		default:
			return nil, refuse(http.StatusTooManyRequests, "too_many_requests", "",
				"%d requests are in progress, which is all that the server's --max-requests and its limit on open files allow; try again later, or send a batch", a.MaxRequests)
		}
	}
}

func (a *api) serve(h handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		r, end := withEnd(r)
		defer end()
		w, r = pace(w, r, a.Patience)
		w.Header().Set("X-Content-Type-Options", "nosniff")
		answer, err := h(w, r)
		if err == nil && answer != nil {
			err = writeJSON(w, http.StatusOK, answer)
		}
		if err != nil {
			a.explain(r, err).write(w)
		}
	}
}

// untilStopping is a request's context, which ends with ErrStopping as soon as the server begins to shut down.
func (a *api) untilStopping(r *http.Request) (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(r.Context())
	go func() {
		select {
		case <-a.Stopping:
			cancel(ErrStopping)
		case <-ctx.Done():
		}
	}()
	return ctx, func() { cancel(nil) }
}
