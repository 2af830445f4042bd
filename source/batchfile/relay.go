package batchfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"time"

	"lockstep/source/internal/jsonline"
)

const (
	relayInterval = 10 * time.Millisecond // between looks at a file that has not grown
	readerGrace   = 2 * time.Second       // for the reader to take the rest, once the job is told to stop
)

// relay follows a Spool's Results as they grow, and writes each final one to a stream.
// It alone knows how far it has come, so no death of a rank can repeat or tear a line.
// The ranks never wait for it.
type relay struct {
	results io.Reader
	ended   chan struct{} // closed once nothing will be appended
	done    chan error
}

func startRelay(results io.Reader, open func() (*os.File, error), broken func()) *relay {
	r := &relay{results: results, ended: make(chan struct{}), done: make(chan error, 1)}
	go func() {
		err := r.copy(open)
		if errors.Is(err, syscall.EPIPE) {
			err = errors.New("the reader of the output closed it before it had every result, so the job was stopped")
		} else if err != nil {
			err = ExplainSpace(fmt.Errorf("stream the results: %w", err))
		}
		r.done <- err
		select {
		case <-r.ended:
		default:
			broken()
		}
	}()
	return r
}

func (r *relay) copy(open func() (*os.File, error)) error {
	out, err := open()
	if err != nil {
		return err
	}
	var buf []byte
	err = finalResults(r, func(_ record, l jsonline.Line) error {
		buf = append(append(buf[:0], unseal(l.Text)...), '\n')
		_, err := out.Write(buf)
		return err
	})
	return errors.Join(err, out.Close())
}

// Read waits at the end of the results, until more come or none can.
func (r *relay) Read(p []byte) (int, error) {
	for {
		n, err := r.results.Read(p)
		if !errors.Is(err, io.EOF) {
			return n, err
		}
		select {
		case <-r.ended:
			return r.results.Read(p)
		case <-time.After(relayInterval):
		}
	}
}

func (r *relay) drain(ctx context.Context) error {
	close(r.ended)
	select {
	case err := <-r.done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-r.done:
		return err
	case <-time.After(readerGrace):
		return fmt.Errorf("the reader of the output had not taken every result: %w", ctx.Err())
	}
}

// abandon ends the relay without waiting, and returns its error if it has failed.
func (r *relay) abandon() error {
	close(r.ended)
	select {
	case err := <-r.done:
		return err
	default:
		return nil
	}
}
