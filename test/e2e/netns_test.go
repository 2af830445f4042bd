//go:build cluster

package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"lockstep/launcher"
)

// startAsNode starts one of the two halves of a job, which has two ranks on each host.
func (j *job) startAsNode(hosts [2]*host, node int, env []string, flags ...string) *process {
	j.t.Helper()
	if !slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, "--tensor-parallel-size") }) {
		flags = slices.Concat(flags, []string{"--tensor-parallel-size=4"})
	}
	return hosts[node].start(env, slices.Concat([]string{binary, "run"}, j.flags(
		"--nnodes=2", fmt.Sprint("--node-rank=", node), "--rdzv-endpoint="+addresses[0],
		"--nproc-per-node=2"), flags)...)
}

func (j *job) startOn(hosts [2]*host, flags ...string) [2]*process {
	j.t.Helper()
	return [2]*process{j.startAsNode(hosts, 0, nil, flags...), j.startAsNode(hosts, 1, nil, flags...)}
}

// expectLoss checks that a node fails, that its last line names the other, and that no rank sat out the grace period.
func (p *process) expectLoss(other int, since time.Time) {
	p.t.Helper()
	lines := strings.Split(strings.TrimSpace(p.expect(1).log()), "\n")
	last := lines[len(lines)-1]
	if !strings.Contains(last, hostNames[other]) {
		p.t.Fatalf("the last line does not name %s\n%s", hostNames[other], p.log())
	}
	if strings.Contains(p.log(), fmt.Sprint("did not stop within ", launcher.DefaultGrace)) {
		p.t.Fatalf("a rank went on waiting for the lost host\n%s", p.log())
	}
	p.t.Logf("all had exited after %v: %s", time.Since(since).Round(100*time.Millisecond), last)
}

// resumeOn finishes the job, and checks that no stored answer is computed again.
func (j openEnded) resumeOn(hosts [2]*host) {
	j.t.Helper()
	kept, unbroken := len(successes(j.partial())), j.shorten()
	nodes := j.startOn(hosts)
	nodes[1].expect(0, fmt.Sprintf("requests=%d kept=%d", len(unbroken.results())-kept, kept))
	nodes[0].expect(0)
	j.equals(unbroken)
}

// The cut goes through a replica, or between a replica and the owner that feeds it.
func TestClusterCutLink(t *testing.T) {
	t.Parallel()
	for _, replica := range []string{"4", "2"} {
		t.Run(replica, func(t *testing.T) {
			t.Parallel()
			j := newOpenEnded(t)
			hosts := linkedHosts(t)
			nodes := j.startOn(hosts, "--max-num-seqs=1", "--tensor-parallel-size="+replica, "--collective-timeout=24h")
			j.awaitResults(nodes[1], 3)
			if replica == "2" {
				nodes[0].awaitLoads(1)
			}
			for _, h := range hosts {
				h.unplug()
			}
			cut := time.Now()
			for i, p := range nodes {
				p.expectLoss(1-i, cut)
			}
			for _, h := range hosts {
				h.plugIn()
			}
			j.resumeOn(hosts)
		})
	}
}

// One host has the coordinator, and the other the output's lease.
func TestClusterKilledHost(t *testing.T) {
	t.Parallel()
	for victim, name := range hostNames {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j := newOpenEnded(t)
			hosts := linkedHosts(t)
			nodes := j.startOn(hosts, "--max-num-seqs=1")
			j.awaitResults(nodes[1], 3)
			hosts[1-victim].unplug() // a host that loses power closes no connection
			hosts[victim].kill()
			nodes[1-victim].expectLoss(victim, time.Now())
			j.resumeOn(linkedHosts(t))
		})
	}
}

func TestClusterWrongTokenIsRefused(t *testing.T) {
	t.Parallel()
	right, wrong := []string{"LOCKSTEP_TOKEN=the-right-one"}, []string{"LOCKSTEP_TOKEN=some-other-one"}
	j, unbroken := twinJobs(t, 20)
	hosts := linkedHosts(t)
	first := j.startAsNode(hosts, 0, right)
	waitFor(t, "the first node to listen", func() bool { return len(hosts[0].listeners()) > 0 })
	stranger := j.startAsNode(hosts, 1, wrong).expect(1, "token")

	second := j.startAsNode(hosts, 1, right).expect(0)
	first.expect(0)
	j.equals(unbroken)
	if logs := first.log() + stranger.log() + second.log(); strings.Contains(logs, "right-one") || strings.Contains(logs, "other-one") {
		t.Errorf("a token was logged\n%s", logs)
	}
}

func TestClusterOneHostListensOnlyOnLoopback(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ outer, flags []string }{
		{nil, []string{"--nproc-per-node=2"}},
		{nil, []string{"--nproc-per-node=2", "--tensor-parallel-size=1"}},
		{[]string{binary, "launch", "--nproc-per-node=2"}, nil},
	} {
		h, j := linkedHosts(t)[0], endlessJob(t)
		p := h.start(nil, slices.Concat(c.outer, []string{binary, "run"}, j.flags(c.flags...))...)
		for running := false; !running; {
			if running = len(successes(j.partial())) > 0; p.ended() {
				t.Fatalf("%v: the job ended\n%s", c, p.log())
			}
			for _, address := range h.listeners() {
				if parsed, err := netip.ParseAddrPort(address); err != nil || !parsed.Addr().IsLoopback() {
					t.Fatalf("%v: the job listens on %s", c, address)
				}
			}
		}
		h.kill()
	}
}
