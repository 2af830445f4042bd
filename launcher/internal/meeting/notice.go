package meeting

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"lockstep/internal/draft"
)

// notice is the content of a meeting file. It is only a hint: a stale one leads
// to a closed port or to a peer that fails the proof, and guests then read it again.
type notice struct {
	Job       string
	Addresses []string
}

// publish writes the meeting file, and returns what removes it.
func (v Venue) publish(listening net.Addr) (remove func(), err error) {
	port := strconv.Itoa(listening.(*net.TCPAddr).Port)
	n := notice{Job: v.Job}
	if v.Host != "" {
		n.Addresses = []string{net.JoinHostPort(v.Host, port)}
	} else {
		for _, addr := range ownAddrs() {
			n.Addresses = append(n.Addresses, net.JoinHostPort(addr.String(), port))
		}
		n.Addresses = append(n.Addresses, net.JoinHostPort("127.0.0.1", port))
	}
	if !replaceable(v.File) {
		return nil, fmt.Errorf("%s is in the way of telling the other hosts where to meet, and Lockstep did not make it; move it, or pass --rdzv-endpoint", v.File)
	}
	file, err := draft.Write(v.File, 0o600, func(w io.Writer) error { return json.NewEncoder(w).Encode(n) })
	if err == nil {
		err = file.Replace()
	}
	if err != nil {
		return nil, fmt.Errorf("tell the other hosts where to meet: %w; make the folder writable, or pass --rdzv-endpoint", err)
	}
	return sync.OnceFunc(func() {
		if slices.Equal(readNotice(v.File, v.Job), n.Addresses) {
			_ = os.Remove(v.File) // a stale one does no harm
		}
	}), nil
}

// readNotice gives nothing if the file is missing, damaged or another job's.
func readNotice(file, job string) []string {
	if file == "" {
		return nil
	}
	if dir, err := os.Open(filepath.Dir(file)); err == nil {
		_ = dir.Close() // opening makes NFS forget that the file was missing
	}
	if n, ok := parseNotice(file); ok && n.Job == job {
		return n.Addresses
	}
	return nil
}

// replaceable says that there is no such file, or that it is the notice of some job.
func replaceable(file string) bool {
	if _, err := os.Lstat(file); err != nil {
		return true // if it is not simply missing, writing fails too
	}
	_, ok := parseNotice(file)
	return ok
}

func parseNotice(file string) (n notice, ok bool) {
	const mostBytes = 1 << 20
	if info, err := os.Lstat(file); err != nil || !info.Mode().IsRegular() || info.Size() > mostBytes {
		return n, false
	}
	text, err := os.ReadFile(file)
	ok = err == nil && json.Unmarshal(text, &n) == nil && n.Job != "" && len(n.Addresses) > 0
	return n, ok
}
