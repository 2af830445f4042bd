package metrics

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"syscall"
)

// ErrNoJob says that nothing runs at an address, or writes a file.
var ErrNoJob = errors.New("no job is running")

// Find returns a way to read the reports of one host of a job. target is its --metrics-addr,
// with or without http:// and a path, or the output file of a run on this host.
func Find(target string) func(context.Context) (Report, error) {
	address := target
	if u, err := url.Parse(target); err == nil && u.Scheme == "http" {
		address = u.Host
	}
	if address, err := Address(address); err == nil && !strings.Contains(address, "/") {
		return func(ctx context.Context) (Report, error) { return get(ctx, address) }
	}
	return func(context.Context) (Report, error) {
		l, err := fetchLedger(outputName(target))
		if gone(err) {
			return Report{}, fmt.Errorf("%w on this host, as this user, with the output %s", ErrNoJob, target)
		} else if err != nil {
			return Report{}, err
		}
		defer l.close()
		return l.report(), nil
	}
}

func gone(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, io.EOF)
}

func get(ctx context.Context, address string) (r Report, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/status", nil)
	if err != nil {
		return r, err
	}
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request) // with no proxy, and following no redirect
	if gone(err) {
		return r, fmt.Errorf("%w with --metrics-addr %s", ErrNoJob, address)
	} else if err != nil {
		return r, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK || json.NewDecoder(io.LimitReader(response.Body, 16<<20)).Decode(&r) != nil || r.Started.IsZero() {
		return Report{}, fmt.Errorf("%s is not the --metrics-addr of a job; for a server, give --server", address)
	}
	return r, nil
}
