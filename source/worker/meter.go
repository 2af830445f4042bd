package worker

import (
	"os"
	"sync"
	"time"

	"github.com/prometheus/procfs"

	"lockstep/runner"
)

// meter measures what a worker's processes use between one heartbeat and the next.
type meter struct {
	gpu  func() (percent float64, bytes int64)
	pids func() []int
	pace func() runner.Pace

	mu      sync.Mutex
	last    time.Time
	seconds map[int]float64 // of CPU, by process, as of last
}

func (m *meter) read() (v Vitals) {
	m.mu.Lock()
	defer m.mu.Unlock()
	pids := []int{os.Getpid()}
	if m.pids != nil {
		pids = withDescendants(m.pids())
	}
	now, seconds := time.Now(), map[int]float64{}
	for _, pid := range pids {
		process, err := procfs.NewProc(pid)
		if err != nil {
			continue // it has ended
		}
		stat, err := process.Stat()
		if err != nil {
			continue
		}
		seconds[pid] = stat.CPUTime()
		v.Memory += int64(stat.ResidentMemory())
		if before, known := m.seconds[pid]; known {
			v.CPUPercent += 100 * (seconds[pid] - before) / now.Sub(m.last).Seconds()
		}
	}
	m.last, m.seconds = now, seconds
	if m.gpu != nil {
		v.GPUPercent, v.GPUMemory = m.gpu()
	}
	if m.pace != nil {
		v.Pace = m.pace()
	}
	return v
}
