package httpapi

import (
	"context"
	"math"
	"net/http"

	"golang.org/x/sync/semaphore"
)

const (
	// ownBytes is how much of its body, and of its answer, a request may hold whatever the others do.
	ownBytes = 64 << 10
	// hugeBytes parts long prompts from what is far larger. Each has its own memory and turns, so the one never waits for the other.
	hugeBytes = 1 << 20
)

// pool is the room that all requests share for their bytes from one offset to another.
type pool struct {
	from, to int64
	size     int64
	free     *semaphore.Weighted
}

// memory is the room for bodies, or for answers, beyond each request's ownBytes.
type memory [2]pool

func newMemory(requests int) *memory {
	size := max(int64(requests)*ownBytes, MaxBodyBytes)
	return &memory{
		{ownBytes, hugeBytes, size, semaphore.NewWeighted(size)},
		{hugeBytes, math.MaxInt64, size, semaphore.NewWeighted(size)},
	}
}

// claim is what one body or answer has taken from each pool.
type claim struct {
	memory *memory
	taken  [len(memory{})]int64
}

// claim starts one that lasts until r's handler returns.
func (m *memory) claim(r *http.Request) *claim {
	c := &claim{memory: m}
	atEnd(r, c.release)
	return c
}

// grow makes the claim cover size bytes. It does not wait, since those who hold the room may be slow clients.
func (c *claim) grow(size int64) error {
	for i, p := range c.memory {
		needed := min(min(size, p.to)-p.from, p.size)
		if needed <= c.taken[i] {
			continue
		}
		if !p.free.TryAcquire(needed - c.taken[i]) {
			return refuse(http.StatusTooManyRequests, "too_many_requests", "",
				"other large requests fill the server's memory for them; try again later, or send a batch")
		}
		c.taken[i] = needed
	}
	return nil
}

func (c *claim) release() {
	for i, p := range c.memory {
		if c.taken[i] > 0 {
			p.free.Release(c.taken[i])
			c.taken[i] = 0
		}
	}
}

type endKey struct{}

// withEnd gives a request that atEnd takes, and the function to call once it has been handled.
func withEnd(r *http.Request) (*http.Request, func()) {
	var calls []func()
	return r.WithContext(context.WithValue(r.Context(), endKey{}, &calls)), func() {
		for _, call := range calls {
			call()
		}
	}
}

// atEnd has f called when r's handler returns. The request's context would not do:
// it ends as soon as the client leaves, while the work on what it sent goes on.
func atEnd(r *http.Request, f func()) {
	calls := r.Context().Value(endKey{}).(*[]func())
	*calls = append(*calls, f)
}
