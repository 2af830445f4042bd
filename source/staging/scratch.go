package staging

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/zeebo/xxh3"
)

// lockName is a file in a scratch folder, which its maker keeps locked for as long as it lives.
const lockName = "lock"

// NewScratch makes a private folder in parent, or in the temporary folder if that is empty, and returns
// its absolute path. It first removes those that this user's killed workers have left there from this host.
func NewScratch(parent string) (dir string, remove func() error, err error) {
	if parent == "" {
		parent = os.TempDir()
	}
	if parent, err = filepath.Abs(parent); err != nil {
		return "", nil, err
	}
	// On shared storage, another host's lock may not show.
	host, _ := os.Hostname()
	prefix := fmt.Sprintf("lockstep-worker-%08x-", uint32(xxh3.HashString(host)))
	entries, _ := os.ReadDir(parent) // MkdirTemp tells what is wrong with it
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), prefix) && entry.IsDir() {
			removeIfAbandoned(filepath.Join(parent, entry.Name()))
		}
	}

	if dir, err = os.MkdirTemp(parent, prefix); err != nil {
		return "", nil, err
	}
	lock, err := os.CreateTemp(dir, "")
	if err != nil {
		_ = os.Remove(dir)
		return "", nil, err
	}
	// The file gets its name only once it is locked. Where there are no locks, the folder is never taken for abandoned.
	if tryLock(lock) {
		_ = os.Rename(lock.Name(), filepath.Join(dir, lockName))
	}
	return dir, func() error {
		lock.Close() // first, since NFS keeps a file that is open
		return os.RemoveAll(dir)
	}, nil
}

func tryLock(f *os.File) bool {
	return syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) == nil
}

func removeIfAbandoned(dir string) {
	info, err := os.Lstat(dir)
	if err != nil || int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return
	}
	lock, err := os.OpenFile(filepath.Join(dir, lockName), os.O_RDWR, 0)
	if err != nil {
		return
	}
	abandoned := tryLock(lock)
	if lock.Close(); abandoned {
		_ = os.RemoveAll(dir) // nothing depends on it
	}
}
