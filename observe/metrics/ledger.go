// Package metrics shows what the ranks of a host are doing: to Prometheus, in files, and to `lockstep status`.
//
// The figures live in a ledger, which is shared memory that the host's agents hold. A rank adds to
// its page through a Recorder, with no lock and no system call. Its counts therefore outlast it,
// however it dies, and its successor goes on from them. A Host reads the ledger when it is asked.
package metrics

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"lockstep/internal/spin"
	"lockstep/observe/trace"
	"lockstep/rank"
)

const (
	// MaxRanks is how many of a host's ranks have a page.
	MaxRanks = 256
	maxGPUs  = 64
	// format changes with the layout below.
	format = 3
)

// book is the start of a ledger, which a trace.Ring for each page may follow. A process
// may be killed between any two instructions, so it holds no locks. Times are spin.Now's.
type book struct {
	opened, boot     atomic.Int64 // boot is the Unix time at which the clock was 0
	spansHosts       atomic.Bool
	changes, written atomic.Int64 // starts and ends of ranks; 1 + their number when the files were finished

	ranks [MaxRanks]atomic.Int64 // 1 + the rank of each page
	gpus  [maxGPUs]gpuPage
	pages [MaxRanks]page
}

// page is one rank's figures, through all its restarts.
type page struct {
	up            atomic.Bool
	starts, since atomic.Int64
	replica       atomic.Int64 // 1 + its first rank, once it has joined one
	gpu           text

	ticks, peers, moving atomic.Int64
	phases               [rank.Phases]atomic.Int64
	bytes                [len(operations)]atomic.Int64

	// The rest is a lead's.
	leads, hasCache, counts, owns       atomic.Bool
	held, running, pagesInUse, pages    atomic.Int64
	prompt, cached, output, preemptions atomic.Int64
	results                             atomic.Int64 // that it has reported, whoever counts them by status
	returned                            atomic.Int64
	requests                            [len(statuses)]atomic.Int64
	total, remaining, kept              atomic.Int64 // of the file that it owns; kept is as the first attempt found it
	finishes, keptFinishes              [len(finishReasons)]atomic.Int64
	latencies                           [len(latencies)]histogram

	_ [128]byte // keeps the next rank's writes off these cache lines
}

// down clears what is true only of a running rank. A lead that was killed could not hand back what it held.
func (p *page) down() {
	p.up.Store(false)
	p.returned.Add(max(p.held.Swap(0), 0))
	p.running.Store(0)
	p.pagesInUse.Store(0)
}

// Buckets are the upper bounds, in seconds, of every histogram.
var Buckets = [...]float64{.001, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 5, 10, 25, 60, 150, 300, 900, 3600}

type histogram struct {
	counts    [len(Buckets) + 1]atomic.Int64
	sum, most atomic.Int64 // in microseconds, so that the sum of many long waits fits
}

func (h *histogram) observe(d time.Duration) {
	i := 0
	for seconds := d.Seconds(); i < len(Buckets) && seconds > Buckets[i]; {
		i++
	}
	h.counts[i].Add(1)
	h.sum.Add(d.Microseconds())
	raise(&h.most, d.Microseconds())
}

// raise makes n at least least.
func raise(n *atomic.Int64, least int64) {
	for old := n.Load(); old < least && !n.CompareAndSwap(old, least); {
		old = n.Load()
	}
}

// text is a short string, which a reader may see half written.
type text [8]atomic.Uint64

func (t *text) store(s string) {
	var b [64]byte
	copy(b[:], s)
	for i := range t {
		t[i].Store(binary.NativeEndian.Uint64(b[8*i:]))
	}
}

func (t *text) load() string {
	var b []byte
	for i := range t {
		b = binary.NativeEndian.AppendUint64(b, t[i].Load())
	}
	return string(bytes.TrimRight(b, "\x00"))
}

// ledger is left mapped by ranks and agents until they exit, since their goroutines may outlast their work.
type ledger struct {
	*book
	file  *os.File
	mem   []byte
	rings *[MaxRanks]trace.Ring // nil without a timeline
}

const (
	plainBytes  = int64(unsafe.Sizeof(book{}))
	tracedBytes = plainBytes + MaxRanks*int64(unsafe.Sizeof(trace.Ring{}))
)

// newLedger takes memory only as it is written.
func newLedger(traced bool) (*ledger, error) {
	fd, err := unix.MemfdCreate("lockstep-metrics", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	file, size := os.NewFile(uintptr(fd), "metrics"), plainBytes
	if traced {
		size = tracedBytes
	}
	if err := errors.Join(file.Chmod(0o600), file.Truncate(size)); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	l, err := mapLedger(file)
	if err == nil {
		l.opened.Store(int64(spin.Now()))
		l.boot.Store(time.Now().UnixNano() - int64(spin.Now()))
	}
	return l, err
}

var errFormat = errors.New("the job runs another version of Lockstep")

// mapLedger takes over file.
func mapLedger(file *os.File) (*ledger, error) {
	info, err := file.Stat()
	if err == nil && info.Size() != plainBytes && info.Size() != tracedBytes {
		err = errFormat
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	mem, err := unix.Mmap(int(file.Fd()), 0, int(info.Size()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map shared memory: %w", err), file.Close())
	}
	l := &ledger{book: (*book)(unsafe.Pointer(&mem[0])), file: file, mem: mem}
	if info.Size() == tracedBytes {
		l.rings = (*[MaxRanks]trace.Ring)(unsafe.Pointer(&mem[plainBytes]))
	}
	return l, nil
}

func (l *ledger) close() {
	_ = unix.Munmap(l.mem) // it was mapped
	_ = l.file.Close()
}

// claim finds or takes a rank's page. Once all are taken, it gives one that nobody reads.
func (l *ledger) claim(rank int) (*page, *trace.Ring) {
	for i := range l.ranks {
		if l.ranks[i].CompareAndSwap(0, int64(rank)+1); l.ranks[i].Load() != int64(rank)+1 {
			continue
		}
		if l.rings == nil {
			return &l.pages[i], nil
		}
		return &l.pages[i], &l.rings[i]
	}
	return new(page), nil
}

// claimed yields the place and the rank of each page in use.
func (l *ledger) claimed(yield func(i, rank int) bool) {
	for i := range l.ranks {
		if rank := int(l.ranks[i].Load()) - 1; rank < 0 || !yield(i, rank) {
			return
		}
	}
}
