package antgrid

import (
	"context"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/coder/websocket"

	"lockstep/internal/retry"
	"lockstep/source/feed"
)

// login opens a socket and introduces the worker. With a password it gets a new token each time, since one may expire.
func (l *link) login(ctx context.Context) (*connection, error) {
	// A redirect would take the password elsewhere.
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	hello := object{"type": typeLogin, "authorization": l.Token, "device": l.device, "devicemem": l.memory}
	if l.Username != "" {
		token, err := l.fetchToken(ctx, client)
		if err != nil {
			return nil, err
		}
		hello["authorization"], hello["devicemem"] = token, strconv.Itoa(l.memory)
	}
	socket, _, err := websocket.Dial(ctx, l.Socket.String(), &websocket.DialOptions{HTTPClient: client})
	if err != nil {
		return nil, err
	}
	socket.SetReadLimit(mostFrameBytes)
	c := &connection{Conn: socket, state: "Ready"}
	return c, c.send(ctx, hello) // a write that fails closes the socket
}

func (l *link) fetchToken(ctx context.Context, client *http.Client) (string, error) {
	form := url.Values{"username": {l.Username}, "password": {l.Password}}
	r, err := http.NewRequestWithContext(ctx, http.MethodPost, l.Socket.ResolveReference(&url.URL{Path: "login"}).String(), strings.NewReader(form.Encode()))
	if err != nil {
		return "", err
	}
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	response, err := client.Do(r)
	if err != nil {
		return "", err
	}
	response.Body.Close()
	switch token, code := response.Header.Get("Authorization"), response.StatusCode; {
	case code >= http.StatusInternalServerError, code == http.StatusTooManyRequests:
		return "", fmt.Errorf("the login is answered with %s", response.Status)
	case token == "" || code >= http.StatusBadRequest:
		return "", retry.Final(feed.Refused(fmt.Errorf("the scheduler gives %q no token (%s); check --username and the password", l.Username, response.Status)))
	default:
		return token, nil
	}
}
