package blob

import (
	"fmt"
	"math"
	"os"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// leastFreeBytes is the room below which a disk counts as full.
const leastFreeBytes = 1 << 20

// FreeBytes returns the room on the disk that holds dir. A filesystem that gives no figures seems endless.
func FreeBytes(dir string) uint64 {
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) != nil || disk.Blocks == 0 {
		return math.MaxUint64
	}
	if os.Geteuid() == 0 {
		return disk.Bfree * uint64(disk.Bsize)
	}
	return disk.Bavail * uint64(disk.Bsize)
}

// CheckRoom fails if the disk that holds dir is full.
func CheckRoom(dir string) error {
	if free := FreeBytes(dir); free < leastFreeBytes {
		return fmt.Errorf("the disk of %s is full, with %s free; delete files, or make room", dir, humanize.IBytes(free))
	}
	return nil
}
