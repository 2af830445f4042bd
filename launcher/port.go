package launcher

import (
	"cmp"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// ReservePort finds a MASTER_PORT that is free on every interface, as PyTorch's
// rank 0 needs. Until release the kernel gives it to nobody else who asks for a
// free port, yet a server can bind it with SO_REUSEADDR, because this socket never listens.
func ReservePort() (port int, release func(), err error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, fmt.Errorf("find a free MASTER_PORT: %w", err)
	}
	socket := os.NewFile(uintptr(fd), "MASTER_PORT")
	release = func() { _ = socket.Close() }
	bindErr := unix.Bind(fd, &unix.SockaddrInet4{})
	addr, err := unix.Getsockname(fd)
	if err := cmp.Or(bindErr, err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)); err != nil {
		release()
		return 0, nil, fmt.Errorf("find a free MASTER_PORT: %w", err)
	}
	return addr.(*unix.SockaddrInet4).Port, release, nil
}
