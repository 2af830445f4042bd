package keeper

import (
	"bytes"
	"os"
	"slices"
	"sync"
	"time"

	"lockstep/internal/wake"
)

const (
	// followEvery is how often a teed file is read. Network file systems send no notice of a change.
	followEvery = 50 * time.Millisecond
	// longestLine bounds the memory for a line. A longer one is broken.
	longestLine = 1 << 20
)

var chunks = sync.Pool{New: func() any { return new([chunk]byte) }}

// follower copies the lines of a log file to the console. The rank writes the
// file itself, so no console can slow it or lose its output.
type follower struct {
	Route
	to       *outlet
	filtered *os.File // may be nil
	retired  wake.Signal

	mu     sync.Mutex
	from   *os.File
	offset int64
	lines  lineSplitter
}

// tee starts to follow stdout (0) or stderr (1), if its route asks for that.
func (o *rankOutput) tee(c *console, r Route, which int) (err error) {
	f := &follower{Route: r, to: c.outlets[which], retired: wake.New()}
	if r.Filtered != "" { // as with torchrun, it exists even if nothing is teed
		if f.filtered, err = openLog(r.Filtered); err != nil {
			return err
		}
	}
	if r.Tee {
		f.from, err = os.Open(r.File)
	}
	if f.from == nil {
		_ = f.filtered.Close()
		return err
	}
	o.streams = append(o.streams, f)
	c.streams.Go(f.follow)
	return nil
}

func (f *follower) follow() {
	defer f.from.Close()
	defer f.filtered.Close()
	tick := time.NewTicker(followEvery)
	defer tick.Stop()
	for {
		select {
		case <-tick.C:
			f.copyLines(false)
		case <-f.retired:
			f.catchUp()
			return
		}
	}
}

func (f *follower) retire() { f.retired.Raise() }

func (f *follower) catchUp() { f.copyLines(true) }

// copyLines copies the new lines, and an unfinished one too if it is the last.
func (f *follower) copyLines(last bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if info, err := f.from.Stat(); err == nil && info.Size() < f.offset {
		f.offset = 0 // truncated, as by a shell's >/dev/stderr
	}
	buf := chunks.Get().(*[chunk]byte)
	defer chunks.Put(buf)
	for n := chunk; n == chunk; {
		n, _ = f.from.ReadAt(buf[:], f.offset) // the next round tries again
		f.offset += int64(n)
		f.show(f.lines.split(buf[:n], last && n < chunk))
	}
}

func (f *follower) show(lines [][]byte) {
	var all, matching []byte
	for _, line := range lines {
		start := len(all)
		all = append(append(append(all, f.Prefix...), line...), '\n')
		if slices.ContainsFunc(f.Filters, func(text string) bool { return bytes.Contains(line, []byte(text)) }) {
			matching = append(matching, all[start:]...)
		}
	}
	// Whatever happens to these copies, the log file has the lines.
	if len(matching) > 0 {
		_, _ = f.filtered.Write(matching)
	}
	_ = f.to.write(all)
}

// lineSplitter cuts a stream at \n, \r and \r\n, as Python's text files do, so
// that each redrawing of a progress bar is a line.
type lineSplitter struct {
	partial []byte
	afterCR bool
}

// split returns the lines that p completes, without their ends.
func (s *lineSplitter) split(p []byte, last bool) (lines [][]byte) {
	for len(p) > 0 {
		if s.afterCR && p[0] == '\n' {
			p = p[1:]
		}
		end := bytes.IndexAny(p, "\r\n")
		s.afterCR = end >= 0 && p[end] == '\r'
		if end < 0 {
			s.partial = append(s.partial, p...)
			break
		}
		lines = append(lines, append(s.partial, p[:end]...))
		s.partial, p = nil, p[end+1:]
	}
	if len(s.partial) >= longestLine || last && len(s.partial) > 0 {
		lines, s.partial = append(lines, s.partial), nil
	}
	return lines
}
