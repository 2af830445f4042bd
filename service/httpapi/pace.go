package httpapi

import (
	"io"
	"net/http"
	"runtime"
	"slices"
	"time"
)

// stride is the bytes that a client must send or take within one patience. So a transfer
// may last as long as it moves, and the server's own waits do not count against it.
const stride = 32 << 10

func pace(w http.ResponseWriter, r *http.Request, patience time.Duration) (http.ResponseWriter, *http.Request) {
	conn := http.NewResponseController(w)
	if r.Body != http.NoBody {
		r = r.WithContext(r.Context()) // net/http looks at the type of the original's body
		r.Body = &pacedBody{ReadCloser: r.Body, conn: conn, patience: patience}
	}
	return pacedResponse{w, conn, patience}, r
}

type pacedBody struct {
	io.ReadCloser
	conn     *http.ResponseController
	patience time.Duration

	read   int // in this stride
	waited time.Duration
	err    error
}

func (b *pacedBody) Read(p []byte) (n int, _ error) {
	if b.err != nil { // from the end on, net/http watches for the client to leave, and a deadline would pass for that
		return 0, b.err
	}
	start := time.Now()
	_ = b.conn.SetReadDeadline(start.Add(b.patience - b.waited)) // if it is closed, the read says so
	n, b.err = b.ReadCloser.Read(p)
	if b.read, b.waited = b.read+n, b.waited+time.Since(start); b.read >= stride {
		b.read, b.waited = 0, 0
		// A fast sender's reads never block. Else each would keep a core for 10 ms at a time, ahead of small requests.
		runtime.Gosched()
	}
	return n, b.err
}

type pacedResponse struct {
	http.ResponseWriter
	conn     *http.ResponseController
	patience time.Duration
}

func (w pacedResponse) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w pacedResponse) renew() {
	_ = w.conn.SetWriteDeadline(time.Now().Add(w.patience)) // if it is closed, the write says so
}

func (w pacedResponse) WriteHeader(status int) {
	w.renew()
	w.ResponseWriter.WriteHeader(status)
}

func (w pacedResponse) Write(p []byte) (written int, _ error) {
	for part := range slices.Chunk(p, stride) {
		w.renew()
		n, err := w.ResponseWriter.Write(part)
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}
