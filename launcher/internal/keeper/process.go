package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// process is what /proc/PID/stat says.
type process struct {
	pid, parent, group, session int
	started                     int64              // in clock ticks since boot
	exiting                     bool               // it has begun to exit, or is a zombie
	status                      syscall.WaitStatus // a zombie's, as wait gives it
	busy                        bool               // it is running, ready to run or in an uninterruptible wait
	used                        int64              // processor time, in clock ticks of 10 ms
}

// starting says that a process has neither done any work to speak of, nor come to wait for anything.
func (p process) starting() bool { return p.busy && p.used < 5 }

func readProcess(pid int) (process, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return process{}, err
	}
	// Field 2 is the name, in brackets, and may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 50 {
		return process{}, fmt.Errorf("/proc/%d/stat has too few fields", pid)
	}
	field := func(n int) int64 { // numbered as in proc(5)
		v, _ := strconv.ParseInt(fields[n-3], 10, 64)
		return v
	}
	const pfExiting = 0x4
	return process{
		pid: pid, parent: int(field(4)), group: int(field(5)), session: int(field(6)),
		exiting: field(9)&pfExiting != 0, started: field(22), status: syscall.WaitStatus(field(52)),
		busy: fields[0] == "R" || fields[0] == "D", used: field(14) + field(15),
	}, nil
}

// processes lists those for which keep is true.
func processes(keep func(process) bool) ([]process, error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	var found []process
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		if p, err := readProcess(pid); err == nil && keep(p) {
			found = append(found, p)
		}
	}
	return found, nil
}

// killChildren kills and reaps the children of this process that are doomed,
// with their process groups. In a subreaper their children then become its own,
// so it repeats until the whole tree is gone. A child's pid is safe to signal,
// since it cannot be reused before it is reaped here.
func killChildren(doomed func(process) bool) error {
	self := os.Getpid()
	for hasChild(unix.P_ALL, 0) {
		children, err := processes(func(p process) bool {
			return p.parent == self && hasChild(unix.P_PID, p.pid) && doomed(p)
		})
		if err != nil {
			return err
		}
		var killed []int
		for _, p := range children {
			if p.group > 1 && p.group != unix.Getpgrp() {
				_ = unix.Kill(-p.group, unix.SIGKILL) // at one stroke, so that forking cannot outrun it
			}
			if unix.Kill(p.pid, unix.SIGKILL) == nil { // one that became another user is out of reach
				killed = append(killed, p.pid)
			}
		}
		if len(killed) == 0 {
			break
		}
		for _, pid := range killed {
			if err := awaitExit(pid, 0); err != nil {
				return fmt.Errorf("wait for pid %d: %w", pid, err)
			}
		}
	}
	return nil
}

func hasChild(idType, id int) bool {
	return unix.Waitid(idType, id, new(unix.Siginfo), unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) == nil
}

func awaitExit(pid, options int) error {
	for {
		if err := unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|options, nil); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// setSubreaper says whether orphans among this process's descendants become its children.
func setSubreaper(on bool) error {
	var arg uintptr
	if on {
		arg = 1
	}
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, arg, 0, 0, 0))
}
