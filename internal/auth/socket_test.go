package auth

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

func TestUnixSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	dead, err := net.ListenUnix("unix", &net.UnixAddr{Name: "s"})
	fixture.Must(t, err)
	dead.SetUnlinkOnClose(false)
	dead.Close()

	l := serveVerdictsAt(t, "unix:s", ListenOptions{}, connectionLimit())
	if info, err := os.Stat("s"); err != nil || info.Mode() != fs.ModeSocket|0o600 {
		t.Errorf("the socket is %v, %v", info, err)
	}
	if _, err := Listen("unix:s", ListenOptions{Token: []byte(serverToken)}); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a second server: %v", err)
	}
	plain := &http.Client{Transport: &http.Transport{DialContext: func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("unix", "s")
	}}}
	for _, c := range []struct {
		client              *http.Client
		authorization, want string
	}{
		{HTTPClient(l.URL(), []byte(serverToken)), "", "admitted"},
		{plain, "Bearer " + apiKey, "admitted"},
		{plain, "", "no key was given"},
	} {
		if got, err := ask(c.client, "http://localhost", c.authorization); err != nil || !strings.HasPrefix(got, c.want) {
			t.Errorf("with %q: got %q, %v; want %q", c.authorization, got, err, c.want)
		}
	}
	l.Close()
	if _, err := os.Lstat("s"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the socket is left: %v", err)
	}
}

func TestUnixSocketReplacesNoFile(t *testing.T) {
	t.Chdir(t.TempDir())
	l := serveVerdictsAt(t, "unix:notes", ListenOptions{}, connectionLimit())
	fixture.Must(t, os.WriteFile("draft", []byte("mine"), 0o600))
	fixture.Must(t, os.Rename("draft", "notes"))
	l.Close()
	for address, want := range map[string]string{
		"unix:notes":                       "is not a socket",
		"unix:":                            "names no socket",
		"unix:@name":                       "abstract",
		"unix:~/s":                         "$HOME",
		"unix:" + strings.Repeat("x", 108): "limit of 107 bytes",
	} {
		if _, err := Listen(address, ListenOptions{Token: []byte(serverToken)}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", address, err, want)
		}
	}
	if text, err := os.ReadFile("notes"); string(text) != "mine" {
		t.Errorf("the file holds %q, %v", text, err)
	}
}
