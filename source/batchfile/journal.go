package batchfile

import (
	"io"
	"sync"
	"time"
)

const syncInterval = 500 * time.Millisecond

// journal appends to one attempt's file. A write reaches the kernel before append
// returns, so it outlives the process; a goroutine syncs, so that it soon outlives
// the host. The first error is final: after a short write the file ends in a torn
// line, and after a failed sync its content is unknown.
type journal struct {
	file io.Writer
	sync func() error
	size int64 // belongs to the caller of append

	stopOnce sync.Once
	stopping chan struct{}
	stopped  chan struct{}

	mu    sync.Mutex
	dirty bool
	err   error
}

func newJournal(file io.Writer, sync func() error) *journal {
	j := &journal{file: file, sync: sync, stopping: make(chan struct{}), stopped: make(chan struct{})}
	go j.keepSynced()
	return j
}

// append writes whole lines. Calls must not overlap.
func (j *journal) append(lines []byte) error {
	if err := j.note(nil, false); err != nil {
		return err
	}
	n, err := j.file.Write(lines)
	j.size += int64(n)
	return j.note(err, n > 0)
}

// note records what happened and returns the first error.
func (j *journal) note(err error, wrote bool) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.dirty = j.dirty || wrote
	if j.err == nil {
		j.err = err
	}
	return j.err
}

func (j *journal) keepSynced() {
	defer close(j.stopped)
	tick := time.NewTicker(syncInterval)
	defer tick.Stop()
	for last := false; !last; {
		select {
		case <-tick.C:
		case <-j.stopping:
			last = true
		}
		j.mu.Lock()
		dirty := j.dirty
		j.dirty = false
		j.mu.Unlock()
		if dirty {
			_ = j.syncNow()
		}
	}
}

// syncNow makes all that was appended durable.
func (j *journal) syncNow() error { return j.note(j.sync(), false) }

// stop syncs what is left and returns the first error. It may be called again.
func (j *journal) stop() error {
	j.stopOnce.Do(func() { close(j.stopping) })
	<-j.stopped
	return j.note(nil, false)
}
