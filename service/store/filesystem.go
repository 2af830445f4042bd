package store

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// networkKinds are filesystems that several hosts share, as the kernel names them. SQLite's log
// relies on locks and shared memory that do not reach across hosts.
var networkKinds = []string{
	"nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "ceph", "lustre", "gpfs", "beegfs", "panfs", "wekafs", "gfs2", "ocfs2",
	"orangefs", "pvfs2", "dvs", "fuse.sshfs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.s3fs", "fuse.gcsfuse", "fuse.juicefs",
	"fuse.rclone", "fuse.daos", "fuse.quobyte",
}

// networkFilesystem names the network filesystem that dir is on, if it is on one.
func networkFilesystem(dir string) string {
	var stat unix.Stat_t
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil || unix.Stat(dir, &stat) != nil {
		return ""
	}
	return networkMount(string(mounts), fmt.Sprintf("%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
}

func networkMount(mountinfo, device string) string {
	for line := range strings.Lines(mountinfo) {
		mount, source, _ := strings.Cut(line, " - ")
		kind, _, _ := strings.Cut(source, " ")
		if fields := strings.Fields(mount); len(fields) > 2 && fields[2] == device && slices.Contains(networkKinds, kind) {
			return kind
		}
	}
	return ""
}
