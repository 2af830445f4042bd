package e2e

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

// In these tests every timeout that could name a rank, or end its peers, is far beyond their
// patience. So they pass only if the death itself is noticed, however slow the machine is.

func TestADeadRankIsNamedWhileItsPeersStillRun(t *testing.T) {
	p := start(t, nil, "launch", "--nproc-per-node=2", "--shutdown-timeout=86400", "--monitor-interval=86400",
		"sh", "-c", "trap '' TERM; echo ready >&2; exec sleep 86400")
	waitFor(t, "both ranks", func() bool { return strings.Count(p.log(), "ready") == 2 })
	peer := p.rank(0)
	fixture.Must(t, syscall.Kill(p.rank(1), syscall.SIGKILL))
	waitFor(t, "the rank to be named", func() bool { return strings.Contains(p.log(), "rank 1 was killed by SIGKILL") })
	fixture.Must(t, syscall.Kill(peer, syscall.SIGKILL))
	p.expect(137)
}

// The launcher's keeper is stopped, so that nothing but the group can tell the survivor.
func TestARankNoticesItsPeersDeathWithoutTheLauncherOrATimeout(t *testing.T) {
	for victim := range 2 {
		j := endlessJob(t)
		p := j.start(2, "--max-restarts=0", "--tensor-parallel-size=2", "--collective-timeout=24h")
		j.awaitResults(p, 1)
		dead, survivor := p.rank(victim), p.rank(1-victim)
		_, keeper := stateAndParent(t, dead)
		fixture.Must(t, syscall.Kill(keeper, syscall.SIGSTOP))
		t.Cleanup(func() {
			if !p.ended() {
				_ = syscall.Kill(keeper, syscall.SIGCONT) // so that it cleans up after a failure
			}
		})
		fixture.Must(t, syscall.Kill(dead, syscall.SIGKILL))
		waitFor(t, "the survivor to exit", func() bool {
			state, _ := stateAndParent(t, survivor)
			return state == "Z"
		})
		fixture.Must(t, syscall.Kill(keeper, syscall.SIGCONT))
		p.expectBlame(victim, dead)
	}
}

func stateAndParent(t *testing.T, pid int) (state string, parent int) {
	t.Helper()
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	fixture.Must(t, err)
	_, err = fmt.Sscan(string(stat[bytes.LastIndexByte(stat, ')')+1:]), &state, &parent)
	fixture.Must(t, err)
	return state, parent
}
