// Package antgrid is the feed.Feed of an AntGrid scheduler.
//
// The scheduler pushes requests over a WebSocket. One connection lasts from before a model
// is loaded until the worker leaves, and is made again if it breaks. The protocol has two
// forms: the older numbers no request, so its answers must keep their order. Neither can cancel.
package antgrid

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"sync"

	"lockstep/internal/retry"
	"lockstep/source/feed"
)

// The environment variables that hold the secrets.
const (
	TokenVar    = "ANTGRID_TOKEN"
	PasswordVar = "ANTGRID_PASSWORD"
)

// Feed reaches one scheduler.
type Feed struct {
	Socket             *url.URL // from ParseServer
	Token              string   // unless there is a Username
	Username, Password string
	// Allowed gives the model to load for each name that the scheduler may assign. Nothing else is ever loaded.
	Allowed map[string]string
	// Describe gives the one device that the scheduler is told of.
	Describe func([]feed.Device) (name string, bytes int)
	Retry    retry.Policy

	once sync.Once
	link *link
}

// ParseServer returns the address of a scheduler's WebSocket.
func ParseServer(server string) (*url.URL, error) {
	u, err := url.Parse(server)
	if err == nil {
		u.Scheme = strings.Replace(u.Scheme, "ws", "http", 1)
	}
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.User != nil {
		return nil, errors.New("want a URL such as ws://HOST:3000/ws, with no password in it")
	}
	if strings.Trim(u.Path, "/") == "" {
		u.Path = "/ws"
	}
	return u, nil
}

// connect returns the process's link, once the scheduler has assigned it a model.
func (f *Feed) connect(ctx context.Context, o feed.Offer) (*link, string, error) {
	f.once.Do(func() { f.link = dial(f, o.Devices) })
	model, err := f.link.awaitModel(ctx)
	return f.link, model, err
}

func (f *Feed) allowed(name string) error {
	if _, ok := f.Allowed[name]; ok {
		return nil
	}
	return fmt.Errorf("the scheduler assigns the model %.100q, and only %q are allowed; see --allow-model", name, slices.Sorted(maps.Keys(f.Allowed)))
}

// Assign implements feed.Feed.
func (f *Feed) Assign(ctx context.Context, o feed.Offer) (feed.Orders, error) {
	_, model, err := f.connect(ctx, o)
	return feed.Orders{Model: model}, err
}

// Join implements feed.Feed.
func (f *Feed) Join(ctx context.Context, o feed.Offer) (feed.Session, error) {
	generates, err := o.Generates("an AntGrid scheduler")
	if err != nil {
		return nil, err
	}
	l, model, err := f.connect(ctx, o)
	if err != nil {
		return nil, err
	}
	if o.Assignable && model != o.Model && o.Replicas > 1 {
		return nil, feed.Refused(fmt.Errorf("the scheduler assigns both %s and %s to this worker's replicas; start a worker for each replica", o.Model, model))
	}
	return &session{l, generates}, nil
}
