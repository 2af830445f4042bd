package metrics

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"lockstep/internal/peercred"
)

const (
	// variable gives a process the name of the ledger that its launcher holds.
	variable = "LOCKSTEP_METRICS"
	// patience bounds a wait for the holder of a ledger, or for an HTTP peer.
	patience = 20 * time.Second
)

// socket is in the abstract namespace, where a name vanishes with its process.
func socket(name string) *net.UnixAddr {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d/%s", os.Geteuid(), name))
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@lockstep/metrics/%x", sum[:16])}
}

// outputName is the name of the ledger of the job that writes a file.
func outputName(path string) string {
	if abs, err := filepath.Abs(path); err == nil {
		path = abs
	}
	dir, _ := filepath.EvalSymlinks(filepath.Dir(path)) // without it there is no such job
	return "output " + filepath.Join(dir, filepath.Base(path))
}

// offer hands the ledger to each of this user's processes that calls, until the listener is closed.
func (l *ledger) offer(listener *net.UnixListener) {
	for rights := unix.UnixRights(int(l.file.Fd())); ; {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(100 * time.Millisecond) // out of descriptors, for now
			continue
		}
		if peercred.Check(conn) == nil {
			_, _, _ = conn.WriteMsgUnix([]byte{format}, rights, nil) // the caller will say that it got none
		}
		_ = conn.Close()
	}
}

// fetchLedger asks the holder of a name for its ledger.
func fetchLedger(name string) (*ledger, error) {
	conn, err := net.DialUnix("unix", nil, socket(name))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if err := cmp.Or(peercred.Check(conn), conn.SetDeadline(time.Now().Add(patience))); err != nil {
		return nil, err
	}
	version, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	_, n, _, _, err := conn.ReadMsgUnix(version, control)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	if err != nil || len(messages) != 1 {
		return nil, cmp.Or(err, errors.New("its holder has left"))
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fds[0]), "metrics")
	if version[0] != format {
		return nil, errors.Join(errFormat, file.Close())
	}
	return mapLedger(file)
}

// meet returns the listener of a name if this process is the first to ask for it, and otherwise the ledger of the one that was.
func meet(name string) (*net.UnixListener, *ledger, error) {
	for deadline := time.Now().Add(patience); ; time.Sleep(2 * time.Millisecond) {
		listener, err := net.ListenUnix("unix", socket(name))
		if !errors.Is(err, unix.EADDRINUSE) {
			return listener, nil, err
		}
		// The first may not be listening yet, or may have failed to start.
		if l, err := fetchLedger(name); err == nil || errors.Is(err, errFormat) || time.Now().After(deadline) {
			return nil, l, err
		}
	}
}
