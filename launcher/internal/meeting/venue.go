package meeting

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"syscall"
)

// Role says whether an agent hosts the coordinator.
type Role int

// The roles. A Candidate hosts if it is on the venue's host, and the first there to try.
const (
	Guest Role = iota
	Host
	Candidate
)

// Venue is where the agents of a job meet. With neither Host nor File they are
// all on this host, and meet on a private socket.
type Venue struct {
	Job  string // agents that differ in it refuse each other
	Role Role

	Host string // the coordinator's, as a name or an address
	Port int    // zero means the first that is free of a few that follow from Job
	// File is where the coordinator writes its address. Guests that find none try Host.
	File string

	Lone      bool // there is no other agent
	WithRanks bool // ranks will call the coordinator
}

// Private says that nothing listens on the network.
func (v Venue) Private() bool { return v.Host == "" && v.File == "" }

func (v Venue) socket() string {
	return fmt.Sprintf("@lockstep/agents/%d/%.16x", os.Geteuid(), sha256.Sum256([]byte(v.Job)))
}

// ports lie below those that the kernel hands out, and those that PyTorch's users favour.
func (v Venue) ports() []int {
	if v.Port != 0 {
		return []int{v.Port}
	}
	const lowest, span, tries = 20000, 9000, 4
	sum := sha256.Sum256([]byte(v.Job))
	ports := make([]int, tries)
	for i := range ports {
		ports[i] = lowest + int(binary.BigEndian.Uint32(sum[4*i:])%span)
	}
	return ports
}

// addresses are those that a guest tries. Guessed ones may well be another job's.
func (v Venue) addresses() (addresses []string, guessed bool) {
	if v.Private() {
		return []string{v.socket()}, false
	}
	addresses = readNotice(v.File, v.Job)
	if len(addresses) > 0 || v.Host == "" {
		return addresses, true
	}
	for _, port := range v.ports() {
		addresses = append(addresses, net.JoinHostPort(v.Host, strconv.Itoa(port)))
	}
	return addresses, v.Port == 0
}

// listen opens the coordinator's port. It gives nil and no error to a Candidate that is not to host.
func (v Venue) listen(ctx context.Context) (l net.Listener, err error) {
	if v.Host == "" {
		return net.Listen("tcp", ":0")
	}
	local := isLocal(ctx, v.Host)
	if !local && v.Role == Candidate {
		return nil, nil
	}
	// A name may mean loopback here and something else to the others, and an address may be a NAT's.
	bind := ""
	if _, err := netip.ParseAddr(v.Host); local && (err == nil || v.Host == "localhost") {
		bind = v.Host
	}
	for _, port := range v.ports() {
		l, err = net.Listen("tcp", net.JoinHostPort(bind, strconv.Itoa(port)))
		if !errors.Is(err, syscall.EADDRINUSE) {
			break
		}
	}
	switch {
	case err == nil:
		return l, nil
	case v.Role == Candidate && errors.Is(err, syscall.EADDRINUSE):
		return nil, nil
	}
	return nil, fmt.Errorf("wait for the other nodes: %w; name a free port with --rdzv-endpoint", err)
}

func isLocal(ctx context.Context, host string) bool {
	if own, _ := os.Hostname(); host == own {
		return true
	}
	addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host) // a guest's dial reports the failure
	own := ownAddrs()
	return slices.ContainsFunc(addrs, func(a netip.Addr) bool { return a.IsLoopback() || slices.Contains(own, a.Unmap()) })
}

// ownAddrs are this host's, except those that mean nothing to another.
func ownAddrs() (own []netip.Addr) {
	addrs, _ := net.InterfaceAddrs() // then none is known
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr().IsGlobalUnicast() {
			own = append(own, prefix.Addr())
		}
	}
	return own
}
