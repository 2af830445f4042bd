package keeper

import (
	"io"
	"os"
	"sync"
	"syscall"
)

const (
	tailBytes   = 4 << 10
	recordBytes = 256 << 10
)

// tail keeps the end of a stream. It is safe for concurrent use.
type tail struct {
	mu   sync.Mutex
	data []byte
}

func (t *tail) add(p []byte) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.data = append(t.data, p[max(0, len(p)-tailBytes):]...)
	t.data = t.data[max(0, len(t.data)-tailBytes):]
}

// addFile adds the end of a file.
func (t *tail) addFile(path string) {
	f, err := os.Open(path)
	if err != nil {
		return // the report can do without
	}
	defer f.Close()
	_, _ = f.Seek(-tailBytes, io.SeekEnd) // a shorter file is read from its start
	data, _ := io.ReadAll(io.LimitReader(f, tailBytes))
	t.add(data)
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(t.data)
}

// readRecord reads the start of a rank's error file.
func readRecord(path string) string {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return "" // most programs write none
	}
	defer f.Close()
	data, _ := io.ReadAll(io.LimitReader(f, recordBytes))
	return string(data)
}
