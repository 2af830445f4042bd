package dispatch

import (
	"context"
	"errors"
	"fmt"
	"io"

	"lockstep/runner"
	"lockstep/service/store"
	"lockstep/source/worker"
)

// forWorker hides where a subtask's files are kept. A worker asks for them by lease and name.
func forWorker(l store.Lease) runner.Subtask {
	names := func(blobs map[string]string) map[string]string {
		if len(blobs) == 0 {
			return nil
		}
		files := make(map[string]string, len(blobs))
		for name := range blobs {
			files[name] = name
		}
		return files
	}
	l.Inputs, l.Outputs = names(l.Inputs), names(l.Outputs)
	return l.Subtask
}

func (s *session) lease(l worker.Lease) (store.Lease, error) {
	s.d.mu.Lock()
	defer s.d.mu.Unlock()
	if h := s.held[store.Held(l)]; h != nil {
		return h.Lease, nil
	}
	return store.Lease{}, worker.ErrNoLease
}

// Download implements worker.DurableSession.
func (s *session) Download(ctx context.Context, l worker.Lease, name string) (io.ReadCloser, error) {
	lease, err := s.lease(l)
	if err != nil {
		return nil, err
	}
	blob, declared := lease.Inputs[name]
	if !declared {
		return nil, fmt.Errorf("the subtask has no input %q", name)
	}
	content, _, err := s.d.data.Get(ctx, blob)
	return content, err
}

// Upload implements worker.DurableSession. Each attempt has its own place for an output, so even
// an upload that outruns the news of its lease's end overwrites no other attempt's.
func (s *session) Upload(ctx context.Context, l worker.Lease, name string, content io.Reader) error {
	lease, err := s.lease(l)
	if err != nil {
		return err
	}
	blob, declared := lease.Outputs[name]
	if !declared {
		return fmt.Errorf("the subtask has no output %q", name)
	}
	_, err = s.d.data.Put(ctx, blob, fenced{content, s, l}, -1)
	return err
}

// fenced is an upload that fails in place of its end, unless its lease still stands.
type fenced struct {
	io.Reader
	session *session
	lease   worker.Lease
}

func (f fenced) Read(b []byte) (int, error) {
	n, err := f.Reader.Read(b)
	if errors.Is(err, io.EOF) {
		if _, lost := f.session.lease(f.lease); lost != nil {
			return n, lost
		}
	}
	return n, err
}
