package httpapi

import (
	"context"
	"math"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"lockstep/service/batches"
	"lockstep/service/dispatch"
)

const modelPrefix = "/v1/models/"

// recent is the age of a list of workers that is as good as new, since they beat about that often.
const recent = time.Second

// roster is the last list of workers, which many requests share.
type roster struct {
	mu      sync.Mutex
	workers []dispatch.Worker
	asked   time.Time
}

// workers lists the workers as they were at most age ago. The list must not be modified.
func (a *api) workers(ctx context.Context, age time.Duration) ([]dispatch.Worker, error) {
	now, r := time.Now(), &a.roster
	r.mu.Lock()
	workers, fresh := r.workers, now.Sub(r.asked) < age
	r.mu.Unlock()
	if fresh {
		return workers, nil
	}
	workers, err := a.Fleet.Workers(ctx)
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil && now.After(r.asked) {
		r.workers, r.asked = workers, now
	}
	return workers, err
}

// catalog is the server's models, and then those that workers have brought.
func (a *api) catalog(workers []dispatch.Worker) batches.Catalog {
	c := batches.Catalog{Names: slices.Clone(a.Models)}
	for _, w := range workers {
		if w.Model != "" && !slices.Contains(c.Names, w.Model) {
			c.Names = append(c.Names, w.Model)
		}
	}
	if len(a.Models) > 0 || len(c.Names) == 1 {
		c.Default = c.Names[0]
	}
	return c
}

// chooseModel gives the model that answers a request for name, which may be empty.
func (a *api) chooseModel(workers []dispatch.Worker, name string) (string, error) {
	model, failure := a.catalog(workers).Choose(name)
	if failure != nil {
		return "", refuse(http.StatusNotFound, failure.Code, failure.Param, "%s", failure.Message)
	}
	return model, nil
}

type modelObject struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	OwnedBy string `json:"owned_by"`
}

func showModel(name string) modelObject {
	return modelObject{ID: name, Object: "model", OwnedBy: "lockstep"}
}

func (a *api) listModels(_ http.ResponseWriter, r *http.Request) (any, error) {
	workers, err := a.workers(r.Context(), 0)
	return listOf(a.catalog(workers).Names, math.MaxInt, showModel), err
}

func (a *api) getModel(_ http.ResponseWriter, r *http.Request) (any, error) {
	workers, err := a.workers(r.Context(), 0)
	if err != nil {
		return nil, err
	}
	name, served := strings.TrimPrefix(r.URL.Path, modelPrefix), a.catalog(workers).Names
	if !slices.Contains(served, name) { // a client may have cleaned the path, as of ./folder
		if at := slices.IndexFunc(served, func(s string) bool { return path.Clean("/"+s) == path.Clean("/"+name) }); at >= 0 {
			name = served[at]
		}
	}
	model, err := a.chooseModel(workers, name)
	return showModel(model), err
}
