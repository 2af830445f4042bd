package limits

import (
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"
)

// unified stands for the cgroup v2 hierarchy, which /proc lists with no controller.
const unified = ""

// cgroups lists the folders of this process's cgroup and of every ancestor that
// is mounted, in the hierarchy of a v1 controller or in the unified one.
func (h host) cgroups(controller string) []string {
	group, ok := h.membership(controller)
	if !ok {
		return nil
	}
	var dirs []string
	for _, m := range h.mounts(controller) {
		// A container mounts only its own subtree, while /proc may give the whole path.
		below, ok := strings.CutPrefix(group+"/", strings.TrimSuffix(m.root, "/")+"/")
		if !ok || strings.HasPrefix(below, "../") {
			continue
		}
		for below = path.Clean(below); below != "."; below = path.Dir(below) {
			dirs = append(dirs, path.Join(m.point, below))
		}
		dirs = append(dirs, m.point)
	}
	return dirs
}

// identity names a cgroup on its machine. Its folder does not: every container sees its own as /sys/fs/cgroup.
func (h host) identity(dir string) string {
	info, err := fs.Stat(h.FS, strings.TrimPrefix(dir, "/"))
	if err != nil {
		return dir
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok {
		return fmt.Sprintf("cgroup %d:%d", stat.Dev, stat.Ino)
	}
	return dir
}

// membership reads lines of the form ID:CONTROLLERS:PATH.
func (h host) membership(controller string) (string, bool) {
	for line := range strings.SplitSeq(h.read("/proc/self/cgroup"), "\n") {
		if f := strings.SplitN(line, ":", 3); len(f) == 3 && listed(f[1], controller) {
			return strings.TrimSuffix(f[2], "/"), true
		}
	}
	return "", false
}

// mount says that the cgroup root appears at the folder point.
type mount struct{ root, point string }

var unescape = strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace

// mounts reads lines of the form ID PARENT DEVICE ROOT POINT ... - TYPE SOURCE OPTIONS.
func (h host) mounts(controller string) []mount {
	var mounts []mount
	for line := range strings.SplitSeq(h.read("/proc/self/mountinfo"), "\n") {
		before, after, _ := strings.Cut(line, " - ")
		where, what := strings.Split(before, " "), strings.Split(after, " ")
		if len(where) < 5 || len(what) < 3 {
			continue
		}
		if what[0] == "cgroup2" && controller == unified || what[0] == "cgroup" && listed(what[2], controller) {
			mounts = append(mounts, mount{unescape(where[3]), unescape(where[4])})
		}
	}
	return mounts
}

func listed(commaList, item string) bool { return slices.Contains(strings.Split(commaList, ","), item) }
