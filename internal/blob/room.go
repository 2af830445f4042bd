package blob

import (
	"fmt"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// leastFreeBytes is the room below which a disk counts as full.
const leastFreeBytes = 1 << 20

// CheckRoom fails if the disk that holds dir is known to be full.
func CheckRoom(dir string) error {
	var disk unix.Statfs_t
	if known := unix.Statfs(dir, &disk) == nil && disk.Blocks > 0; !known { // some filesystems give no figures
		return nil
	}
	blocks := disk.Bavail
	if os.Geteuid() == 0 {
		blocks = disk.Bfree
	}
	if free := blocks * uint64(disk.Bsize); free < leastFreeBytes {
		return fmt.Errorf("the disk of %s is full, with %s free; delete files, or make room", dir, humanize.IBytes(free))
	}
	return nil
}
