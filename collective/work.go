package collective

import (
	"bytes"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// workMeter tells a process that is slow from one that is stuck.
type workMeter struct {
	cpu    time.Duration
	credit time.Duration // processor time beyond that of an idle process
	blocks int64
	looked time.Duration // when the threads were last examined
}

// busy is called every beat. It reports whether the process has moved data to or
// from storage, or has computed, since it last said so. Signs of life take
// less than 1% of a core, and the collections of an idle heap less than enough.
func (m *workMeter) busy(beat, enough time.Duration) bool {
	var usage unix.Rusage
	if unix.Getrusage(unix.RUSAGE_SELF, &usage) != nil {
		return true
	}
	before := *m
	m.cpu = time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	m.blocks = int64(usage.Majflt + usage.Inblock + usage.Oublock) //nolint:unconvert // they are narrower on 32 bits
	m.credit = max(m.credit+m.cpu-before.cpu-beat/100, 0)
	if m.credit < enough && m.blocks == before.blocks {
		return false
	}
	m.credit = 0
	return true
}

// onStorage reports whether a thread is in uninterruptible sleep, as on a file
// server that does not answer. That is dear to find out, so it looks only so often.
func (m *workMeter) onStorage(every time.Duration) bool {
	if now()-m.looked < every {
		return false
	}
	m.looked = now()
	threads, _ := filepath.Glob("/proc/self/task/*/stat") // the pattern is sound
	for _, path := range threads {
		stat, _ := os.ReadFile(path) // a thread that has ended waits for nothing
		if bytes.HasPrefix(stat[bytes.LastIndexByte(stat, ')')+1:], []byte(" D")) {
			return true
		}
	}
	return false
}
