package keeper

import (
	"os"
	"runtime"
	"syscall"
)

const (
	// processName is the keeper's whole command line. It lacks the launcher's name
	// so that killing that by name leaves the keeper to clean up.
	processName = "rank-keeper"
	// socketFD is the keeper's end of its socket to the launcher.
	socketFD = 3
)

func inKeeper() bool { return len(os.Args) == 1 && os.Args[0] == processName }

// spawn starts a keeper with that stdin, stdout and stderr, of which a nil one is the null
// device. The keeper exits when socket closes, and must be waited for.
func spawn(streams [3]*os.File) (pid, socket int, err error) {
	var files [socketFD + 1]uintptr
	for i, f := range streams {
		if f == nil {
			if f, err = os.OpenFile(os.DevNull, os.O_RDWR, 0); err != nil {
				return 0, 0, err
			}
			defer f.Close()
		}
		files[i] = f.Fd()
	}
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, 0, os.NewSyscallError("socketpair", err)
	}
	defer syscall.Close(ends[1])
	files[socketFD] = uintptr(ends[1])

	// The path is valid even if the file has been replaced.
	pid, err = syscall.ForkExec("/proc/self/exe", []string{processName}, &syscall.ProcAttr{
		Env:   os.Environ(),
		Files: files[:],
		// Out of the launcher's process group, it survives a kill of that.
		Sys: &syscall.SysProcAttr{Setsid: true},
	})
	runtime.KeepAlive(streams)
	if err != nil {
		_ = syscall.Close(ends[0])
		return 0, 0, os.NewSyscallError("exec /proc/self/exe", err)
	}
	return pid, ends[0], nil
}
