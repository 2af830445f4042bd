package batchfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"

	"lockstep/runner/crash"
	"lockstep/source/internal/jsonline"
)

const (
	ledgerName      = "running.log"
	ledgerDraftName = "running.tmp"
)

// event is what happened to a request. A line of the ledger is "EVENT REQUEST_HASH LINE".
type event string

const (
	eventStart   event = "start"   // handed out
	eventAlone   event = "alone"   // handed out with no other, to a group that has just answered one
	eventCrash   event = "crash"   // its group crashed, and the job went on
	eventStop    event = "stop"    // the whole job ended, which says nothing about it
	eventSettled event = "settled" // it has a final result, which clears it
)

// history is what is held against a request.
type history struct {
	crash.Record       // a crash is alone if it followed eventAlone
	out          event // how it was handed out, while it is
	line         uint32
}

// ledger records which requests are running and which crashes they were in, so that
// the next attempt knows even if this process is killed. Its file is never synced and
// its damaged lines are skipped: losing it only delays an isolation.
type ledger struct {
	requests map[uint64]history // by request_hash; absent if there is nothing to tell
	file     *os.File           // nil before Begin
	buf      []byte             // events that flush has yet to write
}

func (l *ledger) apply(what event, request uint64, line uint32) {
	h := l.requests[request]
	h.line = line
	switch what {
	case eventStart, eventAlone:
		h.out = what
	case eventCrash:
		h.Add(h.out == eventAlone)
		h.out = ""
	case eventStop:
		h.out = ""
	case eventSettled:
		h = history{}
	}
	if h.Crashes == 0 && h.out == "" {
		delete(l.requests, request)
	} else {
		l.requests[request] = h
	}
}

// note applies an event, and stages it for flush.
func (l *ledger) note(what event, e *entry) {
	l.apply(what, e.request, e.line)
	l.buf = appendEvent(l.buf, what, e.request, e.line)
}

func appendEvent(buf []byte, what event, request uint64, line uint32) []byte {
	buf = appendHex(append(append(buf, what...), ' '), request)
	return append(strconv.AppendUint(append(buf, ' '), uint64(line), 10), '\n')
}

func (l *ledger) flush() error {
	if len(l.buf) == 0 {
		return nil
	}
	_, err := l.file.Write(l.buf)
	l.buf = l.buf[:0]
	return err
}

// replay reads the ledger of the last attempt. What was running at its end counts as
// crashed only if this attempt is a restart: a job that was killed as a whole, by a
// person or a scheduler, has nobody left to restart it.
func (l *ledger) replay(r io.Reader, restarted bool) error {
	for lines := jsonline.NewReader(r, 100); ; {
		text, err := lines.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
		what, rest, _ := bytes.Cut(text.Text, []byte(" "))
		hash, number, _ := bytes.Cut(rest, []byte(" "))
		request, hashErr := strconv.ParseUint(string(hash), 16, 64)
		line, lineErr := strconv.ParseUint(string(number), 10, 32)
		if text.Ended && hashErr == nil && lineErr == nil {
			l.apply(event(what), request, uint32(line))
		}
	}
	end := eventStop
	if restarted {
		end = eventCrash
	}
	for request, h := range l.requests {
		if h.out != "" {
			l.apply(end, request, h.line)
		}
	}
	return nil
}

// summary is the shortest ledger that replays to the same crashes.
func (l *ledger) summary() (text []byte) {
	for _, request := range slices.Sorted(maps.Keys(l.requests)) {
		h := l.requests[request]
		for i := range h.Crashes {
			if i < h.Alone {
				text = appendEvent(text, eventAlone, request, h.line)
			}
			text = appendEvent(text, eventCrash, request, h.line)
		}
	}
	return text
}

func (f *File) readLedger(path string) error {
	file, err := os.Open(path)
	if err == nil {
		defer func() { _ = file.Close() }()
		err = f.ledger.replay(file, f.opts.Restarted)
	}
	if ignoreMissing(err) != nil {
		return fmt.Errorf("read earlier results: %w", err)
	}
	return nil
}

// beginLedger replaces the last attempt's ledger with its summary, in a new file, so
// that a run that has lost the lease cannot add to it.
func (f *File) beginLedger() error {
	draft := f.dir.fencedPartial() + "/" + ledgerDraftName
	return f.dir.step("create a file in "+f.dir.partial(), func() (err error) {
		if err := ignoreMissing(os.Remove(draft)); err != nil {
			return err
		}
		if f.ledger.file, err = os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, f.perm); err != nil {
			return err
		}
		if _, err := f.ledger.file.Write(f.ledger.summary()); err != nil {
			return err
		}
		return os.Rename(draft, f.dir.fencedPartial()+"/"+ledgerName)
	})
}

// closeLedger leaves the file only if it has something to tell.
func (f *File) closeLedger() {
	if f.ledger.file == nil {
		return
	}
	_ = f.ledger.file.Close() // see ledger on losing it
	f.ledger.file = nil
	if len(f.ledger.requests) == 0 && !f.opts.Streamed() {
		_ = os.Remove(f.dir.fencedPartial() + "/" + ledgerName)
	}
}
