// Package guard is a lock under which goroutines can wait for a condition, and give up when a context ends.
package guard

import (
	"context"
	"sync"
)

// Mutex is ready to use. A change that is made under Lock alone wakes nobody.
type Mutex struct {
	sync.Mutex
	changed chan struct{} // closed at the next change; nil while nobody waits
}

// Update makes a change under the lock, and has all that wait look again.
func (m *Mutex) Update(change func()) {
	m.Lock()
	defer m.Unlock()
	if change(); m.changed != nil {
		close(m.changed)
		m.changed = nil
	}
}

// Await calls ready, under the lock, now and after every Update until it is true. It gives up with
// ctx's error, or with the cause of the end of life, which is that of whatever the lock guards.
func (m *Mutex) Await(ctx, life context.Context, ready func() bool) error {
	for {
		m.Lock()
		if ready() {
			m.Unlock()
			return nil
		}
		if m.changed == nil {
			m.changed = make(chan struct{})
		}
		changed := m.changed
		m.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-life.Done():
			return context.Cause(life)
		}
	}
}
