package auth

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
)

const (
	// serviceName, as a TLS server name, asks a Listener for proof of the token. It is never resolved.
	serviceName  = "token.lockstep.invalid"
	protocolHTTP = "http/1.1"
	protocolGRPC = "h2"
)

// serviceKey is shared by all the servers, workers and clients of one token.
func serviceKey(token []byte) *Key { return NewKey(token, serviceName) }

// ServiceTLS accepts only a Listener that holds the token, and proves to it that the caller does.
func ServiceTLS(token []byte) *tls.Config {
	config := serviceKey(token).ClientTLS()
	config.ServerName = serviceName
	return config
}

// DialGRPC opens a connection for gRPC under config.
func DialGRPC(ctx context.Context, address string, config *tls.Config) (net.Conn, error) {
	return dial(ctx, address, config, protocolGRPC)
}

func dial(ctx context.Context, address string, config *tls.Config, protocol string) (net.Conn, error) {
	config = config.Clone()
	config.NextProtos = []string{protocol}
	network := "tcp"
	if path, ok := strings.CutPrefix(address, unixPrefix+"/"); ok {
		network, address = "unix", "/"+path
	}
	conn, err := (&tls.Dialer{Config: config}).DialContext(ctx, network, address)
	if config.ServerName == serviceName && (errors.Is(err, ErrJob) || errors.As(err, new(tls.RecordHeaderError))) {
		err = ErrStranger
	}
	return conn, err
}

// ErrStranger is the error of dialling something that is no Listener.
var ErrStranger = errors.New("what answers there is not lockstep serve; check the address, and that no proxy between ends TLS")

// HTTPClient is a client that the Listener at an Address admits for its token. Whatever a URL's scheme and host, it
// goes there, sends nothing until the server has proved the token, and never sends the token. It uses no proxy.
func HTTPClient(address string, token []byte) *http.Client {
	config := ServiceTLS(token)
	connect := func(ctx context.Context, _, _ string) (net.Conn, error) {
		ctx, cancel := context.WithTimeout(ctx, greetingTimeout)
		defer cancel()
		return dial(ctx, address, config, protocolHTTP)
	}
	const idle = 64 // connections kept for concurrent callers
	return &http.Client{Transport: &http.Transport{DialContext: connect, DialTLSContext: connect, MaxIdleConnsPerHost: idle}}
}

// Address gives the HOST:PORT of a server that is named so, or by an http or https URL.
// For a Unix socket it gives unix:PATH, with an absolute path.
func Address(server string) (string, error) {
	if strings.HasPrefix(server, unixPrefix) {
		path, err := socketPath(server)
		return unixPrefix + path, err
	}
	full := server
	if !strings.Contains(server, "://") {
		full = "//" + server
	}
	u, err := url.Parse(full)
	if err == nil && u.User != nil {
		return "", errors.New("a server's URL takes no user or password; set " + TokenVar)
	}
	if err == nil && u.Hostname() != "" && u.RawQuery == "" && u.Fragment == "" {
		usual, known := map[string]string{"": "", "http": "80", "https": "443"}[u.Scheme]
		path := strings.Trim(u.Path, "/")
		if port := cmp.Or(u.Port(), usual); known && port != "" && (path == "" || path == "v1") {
			return net.JoinHostPort(u.Hostname(), port), nil
		}
	}
	return "", fmt.Errorf("%q does not name a server; write http://HOST:PORT or unix:PATH", server)
}
