package httpapi

import (
	"bytes"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// Parsing and storing a body takes several times its size, and holds up the store. So the large ones take turns.
	largeBody = 256 << 10
	// The bytes of those that have a turn, and of the huge ones that do. A small request may wait behind all of them.
	turnBytes     = 8 << 20
	hugeTurnBytes = MaxBodyBytes
)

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
	source, room := io.LimitReader(r.Body, limit+1), a.bodies.claim(r)
	for {
		part, err := io.ReadAll(io.LimitReader(source, ownBytes))
		size += int64(len(part))
		if err == nil {
			err = room.grow(size)
		}
		if err != nil {
			room.release() // for others, while the rest arrives
			drain(r)
			return nil, 0, unreadable(err)
		}
		parts = append(parts, part)
		if len(part) < ownBytes {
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
	turns := a.turns
	if size > hugeBytes {
		turns = a.hugeTurns
	}
	if err := turns.Acquire(r.Context(), size); err != nil {
		return err
	}
	end := sync.OnceFunc(func() { turns.Release(size) })
	time.AfterFunc(time.Duration(max(size>>20, 1))*time.Second, end)
	atEnd(r, end)
	return nil
}
