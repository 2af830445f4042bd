package cluster

import (
	"bytes"
	"io/fs"
	"strconv"
	"strings"
	"syscall"
)

// processes is /proc. It tells variables that were set for this process from
// those that it merely inherited. What cannot be read there proves nothing.
type processes struct{ fs.FS }

// status is the part of /proc/PID/stat that says where a process belongs.
type status struct {
	parent, group string
	hasTerminal   bool
	controlsJobs  bool // it ignores Ctrl-Z, as an interactive shell does
}

func (p processes) read(pid, name string) []byte {
	data, _ := fs.ReadFile(p, pid+"/"+name) // it may be gone, or hidden
	return data
}

func (p processes) status(pid string) (status, bool) {
	stat := p.read(pid, "stat")
	// The name is in brackets, and may hold anything. State, parent, group, session and terminal follow it.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 5 {
		return status{}, false
	}
	s := status{parent: fields[1], group: fields[2], hasTerminal: fields[4] != "0"}
	const ignoredSignals = 30
	if len(fields) > ignoredSignals {
		mask, _ := strconv.ParseUint(fields[ignoredSignals], 10, 64) // else none
		s.controlsJobs = mask&(1<<(syscall.SIGTSTP-1)) != 0
	}
	return s, true
}

// environ looks up the variables with which a process started.
func (p processes) environ(pid string) func(string) string {
	vars := map[string]string{}
	if _, err := strconv.Atoi(pid); err == nil {
		for entry := range strings.SplitSeq(string(p.read(pid, "environ")), "\x00") {
			name, value, _ := strings.Cut(entry, "=")
			vars[name] = value
		}
	}
	return func(name string) string { return vars[name] }
}

// hasAncestor says whether the command line of a process above this one starts with prefix.
func (p processes) hasAncestor(prefix string) bool {
	const deepest = 100
	s, ok := p.status("self")
	for depth := 0; ok && depth < deepest; depth++ {
		if bytes.HasPrefix(p.read(s.parent, "cmdline"), []byte(prefix)) {
			return true
		}
		s, ok = p.status(s.parent)
	}
	return false
}
