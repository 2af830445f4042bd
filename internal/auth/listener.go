package auth

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"golang.org/x/time/rate"
)

const (
	// greetingTimeout bounds what a peer that says nothing can hold.
	greetingTimeout = 10 * time.Second
	acceptPause     = 100 * time.Millisecond // after Accept fails, as it does without file descriptors

	tlsRecord    = "\x16"
	http2Preface = "PRI"
)

// ListenOptions configures a Listener.
type ListenOptions struct {
	Token   []byte
	APIKeys []string // admit HTTP clients, and no worker
	// CertFile and KeyFile are the operator's certificate, for clients that do not hold the token.
	CertFile, KeyFile string
	// AllowPlain accepts secrets over plain HTTP from other hosts.
	AllowPlain bool
	Log        hclog.Logger // may be nil
}

// Listener is a server's one port. It sorts connections by their first bytes, so
// that HTTP and gRPC each keep their own server, and only a peer that has proved
// the token ever reaches the one for workers.
type Listener struct {
	options  ListenOptions
	port     net.Listener
	key      *Key
	operator *certificate // may be nil
	conns    *connections

	open                  context.Context
	stop                  context.CancelFunc
	http, workers, probes *branch
}

// Listen opens a port at HOST:PORT, or a socket at unix:PATH.
func Listen(address string, o ListenOptions) (*Listener, error) {
	return listen(address, o, connectionLimit())
}

func listen(address string, o ListenOptions, limit int) (_ *Listener, err error) {
	if err := o.checkSecrets(); err != nil {
		return nil, err
	}
	o.Log = cmp.Or(o.Log, hclog.NewNullLogger())
	l := &Listener{options: o, key: serviceKey(o.Token), conns: newConnections(limit, o.Log)}
	if (o.CertFile == "") != (o.KeyFile == "") {
		return nil, errors.New("--tls-cert and --tls-key go together")
	}
	if o.CertFile != "" {
		if l.operator, err = loadCertificate(o.CertFile, o.KeyFile, o.Log); err != nil {
			return nil, err
		}
	}
	if l.port, err = l.bind(address); err != nil {
		return nil, err
	}
	l.open, l.stop = context.WithCancel(context.Background())
	l.http, l.workers, l.probes = l.newBranch(), l.newBranch(), l.newBranch()
	go l.accept()
	return l, nil
}

func (l *Listener) bind(address string) (net.Listener, error) {
	if strings.HasPrefix(address, unixPrefix) {
		path, err := socketPath(address)
		if err != nil {
			return nil, err
		}
		return listenUnix(path)
	}
	resolved, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("listen on %q, which should be HOST:PORT or unix:PATH: %w", address, err)
	}
	if !resolved.IP.IsLoopback() && l.operator == nil && !l.options.AllowPlain {
		return nil, fmt.Errorf("%s is not a loopback address, so HTTP clients would send their keys in the clear; give --tls-cert and --tls-key, or --allow-plain-http on a network that you trust", address)
	}
	return net.ListenTCP("tcp", resolved)
}

// URL is what a command on this host gives as --server.
func (l *Listener) URL() string {
	bound, ok := l.Addr().(*net.TCPAddr)
	if !ok {
		return unixPrefix + l.Addr().String()
	}
	at := *bound
	if at.IP.IsUnspecified() {
		at.IP = net.IPv4(127, 0, 0, 1)
	}
	return "http://" + at.String()
}

// Capacity is how many connections may be open at once, which follows from the limit on open files.
func (l *Listener) Capacity() int { return l.conns.limit }

// Addr is the address of the port.
func (l *Listener) Addr() net.Addr { return l.port.Addr() }

// HTTP gives the HTTP/1.1 connections, plain or under TLS, from anyone. See Admit.
func (l *Listener) HTTP() net.Listener { return l.http }

// Workers gives the gRPC connections whose peer has proved the token. They are under TLS already.
func (l *Listener) Workers() net.Listener { return l.workers }

// Probes gives the gRPC connections of anyone else, who may only ask about health.
func (l *Listener) Probes() net.Listener { return l.probes }

// Close closes the port. Connections that were accepted from it stay open.
func (l *Listener) Close() error {
	l.stop()
	return l.port.Close()
}

func (l *Listener) accept() {
	warning := rate.Sometimes{Interval: warnEvery}
	for l.open.Err() == nil {
		raw, err := l.port.Accept()
		if err == nil {
			go l.greet(l.conns.add(raw))
			l.conns.makeRoom(l.open)
		} else if l.open.Err() == nil {
			warning.Do(func() { l.options.Log.Warn("cannot accept a connection", "error", err) })
			if !l.conns.evict(true) {
				time.Sleep(acceptPause)
			}
		}
	}
}

// greet hands a new connection to its branch, or closes it.
func (l *Listener) greet(plain *conn) {
	sorted, to, err := l.sort(plain)
	if err != nil {
		l.options.Log.Debug("refused a connection", "peer", plain.RemoteAddr(), "error", err)
	}
	if err != nil || !to.offer(sorted) {
		plain.Close()
	}
}

func (l *Listener) sort(plain *conn) (net.Conn, *branch, error) {
	ctx, cancel := context.WithTimeout(l.open, greetingTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { plain.Close() })()

	start, err := plain.reader.Peek(len(http2Preface))
	switch {
	case err != nil:
		return nil, nil, err
	case string(start) == http2Preface:
		return plain, l.probes, nil
	case string(start[:1]) != tlsRecord:
		return plain, l.http, nil
	}
	secure := tls.Server(plain, &tls.Config{GetConfigForClient: l.configFor})
	if err := secure.HandshakeContext(ctx); err != nil {
		return nil, nil, err
	}
	switch state := secure.ConnectionState(); {
	case state.NegotiatedProtocol != protocolGRPC:
		return secure, l.http, nil
	case l.key.verify(state) == nil:
		plain.use() // for as long as it is open
		return secure, l.workers, nil
	default:
		return secure, l.probes, nil
	}
}

func (l *Listener) configFor(hello *tls.ClientHelloInfo) (*tls.Config, error) {
	var config *tls.Config
	switch {
	case hello.ServerName == serviceName:
		config = l.key.ServerTLS()
	case l.operator != nil:
		config = &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{l.operator.current()}}
	default:
		return nil, errors.New("it asks for TLS, and there is no --tls-cert")
	}
	// An HTTP client that offers h2 offers HTTP/1.1 too. A gRPC client does not.
	config.NextProtos = []string{protocolGRPC}
	if slices.Contains(hello.SupportedProtos, protocolHTTP) {
		config.NextProtos = []string{protocolHTTP}
	}
	return config, nil
}

// branch is the connections of one kind. Closing it leaves the others open.
type branch struct {
	address net.Addr
	conns   chan net.Conn
	open    context.Context
	stop    context.CancelFunc
}

func (l *Listener) newBranch() *branch {
	b := &branch{address: l.Addr(), conns: make(chan net.Conn)}
	b.open, b.stop = context.WithCancel(l.open)
	return b
}

func (b *branch) offer(conn net.Conn) bool {
	select {
	case b.conns <- conn:
		return true
	case <-b.open.Done():
		return false
	}
}

func (b *branch) Accept() (net.Conn, error) {
	select {
	case conn := <-b.conns:
		return conn, nil
	case <-b.open.Done():
		return nil, net.ErrClosed
	}
}

func (b *branch) Addr() net.Addr { return b.address }

func (b *branch) Close() error {
	b.stop()
	return nil
}
