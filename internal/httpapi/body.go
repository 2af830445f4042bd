package httpapi

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/semaphore"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// ownBytes is how much of its body, and of its answer, a request may hold whatever the others do.
	// As much again for each of MaxRequests is shared among those that are larger.
	ownBytes = 64 << 10

	// Parsing and storing a body takes several times its size, and holds up the store. So the large ones take turns.
	largeBody = 256 << 10
	turnBytes = MaxBodyBytes * 3 / 2 // of those that have a turn
)

// memory is the room for bodies, or for answers, beyond each request's ownBytes.
type memory struct {
	size int64
	free *semaphore.Weighted
}

func newMemory(requests int) memory {
	size := max(int64(requests)*ownBytes, MaxBodyBytes)
	return memory{size, semaphore.NewWeighted(size)}
}

// take does not wait, since those who hold the room may be slow clients.
func (m memory) take(n int64) error {
	if !m.free.TryAcquire(n) {
		return refuse(http.StatusTooManyRequests, "too_many_requests", "",
			"other large requests fill the server's memory for them; try again later, or send a batch")
	}
	return nil
}

// hold takes the room for something of a size, until the request ends.
func (m memory) hold(r *http.Request, size int64) error {
	n := min(size-ownBytes, m.size)
	if n <= 0 {
		return nil
	}
	err := m.take(n)
	if err == nil {
		m.releaseAfter(r, n)
	}
	return err
}

func (m memory) releaseAfter(r *http.Request, n int64) {
	if n > 0 {
		context.AfterFunc(r.Context(), func() { m.free.Release(n) })
	}
}

// readBody returns a body of up to limit bytes, as UTF-8. It counts as held until the request ends.
func (a *api) readBody(r *http.Request, limit int64) ([]byte, error) {
	if r.ContentLength > MaxBodyBytes {
		return nil, tooLarge(limit)
	}
	parts, size, err := a.receive(r, limit)
	if err != nil {
		return nil, err
	}
	if size > limit {
		drain(r)
		return nil, tooLarge(limit)
	}
	if size > largeBody {
		if err := a.awaitTurn(r, size); err != nil {
			return nil, err
		}
	}
	body := bytes.Join(parts, nil)
	if bytes.HasPrefix(body, []byte("{")) { // so there is no byte order mark, and no need for a copy
		return body, nil
	}
	if body, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), body); err != nil {
		return nil, unreadable(err)
	}
	return body, nil
}

// receive takes room for a body as it arrives, so that a client holds none by only announcing a length.
func (a *api) receive(r *http.Request, limit int64) (parts [][]byte, size int64, _ error) {
	source := io.LimitReader(r.Body, limit+1)
	for {
		part, err := io.ReadAll(io.LimitReader(source, ownBytes))
		if err == nil && size > 0 {
			err = a.bodies.take(int64(len(part)))
		}
		if err != nil {
			a.bodies.free.Release(max(size-ownBytes, 0))
			drain(r)
			return nil, 0, unreadable(err)
		}
		parts = append(parts, part)
		size += int64(len(part))
		if len(part) < ownBytes {
			a.bodies.releaseAfter(r, size-ownBytes)
			return parts, size, nil
		}
	}
}

// drain reads on in a body that is refused, since many clients read no answer until they have sent all.
func drain(r *http.Request) {
	_, _ = io.CopyN(io.Discard, r.Body, MaxBodyBytes) // the refusal stands either way
}

func tooLarge(limit int64) error {
	return refuse(http.StatusRequestEntityTooLarge, "request_too_large", "", "the body is larger than the limit of %s", humanize.IBytes(uint64(limit)))
}

// awaitTurn returns when a large body may be worked on. The turn ends with the request, or after
// about a second for each MiB, by when the request only waits for its answer.
func (a *api) awaitTurn(r *http.Request, size int64) error {
	if err := a.turns.Acquire(r.Context(), size); err != nil {
		return err
	}
	end := sync.OnceFunc(func() { a.turns.Release(size) })
	time.AfterFunc(time.Duration(max(size>>20, 1))*time.Second, end)
	context.AfterFunc(r.Context(), end)
	return nil
}
