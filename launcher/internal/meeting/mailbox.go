package meeting

import (
	"sync"

	"lockstep/internal/wake"
)

// Mailbox is a queue whose senders never wait, so that neither a slow host nor
// a cycle of senders can stall a loop. It has one reader.
type Mailbox[T any] struct {
	mu    sync.Mutex
	items []T
	ready wake.Signal
}

// NewMailbox makes an empty one.
func NewMailbox[T any]() *Mailbox[T] { return &Mailbox[T]{ready: wake.New()} }

// Put adds an item.
func (m *Mailbox[T]) Put(item T) {
	m.mu.Lock()
	m.items = append(m.items, item)
	m.mu.Unlock()
	m.ready.Raise()
}

// Ready yields when there may be something to take.
func (m *Mailbox[T]) Ready() <-chan struct{} { return m.ready }

// Take empties the mailbox, oldest first.
func (m *Mailbox[T]) Take() []T {
	m.mu.Lock()
	defer m.mu.Unlock()
	items := m.items
	m.items = nil
	return items
}
