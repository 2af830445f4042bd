package collective

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A wire carries frames, inside TLS unless Config.Plaintext is set. Each is the number of its call and the
// kind of that call as uint32, the length of its body as a uint64, all
// little-endian, and then the body.
const (
	frameHeader = 16
	// maxMessage bounds an announcement, the only body whose length the receiver does not know.
	maxMessage = 1 << 30
)

type frameHead [frameHeader]byte

func (h *frameHead) length() uint64 { return le.Uint64(h[8:]) }

// parcel is a frame on its way to or from an island.
type parcel struct {
	island     int
	out        bool
	anyLength  bool // only the head is to be read
	head, want frameHead
	body       []byte
	moved      int // bytes of head and body
}

// wires are a gateway's connections for data. The goroutine that makes the calls
// drives them all at once, without blocking on any.
type wires struct {
	fds        []int     // by island; -1 where there is none
	channels   []channel // over those
	alarm      int       // an eventfd, readable once the group has failed or is closed
	busy, idle waiter

	label   [8]byte // how the heads of the present call start
	parcels []parcel
	polls   []unix.PollFd
	scratch []byte

	mu     sync.Mutex // keeps the descriptors open during a move
	closed bool
}

// newWires returns wires that can be closed, even with an error.
func newWires(islands int, like waiter) (*wires, error) {
	w := &wires{fds: make([]int, islands), channels: make([]channel, islands), busy: waiter{yield: like.yield, gosched: like.gosched, state: needing}}
	w.idle = w.busy
	w.idle.state = idling
	for i := range w.fds {
		w.fds[i] = -1
	}
	var err error
	w.alarm, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	return w, os.NewSyscallError("eventfd", err)
}

func (w *wires) interrupt() { _, _ = unix.Write(w.alarm, le.AppendUint64(nil, 1)) }

// shutdown lets the other ends read what was sent, and then the end of the stream.
func (w *wires) shutdown() {
	for _, fd := range w.fds {
		if fd >= 0 {
			_ = unix.Shutdown(fd, unix.SHUT_WR) // it fails if the other end has gone
		}
	}
}

// close follows interrupt.
func (w *wires) close() (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	for _, fd := range append([]int{w.alarm}, w.fds...) {
		if fd >= 0 {
			err = errors.Join(err, os.NewSyscallError("close", unix.Close(fd)))
		}
	}
	return err
}

// spare returns n bytes, which replace those that it last returned.
func (w *wires) spare(n int) []byte {
	if len(w.scratch) < n {
		w.scratch = make([]byte, max(n, 2*len(w.scratch)))
	}
	return w.scratch[:n]
}

// add puts a parcel in the next move. That takes at most one to and one from each island.
func (w *wires) add(island int, out bool, body []byte) *parcel {
	w.parcels = append(w.parcels, parcel{island: island, out: out, body: body})
	p := &w.parcels[len(w.parcels)-1]
	copy(p.want[:], w.label[:])
	le.PutUint64(p.want[8:], uint64(len(body)))
	if out {
		p.head = p.want
	}
	return p
}

func (w *wires) send(island int, body []byte) { w.add(island, true, body) }

func (w *wires) receive(island int, body []byte) *parcel { return w.add(island, false, body) }

// sendAll sends to every other island.
func (w *wires) sendAll(body []byte) {
	for island, fd := range w.fds {
		if fd >= 0 {
			w.send(island, body)
		}
	}
}

var (
	errAlarm    = errors.New("the group has ended")
	errDiverged = errors.New("it made a different call")
)

// move completes all parcels. An error comes with the island concerned, unless it is errAlarm.
func (w *wires) move(how *waiter, watch *Watch) (island int, err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	parcels := w.parcels
	w.parcels = w.parcels[:0]
	for !w.closed {
		w.polls = w.polls[:0]
		for i := range parcels {
			p := &parcels[i]
			if err := w.advance(p); err != nil {
				return p.island, err
			}
			if p.moved == frameHeader+len(p.body) {
				continue
			}
			events := int16(unix.POLLIN)
			if p.out {
				events = unix.POLLOUT | unix.POLLRDHUP
			}
			w.polls = append(w.polls, unix.PollFd{Fd: int32(w.fds[p.island]), Events: events})
		}
		if len(w.polls) == 0 {
			return 0, nil
		}
		w.polls = append(w.polls, unix.PollFd{Fd: int32(w.alarm), Events: unix.POLLIN})
		w.wait(how, watch)
		if w.polls[len(w.polls)-1].Revents != 0 {
			break
		}
		for island, fd := range w.fds {
			for _, p := range w.polls {
				if p.Revents&unix.POLLRDHUP != 0 && int(p.Fd) == fd { // it will not read the rest
					return island, io.EOF
				}
			}
		}
	}
	return 0, errAlarm
}

// wait returns once one of polls is ready, or sooner.
func (w *wires) wait(how *waiter, watch *Watch) {
	start := now()
	if !how.offerUntil(w.ready, start, start) {
		watch.state.Store(how.state)
		for {
			if _, err := unix.Ppoll(w.polls, nil, nil); err != unix.EINTR {
				break
			}
		}
		watch.state.Store(outside)
	}
	how.wasLong = now()-start > longWait
}

// ready asks without taking the sockets' locks, for which a read would contend with the packets arriving.
func (w *wires) ready() bool {
	var noTime unix.Timespec
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&w.polls[0])), uintptr(len(w.polls)), uintptr(unsafe.Pointer(&noTime)), 0, 0, 0)
	return errno == 0 && n > 0
}

// advance moves as much of p as the socket takes or has at once.
func (w *wires) advance(p *parcel) error {
	head, body := after(p.head[:], p.body, p.moved)
	if len(head)+len(body) == 0 {
		return nil
	}
	var n int
	var err error
	if p.out {
		n, err = w.channels[p.island].send(head, body)
	} else {
		n, err = w.channels[p.island].receive(head, body)
	}
	p.moved += n
	if len(head) > 0 && p.moved >= frameHeader {
		return cmp.Or(p.check(), err)
	}
	return err
}

// check holds a whole head to what this end expects.
func (p *parcel) check() error {
	if p.head == p.want || p.anyLength && [8]byte(p.head[:]) == [8]byte(p.want[:]) && p.head.length() <= maxMessage {
		return nil
	}
	return fmt.Errorf("%w: %v, where %v was due", errDiverged, p.head, p.want)
}

func (h frameHead) String() string {
	name := "an unknown kind"
	if kind := le.Uint32(h[4:]); kind < uint32(len(callNames)) {
		name = callNames[kind]
	}
	return fmt.Sprintf("%d bytes of %s as call %d", h.length(), name, le.Uint32(h[:]))
}
