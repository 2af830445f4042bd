package keeper

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Link is the launcher's hold on its keeper. Each cleans up if the other is killed.
type Link struct {
	// Events is closed when the keeper ends: before Wait, only if it died.
	Events <-chan Event

	pid     int
	socket  *os.File
	orders  *gob.Encoder
	scratch string
}

// keepers are the pids of all this process's keepers. Being a subreaper belongs
// to the process, so concurrent Links share it, and must spare each other's.
var keepers = struct {
	sync.Mutex
	pids map[int]bool
}{pids: map[int]bool{}}

// Open starts a keeper that has no ranks yet. It lasts until Wait. The ranks share the
// streams, which are stdin, stdout and stderr. The keeper survives the usual stop signals, and also those in catch.
func Open(streams [3]*os.File, catch []syscall.Signal) (*Link, error) {
	pid, fd, err := enlist(streams)
	if err != nil {
		return nil, fmt.Errorf("start the keeper of the ranks: %w", err)
	}
	socket := pollable(fd, "keeper")
	l := &Link{pid: pid, socket: socket, orders: gob.NewEncoder(socket), Events: decodeAll[Event](gob.NewDecoder(socket))}
	l.send(order{Catch: catch})
	return l, nil
}

// enlist spawns a keeper, and has this process adopt what the keeper leaves if it dies.
func enlist(streams [3]*os.File) (pid, socket int, err error) {
	keepers.Lock()
	defer keepers.Unlock()
	if err := setSubreaper(true); err != nil {
		return 0, 0, err
	}
	pid, socket, err = spawn(streams)
	if err != nil {
		return 0, 0, errors.Join(err, setSubreaper(len(keepers.pids) > 0))
	}
	keepers.pids[pid] = true
	return pid, socket, nil
}

func discharge(pid int) error {
	keepers.Lock()
	defer keepers.Unlock()
	delete(keepers.pids, pid)
	return setSubreaper(len(keepers.pids) > 0)
}

// Start starts ranks that are not running. What their earlier starts left behind is killed first.
func (l *Link) Start(specs []Spec) { l.send(order{Start: specs}) }

// PruneAtEnd names a tree whose folders are removed at the end, unless they hold a file.
func (l *Link) PruneAtEnd(dir string) {
	l.scratch = dir
	l.send(order{Scratch: dir})
}

// Signal signals the process groups of some ranks, or of all if none is named.
func (l *Link) Signal(sig syscall.Signal, ranks ...int) { l.send(order{Signal: sig, Ranks: ranks}) }

// Poll asks which ranks have begun to exit. The answer follows the events of those that have ended.
func (l *Link) Poll() { l.send(order{Poll: true}) }

func (l *Link) send(o order) {
	_ = l.orders.Encode(o) // if the keeper is gone, its events end too
}

// Wait kills any rank that is left, and ends the keeper. After it no descendant of the
// keeper is left, and all output has been passed on. A stalled console is given up on if hurry
// is set, or once impatience yields. If the keeper did not end by itself, the error holds a Death.
func (l *Link) Wait(hurry bool, impatience <-chan os.Signal) error {
	l.send(order{Finish: true})
	if hurry {
		_ = l.socket.Close()
	}
	for open := true; open; {
		select {
		case _, open = <-l.Events:
		case <-impatience:
			_ = l.socket.Close()
		}
	}
	_ = l.socket.Close()
	if err := awaitExit(l.pid, unix.WNOWAIT); err != nil {
		return errors.Join(fmt.Errorf("wait for the keeper: %w", err), discharge(l.pid))
	}
	zombie, err := readProcess(l.pid)
	if err == nil && zombie.status != 0 {
		err = errors.Join(Death{l.pid, zombie.status}, killStrays(zombie))
		pruneScratch(l.scratch)
	}
	return errors.Join(err, awaitExit(l.pid, 0), discharge(l.pid))
}

// Death is how a keeper ended, if not by itself with 0.
type Death struct {
	pid    int
	status syscall.WaitStatus
}

func (d Death) Error() string {
	how := fmt.Sprint("exit status ", d.status.ExitStatus())
	if d.status.Signaled() {
		how = fmt.Sprint("signal: ", d.Signal())
	}
	return fmt.Sprintf("the keeper of the ranks (pid %d) died (%s), so they were killed; run the job again", d.pid, how)
}

// Signal is negative if the keeper exited.
func (d Death) Signal() syscall.Signal { return d.status.Signal() }

// killStrays kills whatever a keeper that died has left to this process.
func killStrays(keeper process) error {
	session, err := unix.Getsid(0)
	if err != nil {
		return os.NewSyscallError("getsid", err)
	}
	keepers.Lock()
	defer keepers.Unlock()
	// No descendant of the keeper can get back into this session.
	return killChildren(func(p process) bool {
		return p.session != session && p.started >= keeper.started && !keepers.pids[p.pid]
	})
}
