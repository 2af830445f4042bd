//go:build cluster

package e2e

import (
	"bufio"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

// host is a machine made of namespaces. It has its own name and processes, shares
// the files, and reaches nothing but its loopback and the hosts linked to it.
type host struct {
	t   *testing.T
	pid int      // of its init, whose end is that of every process on it
	env []string // for every command

	kill func()
}

func newHost(t *testing.T, name string) *host {
	t.Helper()
	// Init waits on a pipe, so that it ends however this process does.
	boot := exec.Command("bash", "-ec", `mount -t proc proc /proc; hostname "$0"; ip link set lo up; echo up; read -r`, name)
	boot.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWUTS | syscall.CLONE_NEWPID, Unshareflags: syscall.CLONE_NEWNS,
	}
	_, err := boot.StdinPipe()
	fixture.Must(t, err)
	output, err := boot.StdoutPipe()
	fixture.Must(t, err)
	boot.Stderr = boot.Stdout
	fixture.Must(t, boot.Start())
	h := &host{t: t, pid: boot.Process.Pid, kill: sync.OnceFunc(func() {
		_ = boot.Process.Kill() // it may have failed
		_ = boot.Wait()
	})}
	t.Cleanup(h.kill)
	if said, _ := bufio.NewReader(output).ReadString('\n'); said != "up\n" {
		t.Fatalf("cannot make the host %s: %s", name, said)
	}
	return h
}

// start runs a command on the host. Its process is nsenter, which passes on the exit code but no signal.
func (h *host) start(env []string, command ...string) *process {
	h.t.Helper()
	enter := []string{"--target", strconv.Itoa(h.pid), "--net", "--uts", "--pid", "--mount"}
	p := startProgram(h.t, slices.Concat(h.env, env), "nsenter", append(enter, command...)...)
	// The output of a daemon stays open until the host ends, and the process is waited for until then.
	h.t.Cleanup(h.kill)
	return p
}

// run returns the output of a command that must succeed.
func (h *host) run(command ...string) string {
	h.t.Helper()
	p := h.start(nil, command...)
	waitFor(h.t, command[0], p.ended)
	if !p.ProcessState.Success() {
		h.t.Fatalf("%v: %v\n%s%s", command, p.ProcessState, &p.stdout, p.log())
	}
	return strings.TrimSpace(p.stdout.String())
}

// listeners is the local address of each TCP and UDP socket that is open to newcomers.
func (h *host) listeners() (addresses []string) {
	for line := range strings.Lines(h.run("ss", "--no-header", "--numeric", "--listening", "--tcp", "--udp")) {
		addresses = append(addresses, strings.Fields(line)[4])
	}
	return addresses
}

// The addresses of two linked hosts, from a range that is kept for examples.
var addresses = [2]string{"192.0.2.1", "192.0.2.2"}

var hostNames = [2]string{"alpha", "beta"}

// linkedHosts is two hosts joined by a veth pair.
func linkedHosts(t *testing.T) (hosts [2]*host) {
	t.Helper()
	for i, name := range hostNames {
		hosts[i] = newHost(t, name)
	}
	// Only the network is entered here, since the hosts cannot see each other's pids.
	startProgram(t, nil, "nsenter", "--target", strconv.Itoa(hosts[0].pid), "--net",
		"ip", "link", "add", "name", "eth0", "type", "veth", "peer", "name", "eth0", "netns", strconv.Itoa(hosts[1].pid)).expect(0)
	for i, h := range hosts {
		h.run("sh", "-ec", fmt.Sprintf("ip address add %s/24 dev eth0; ip link set eth0 up", addresses[i]))
	}
	return hosts
}

// unplug makes the host lose all that arrives over its link, and tells neither end.
func (h *host) unplug() {
	h.run("nft", "add table inet cut; add chain inet cut in { type filter hook input priority 0; }; add rule inet cut in iifname eth0 drop")
}

func (h *host) plugIn() { h.run("nft", "delete table inet cut") }
