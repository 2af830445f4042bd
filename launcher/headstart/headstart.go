// Package headstart starts the process of a launcher's keeper. A program that is
// about to launch can have that done while its own packages are still being
// initialised, which takes as long as the keeper's start.
//
// A package is initialised once its imports are, so this one must import little.
package headstart

import (
	"os"
	"sync/atomic"
	"syscall"
)

const (
	// Name is the keeper's whole command line. It lacks the launcher's name
	// so that killing that by name leaves the keeper to clean up.
	Name = "rank-keeper"
	// FD is the keeper's end of its socket to the launcher.
	FD = 3
)

// InKeeper reports whether this process is a keeper.
func InKeeper() bool { return len(os.Args) == 1 && os.Args[0] == Name }

// Process is a keeper that has been told nothing yet. It exits when Socket closes, and must be waited for.
type Process struct{ PID, Socket int }

// ahead is what Begin started, until it is taken.
var ahead atomic.Pointer[Process]

// Begin starts a keeper for the next launcher.Run, unless one is waiting. Call it from an init function,
// and call Cancel before the process exits. The ranks get the working directory, user, limits and
// inheritable descriptors that this process has now, so a program that changes those later must not call it.
func Begin() {
	// A keeper runs that init function too, and each would start the next.
	if InKeeper() || ahead.Load() != nil {
		return
	}
	if p, err := start(); err == nil { // Take tries again, and reports why
		ahead.Store(&p)
	}
}

// Cancel ends the keeper that Begin started, unless it has been taken.
func Cancel() {
	if p := ahead.Swap(nil); p != nil {
		p.Kill()
	}
}

// Take returns the keeper that Begin started, or else a new one. It is for package launcher.
func Take() (Process, error) {
	if p := ahead.Swap(nil); p != nil {
		return *p, nil
	}
	return start()
}

func start() (Process, error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return Process{}, os.NewSyscallError("socketpair", err)
	}
	defer syscall.Close(fds[1])
	// The path is valid even if the file has been replaced.
	pid, err := syscall.ForkExec("/proc/self/exe", []string{Name}, &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: []uintptr{0, 1, 2, FD: uintptr(fds[1])},
		// Out of the launcher's process group, it survives a kill of that.
		Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		_ = syscall.Close(fds[0])
		return Process{}, os.NewSyscallError("exec /proc/self/exe", err)
	}
	return Process{PID: pid, Socket: fds[0]}, nil
}

// Kill disposes of a keeper that is not to be used.
func (p Process) Kill() {
	_ = syscall.Kill(p.PID, syscall.SIGKILL) // a child's pid stays valid until it is waited for
	_, _ = syscall.Wait4(p.PID, nil, 0, nil)
	_ = syscall.Close(p.Socket)
}
