package handler

import (
	"io"
	"strings"
	"sync"
	"time"
)

const (
	// What a starting copy prints is passed on after holdTime, or when there is this much.
	holdTime      = 5 * time.Second
	mostHeldBytes = 32 << 10
	// drainWait bounds the wait for the end of a dead copy's output, which a process that left its group may hold open.
	drainWait = time.Second
)

// output passes on what a copy prints. While the copy starts it lags a little, so that if the copies
// of all ranks die of one cause, the last words of one go into the error and the rest are dropped.
type output struct {
	to    io.Writer
	ended chan struct{}

	mu      sync.Mutex
	holding bool
	frozen  bool // what is held stays held
	text    []byte
	timer   *time.Timer
}

func holdOutput(from io.ReadCloser, to io.Writer) *output {
	o := &output{to: to, ended: make(chan struct{}), holding: true}
	go func() {
		defer close(o.ended)
		defer from.Close()
		_, _ = io.Copy(o, from) // Write never fails, so that printing cannot stop a handler
	}()
	return o
}

func (o *output) Write(p []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.text = append(o.text, p...)
	switch excess := len(o.text) - mostHeldBytes; {
	case o.holding && o.frozen:
		o.text = o.text[max(excess, 0):]
	case !o.holding || excess > 0:
		o.flush()
	case o.timer == nil:
		o.timer = time.AfterFunc(holdTime, func() {
			o.mu.Lock()
			defer o.mu.Unlock()
			o.timer = nil
			if !o.frozen {
				o.flush()
			}
		})
	}
	return len(p), nil
}

func (o *output) flush() {
	if len(o.text) > 0 {
		_, _ = o.to.Write(o.text)
		o.text = o.text[:0]
	}
}

// release ends the lag.
func (o *output) release() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.holding = false
	o.flush()
}

// freeze keeps what is held from being passed on.
func (o *output) freeze() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.frozen = true
}

func (o *output) drain() {
	select {
	case <-o.ended:
	case <-time.After(drainWait):
	}
}

// held takes what a dead copy printed that was not passed on, to follow the cause of its death.
func (o *output) held() string {
	o.drain()
	o.mu.Lock()
	defer o.mu.Unlock()
	text := strings.TrimSpace(string(o.text))
	o.text = nil
	if text != "" {
		return ", after it printed:\n" + text
	}
	return ""
}
