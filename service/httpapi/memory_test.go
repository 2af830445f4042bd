package httpapi

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/semaphore"

	"lockstep/test/fixture"
)

// readSpaces reads a body of that size, and keeps what it takes until end is called.
func readSpaces(ctx context.Context, a *api, size int) (end func(), err error) {
	r, end := withEnd(httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(strings.Repeat(" ", size))))
	_, err = a.readBody(r, MaxBodyBytes)
	return end, err
}

func withRoomFor(requests int) *api {
	return &api{bodies: newMemory(requests), turns: semaphore.NewWeighted(turnBytes), hugeTurns: semaphore.NewWeighted(hugeTurnBytes)}
}

func TestHugeBodiesDoNotHoldUpALongPrompt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := withRoomFor(2 * (MaxBodyBytes - hugeBytes) / ownBytes)
		for range 2 { // one has a turn, the other waits for one, and they fill their memory
			go func() { _, _ = readSpaces(t.Context(), a, MaxBodyBytes) }()
		}
		synctest.Wait()
		start := time.Now() // by the bubble's clock, which moves only when all wait
		_, err := readSpaces(t.Context(), a, 500_000)
		fixture.Must(t, err)
		if waited := time.Since(start); waited > 0 {
			t.Errorf("it waited for %v", waited)
		}
	})
}

func TestABodyCountsAfterItsClientHasLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a := withRoomFor(1)
		client, leave := context.WithCancel(t.Context())
		end, err := readSpaces(client, a, MaxBodyBytes)
		fixture.Must(t, err)
		leave()
		synctest.Wait()
		endSecond, err := readSpaces(t.Context(), a, MaxBodyBytes)
		if err == nil {
			t.Error("a second body was let in while the first was being worked on")
		}
		endSecond()
		end()
		_, err = readSpaces(t.Context(), a, MaxBodyBytes)
		fixture.Must(t, err)
	})
}
