package batchfile

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

const ownerOnly fs.FileMode = 0o600

// fileMode is the most open mode that a new file beside out may have. The copy of a piped input is owner-only.
func fileMode(o Options, out string) fs.FileMode {
	path := cmp.Or(o.Spool.Input, o.Input)
	var in syscall.Stat_t
	if syscall.Stat(path, &in) != nil {
		return ownerOnly
	}
	mode := fs.FileMode(in.Mode)&0o666 | ownerOnly
	// With an access list, the group's bits only bound that list.
	_, noList := unix.Getxattr(path, "system.posix_acl_access", nil)
	if noList == nil || in.Gid != groupOfNewFiles(filepath.Dir(out)) {
		others := mode & 0o006
		mode &= ownerOnly | others<<3 | others
	}
	return mode
}

func groupOfNewFiles(folder string) uint32 {
	var info syscall.Stat_t
	if syscall.Stat(folder, &info) == nil && info.Mode&syscall.S_ISGID != 0 {
		return info.Gid
	}
	return uint32(os.Getegid())
}

// folderMode lets those enter a folder who may read its files.
func folderMode(file fs.FileMode) fs.FileMode { return file | ownerOnly | (file|ownerOnly)&0o444>>2 }
