package lease

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"strconv"
	"syscall"
)

// process identifies a process beyond the reuse of its pid.
type process struct {
	Host string `json:"host"`
	PID  int    `json:"pid"`
	// Scope is equal for processes that see the same pids and start times: one boot
	// of one kernel, one pid namespace, one time namespace. It is empty if unknown.
	Scope string `json:"scope"`
	Start string `json:"start"` // clock ticks from boot
}

// holder is the content of a holder file. It never shrinks, so it can be
// overwritten in place.
type holder struct {
	process
	Beats uint64 `json:"beats"`
}

func (h holder) encode() []byte {
	data, _ := json.Marshal(h) // strings and integers always encode
	return append(data, '\n')
}

// decodeHolder reads a damaged file as an unknown holder, which must go stale.
func decodeHolder(data []byte) holder {
	var h holder
	if json.Unmarshal(data, &h) != nil {
		return holder{}
	}
	return h
}

// identify describes this process.
func identify() process {
	p := process{PID: os.Getpid()}
	p.Host, _ = os.Hostname()
	boot, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	pids, pidsErr := os.Readlink("/proc/self/ns/pid")
	clock, _ := os.Readlink("/proc/self/ns/time") // absent before Linux 5.6
	seenAs, _ := os.Readlink("/proc/self")        // differs if /proc belongs to another namespace
	_, start, ok := procStat(p.PID)
	if ok && bootErr == nil && pidsErr == nil && seenAs == strconv.Itoa(p.PID) {
		p.Scope, p.Start = string(bytes.TrimSpace(boot))+" "+pids+" "+clock, start
	}
	return p
}

// knowsGone reports whether p, the running process, can prove that other has ended.
func (p process) knowsGone(other process) bool {
	if p.Scope == "" || p.Scope != other.Scope || p.Host != other.Host || other.PID <= 0 {
		return false
	}
	if state, start, ok := procStat(other.PID); ok {
		return start != other.Start || state == "Z" || state == "X"
	}
	// /proc may hide other users' processes; the null signal does not.
	return errors.Is(syscall.Kill(other.PID, 0), syscall.ESRCH)
}

func procStat(pid int) (state, start string, ok bool) {
	data, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	if err != nil {
		return "", "", false
	}
	return parseStat(data)
}

// parseStat returns fields 3 and 22 of /proc/PID/stat. Field 2, the name in
// parentheses, may itself hold spaces and parentheses.
func parseStat(data []byte) (state, start string, ok bool) {
	fields := bytes.Fields(data[bytes.LastIndexByte(data, ')')+1:])
	if len(fields) < 20 {
		return "", "", false
	}
	return string(fields[0]), string(fields[19]), true
}
