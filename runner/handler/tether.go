package handler

import (
	"os"

	"golang.org/x/sys/unix"
)

// tether has the kernel kill a copy's whole process group when its rank dies, even if no process is left to do so.
// Pdeathsig would reach only the shell. It is a pipe that nobody writes: the copy inherits the reading end,
// which is set to raise SIGKILL in place of SIGIO when the rank's end closes.
type tether struct {
	theirs *os.File
	ours   int
}

func newTether(pipe [2]int) tether { return tether{os.NewFile(uintptr(pipe[0]), ""), pipe[1]} }

// tie comes before theirs is closed. If the kernel refuses, the launcher still ends the group.
func (t tether) tie(group int) {
	for _, setting := range [][2]int{{unix.F_SETSIG, int(unix.SIGKILL)}, {unix.F_SETOWN, -group}, {unix.F_SETFL, unix.O_ASYNC}} {
		if _, err := unix.FcntlInt(t.theirs.Fd(), setting[0], setting[1]); err != nil {
			return
		}
	}
}
