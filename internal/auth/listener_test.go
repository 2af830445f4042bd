package auth

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

const (
	serverToken = "the token of the server under test"
	apiKey      = "a key for clients"
)

// serveVerdicts answers each request with whether it is admitted, or why not.
func serveVerdicts(t *testing.T, o ListenOptions) *Listener {
	return serveVerdictsAt(t, "127.0.0.1:0", o, connectionLimit())
}

func serveVerdictsAt(t *testing.T, address string, o ListenOptions, limit int) *Listener {
	o.Token, o.APIKeys = []byte(serverToken), []string{"another key", apiKey}
	l, err := listen(address, o, limit)
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{ConnContext: ConnContext, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		verdict := cmp.Or[any](l.Admit(r), "admitted")
		if r.Method == http.MethodPost { // it lasts until its body has come
			_, _ = io.Copy(io.Discard, r.Body)
		}
		fmt.Fprint(w, verdict)
	})}
	go server.Serve(l.HTTP()) //nolint:errcheck // it ends with Close
	t.Cleanup(func() {
		server.Close()
		l.Close()
	})
	return l
}

func ask(client *http.Client, url, authorization string) (string, error) {
	defer client.CloseIdleConnections()
	request, _ := http.NewRequest(http.MethodGet, url, nil)
	if authorization != "" {
		request.Header.Set("Authorization", authorization)
	}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), err
}

func operatorCertificate(t *testing.T) (ListenOptions, *http.Client) {
	cert, key, trusting := fixture.Certificate(t)
	return ListenOptions{CertFile: cert, KeyFile: key}, trusting
}

func TestAdmissionOnOnePort(t *testing.T) {
	o, trusting := operatorCertificate(t)
	address := serveVerdicts(t, o).Addr().String()
	plain, ours := &http.Client{Transport: &http.Transport{}}, HTTPClient(address, []byte(serverToken))
	for _, c := range []struct {
		client                      *http.Client
		scheme, authorization, want string
	}{
		{ours, "http", "", "admitted"},
		{ours, "https", "", "admitted"},
		{plain, "http", "Bearer " + serverToken, "admitted"},
		{plain, "http", "bearer " + apiKey, "admitted"},
		{plain, "http", "", "no key was given"},
		{plain, "http", "Bearer ", "no key was given"},
		{plain, "http", "Basic " + apiKey, "no key was given"},
		{plain, "http", "Bearer " + apiKey[1:], "the key is wrong"},
		{trusting, "https", "Bearer " + apiKey, "admitted"},
		{trusting, "https", "", "no key was given"},
	} {
		if got, err := ask(c.client, c.scheme+"://"+address, c.authorization); err != nil || !strings.HasPrefix(got, c.want) {
			t.Errorf("%s with %q: got %q, %v; want %q", c.scheme, c.authorization, got, err, c.want)
		}
	}
}

func TestPlainHTTPFromAnotherHostNeedsTheFlag(t *testing.T) {
	request := httptest.NewRequest(http.MethodGet, "/", nil) // from a documentation address, with no connection
	request.Header.Set("Authorization", "Bearer "+apiKey)
	if serveVerdicts(t, ListenOptions{}).Admit(request) == nil {
		t.Error("it was admitted")
	}
	if err := serveVerdicts(t, ListenOptions{AllowPlain: true}).Admit(request); err != nil {
		t.Error(err)
	}
}

func TestOurClientTellsAnImpostorNothing(t *testing.T) {
	record := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { t.Error("the impostor got", r.URL) })
	plain, secure := httptest.NewServer(record), httptest.NewTLSServer(record)
	defer plain.Close()
	defer secure.Close()
	for url, want := range map[string]error{
		plain.URL:  ErrStranger,
		secure.URL: ErrStranger,
		"http://" + serveVerdicts(t, ListenOptions{}).Addr().String(): ErrToken,
	} {
		if _, err := ask(HTTPClient(url[strings.Index(url, "//")+2:], []byte("the token of another user")), url, ""); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", url, err, want)
		}
	}
}

func TestOnlyTheTokenReachesTheWorkersBranch(t *testing.T) {
	o, _ := operatorCertificate(t)
	l := serveVerdicts(t, o)
	// One who holds an API key need not check the server.
	keyHolder := ServiceTLS([]byte(apiKey))
	keyHolder.VerifyConnection = nil
	if conn, err := DialGRPC(t.Context(), l.Addr().String(), keyHolder); err == nil {
		defer conn.Close()
		if _, err := conn.Read(make([]byte, 1)); err == nil || !strings.Contains(err.Error(), "bad certificate") {
			t.Fatal(err)
		}
	}
	for branch, config := range map[net.Listener]*tls.Config{l.Workers(): ServiceTLS([]byte(serverToken)), l.Probes(): {InsecureSkipVerify: true}} {
		conn, err := DialGRPC(t.Context(), l.Addr().String(), config)
		if err != nil {
			t.Fatal(err)
		}
		accepted, err := branch.Accept()
		if err != nil || accepted.RemoteAddr().String() != conn.LocalAddr().String() {
			t.Fatal(accepted, err)
		}
		conn.Close()
		accepted.Close()
	}
}

func TestListenRefusesWhatIsUnsafe(t *testing.T) {
	token := []byte(serverToken)
	for _, c := range []struct {
		address string
		options ListenOptions
		want    string
	}{
		{":0", ListenOptions{Token: token}, "--allow-plain-http"},
		{"0.0.0.0:0", ListenOptions{Token: token}, "--allow-plain-http"},
		{"8000", ListenOptions{Token: token}, "HOST:PORT"},
		{"127.0.0.1:0", ListenOptions{}, "needs a token"},
		{"127.0.0.1:0", ListenOptions{Token: token, APIKeys: []string{serverToken}}, "equals the token"},
		{"127.0.0.1:0", ListenOptions{Token: token, APIKeys: []string{""}}, "is empty"},
		{"127.0.0.1:0", ListenOptions{Token: token, CertFile: "cert"}, "go together"},
	} {
		l, err := Listen(c.address, c.options)
		if err == nil {
			l.Close()
		}
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), serverToken) {
			t.Errorf("%s: got %v, want %q", c.address, err, c.want)
		}
	}
}

func TestAddress(t *testing.T) {
	for server, want := range map[string]string{
		"node7:8000": "node7:8000", "http://node7:8000/": "node7:8000", "http://node7:8000/v1": "node7:8000",
		"https://node7": "node7:443", "HTTP://node7": "node7:80", "[::1]:80": "[::1]:80",
		"unix:/run/a": "unix:/run/a", "unix:///run/a": "unix:/run/a",
		"": "", "node7": "", ":8000": "", "ftp://node7:21": "", "http://node7:x": "", "http://node7/queue": "", "http://u:secret@node7": "",
	} {
		got, err := Address(server)
		if got != want || (err == nil) != (want != "") || err != nil && strings.Contains(err.Error(), "secret") {
			t.Errorf("%q: got %q, %v; want %q", server, got, err, want)
		}
	}
}
