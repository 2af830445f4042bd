package metrics

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/zeebo/xxh3"

	"lockstep/internal/spin"
)

const (
	sampleEvery = 2 * time.Second
	// staleAfter is the age at which a reading is no longer shown.
	staleAfter = time.Minute
	// explainsFor is how long an Xid error is taken to explain a death. A rank may hang until it is blamed.
	explainsFor = 5 * time.Minute
)

// Reading is a figure that a GPU gives.
type Reading int

// The readings, in the units of their metrics.
const (
	Utilization Reading = iota
	MemoryUsed
	MemoryTotal
	Power
	Temperature
	Clock
	CorrectedErrors
	UncorrectedErrors
)

var readings = [...]struct{ name, help string }{
	{"utilization_ratio", "Share of the time in which a kernel ran."},
	{"memory_used_bytes", "Memory that all processes use."},
	{"memory_capacity_bytes", "Memory in all."},
	{"power_watts", "Power drawn."},
	{"temperature_celsius", "Temperature of the die."},
	{"sm_clock_hertz", "Clock of the multiprocessors, which falls when the GPU is throttled."},
	{"ecc_corrected_errors_total", "Memory errors that were corrected, since the driver was loaded."},
	{"ecc_uncorrected_errors_total", "Memory errors that could not be corrected, since the driver was loaded."},
}

// Sensors is the GPUs that a process can see.
type Sensors interface {
	// UUIDs lists them. A GPU's number is its place in the list.
	UUIDs() []string
	// Read leaves out what a GPU withholds.
	Read(gpu int) map[Reading]float64
	// Watch calls seen with each Xid error, and what it means if that is known, until ctx ends.
	Watch(ctx context.Context, seen func(gpu, xid int, meaning string))
}

// GPU is the latest that is known of one.
type GPU struct {
	UUID     string             `json:"uuid"`
	Readings map[string]float64 `json:"readings"`
	Xids     int64              `json:"xid_errors"`
	LastXid  int64              `json:"last_xid"`
}

// gpuPage is written by every agent that sees the GPU, since under Slurm each may see only its own.
type gpuPage struct {
	key           atomic.Uint64 // a hash of uuid
	uuid          text
	read          atomic.Int64 // when
	values        [len(readings)]atomic.Uint64
	xids, lastXid atomic.Int64
}

func (l *ledger) claimGPU(uuid string) *gpuPage {
	key := xxh3.HashString(uuid) | 1
	for i := range l.gpus {
		p := &l.gpus[i]
		if p.key.CompareAndSwap(0, key); p.key.Load() == key {
			p.uuid.store(uuid)
			return p
		}
	}
	return new(gpuPage)
}

func (l *ledger) readGPUs() (gpus []GPU) {
	for i := range l.gpus {
		p := &l.gpus[i]
		read := time.Duration(p.read.Load())
		if read == 0 {
			continue
		}
		g := GPU{UUID: p.uuid.load(), Readings: map[string]float64{}, Xids: p.xids.Load(), LastXid: p.lastXid.Load()}
		for r, reading := range readings {
			if v := math.Float64frombits(p.values[r].Load()); !math.IsNaN(v) && spin.Now()-read < staleAfter {
				g.Readings[reading.name] = v
			}
		}
		gpus = append(gpus, g)
	}
	return gpus
}

// gpuWatch copies from Sensors to a ledger, so that a driver that hangs cannot hang a scrape.
type gpuWatch struct {
	mu     sync.Mutex
	uuids  []string
	faults []fault // the latest few, oldest first
}

type fault struct {
	at         time.Duration
	uuid, text string
}

// run lasts as long as ctx. Unless sampling, it only listens for errors.
func (w *gpuWatch) run(ctx context.Context, l *ledger, s Sensors, sampling bool) {
	uuids := s.UUIDs()
	pages, xids := make([]*gpuPage, len(uuids)), make([]int64, len(uuids))
	for i, uuid := range uuids {
		pages[i] = l.claimGPU(uuid)
		xids[i] = pages[i].xids.Load()
	}
	w.mu.Lock()
	w.uuids = uuids
	w.mu.Unlock()
	go s.Watch(ctx, func(gpu, xid int, meaning string) {
		if meaning != "" {
			meaning = " (" + meaning + ")"
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		w.faults = append(w.faults[max(len(w.faults)-255, 0):], fault{spin.Now(), uuids[gpu], fmt.Sprintf("Xid %d%s on %s", xid, meaning, uuids[gpu])})
		xids[gpu]++
		pages[gpu].lastXid.Store(int64(xid))
		raise(&pages[gpu].xids, xids[gpu]) // other agents hear of the same error
	})
	for tick := time.Tick(sampleEvery); sampling; {
		for gpu, p := range pages {
			values := s.Read(gpu)
			for r := range p.values {
				v, known := values[Reading(r)]
				if !known {
					v = math.NaN()
				}
				p.values[r].Store(math.Float64bits(v))
			}
			p.read.Store(int64(spin.Now()))
		}
		select {
		case <-tick:
		case <-ctx.Done():
			return
		}
	}
}

// explain names the first recent errors of a GPU since a time. If that GPU is not known, any will do.
func (w *gpuWatch) explain(uuid string, since time.Duration) string {
	w.mu.Lock()
	defer w.mu.Unlock()
	var texts []string
	for _, f := range w.faults {
		if f.at >= max(since, spin.Now()-explainsFor) && (f.uuid == uuid || !slices.Contains(w.uuids, uuid)) && !slices.Contains(texts, f.text) {
			texts = append(texts, f.text)
		}
	}
	return strings.Join(texts[:min(len(texts), 3)], " and ")
}
