package auth

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// unixPrefix starts the address of a Unix socket.
const unixPrefix = "unix:"

// longestSocketPath leaves room for the zero that ends sun_path.
const longestSocketPath = len(syscall.RawSockaddrUnix{}.Path) - 1

// socketPath gives the absolute path in unix:PATH or unix://PATH.
func socketPath(address string) (string, error) {
	path := strings.TrimPrefix(strings.TrimPrefix(address, unixPrefix), "//")
	switch {
	case path == "":
		return "", fmt.Errorf("%q names no socket; write unix:PATH", address)
	case path[0] == '@':
		return "", fmt.Errorf("%q is an abstract socket, which any user can take; give a path", address)
	case strings.HasPrefix(path, "~/"):
		return "", fmt.Errorf("the shell has left the ~ in %q; write $HOME", address)
	}
	path, err := filepath.Abs(path)
	if err == nil && len(path) > longestSocketPath {
		err = fmt.Errorf("the socket's path %q is longer than the system's limit of %d bytes", path, longestSocketPath)
	}
	return path, err
}

// socket is a listener at a path.
type socket struct {
	net.Listener
	path string
	file fs.FileInfo
}

// listenUnix makes a socket that only this user can connect to. It replaces only a dead socket of this user's.
func listenUnix(path string) (net.Listener, error) {
	if err := removeDeadSocket(path); err != nil {
		return nil, err
	}
	// Linux gives the file the mode that the socket has when it is bound, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var chmodErr error
		err := raw.Control(func(fd uintptr) { chmodErr = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmodErr)
	}}
	l, err := config.Listen(context.Background(), "unix", path)
	if err != nil {
		return nil, err
	}
	l.(*net.UnixListener).SetUnlinkOnClose(false)
	file, _ := os.Lstat(path) // if it is gone already, Close removes nothing
	return &socket{l, path, file}, nil
}

// removeDeadSocket removes what a killed server has left. It leaves one that is alive for bind to refuse.
func removeDeadSocket(path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%s exists and is not a socket; give --listen another path", path)
	case int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid():
		return fmt.Errorf("the socket %s belongs to another user; give --listen a path in a folder of your own", path)
	}
	probe, err := net.Dial("unix", path)
	if err == nil {
		return probe.Close()
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		return os.Remove(path)
	}
	return nil
}

// Close removes the file, unless another has taken its place.
func (s *socket) Close() error {
	if now, err := os.Lstat(s.path); err == nil && os.SameFile(s.file, now) {
		_ = os.Remove(s.path) // else the next server does
	}
	s.file = nil // its inode's number may be used again
	return s.Listener.Close()
}
