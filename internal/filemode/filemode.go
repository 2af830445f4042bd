// Package filemode keeps what is made from a file no more open than that file.
package filemode

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

const ownerOnly fs.FileMode = 0o600

// File is the most open mode for a new file in dir that is made from the sources. dir need not exist yet.
func File(dir string, sources ...string) fs.FileMode {
	mode, group := fs.FileMode(0o666), groupOfNewFiles(dir)
	for _, source := range sources {
		var info syscall.Stat_t
		if syscall.Stat(source, &info) != nil {
			return ownerOnly
		}
		mode &= fs.FileMode(info.Mode) | ownerOnly
		// The group's bits say nothing of another group. With an access list, they only bound that list.
		_, listErr := unix.Getxattr(source, "system.posix_acl_access", nil)
		if listErr == nil || info.Gid != group {
			others := fs.FileMode(info.Mode) & 0o006
			mode &= ownerOnly | others<<3 | others
		}
	}
	return mode
}

// Folder is the mode for a folder of files with that mode: whoever may read them may enter it.
func Folder(file fs.FileMode) fs.FileMode { return file | 0o700 | (file&0o044)>>2 }

func groupOfNewFiles(dir string) uint32 {
	var info syscall.Stat_t
	switch err := syscall.Stat(dir, &info); {
	case err != nil && filepath.Dir(dir) != dir:
		return groupOfNewFiles(filepath.Dir(dir))
	case err == nil && info.Mode&syscall.S_ISGID != 0:
		return info.Gid
	}
	return uint32(os.Getegid())
}
