//go:build cuda

package nccl

import (
	"errors"

	"lockstep/collective"
	"lockstep/device/nvidia/driver"
)

// Rank implements collective.Host.
func (g *Group) Rank() int { return g.host.Rank() }

// Size implements collective.Host.
func (g *Group) Size() int { return g.host.Size() }

func (g *Group) lead() int { return g.Size() - 1 }

// Hosts implements collective.Host.
func (g *Group) Hosts() []int { return g.host.Hosts() }

// Watch implements collective.Host.
func (g *Group) Watch() *collective.Watch { return g.watch }

// begin counts a call on the host too, so that a rank that closes its Group without making it is named.
func (g *Group) begin() {
	if g.watch != nil && !g.closed {
		g.watch.Begin()
	}
}

// Announce implements collective.Host.
func (g *Group) Announce(msg []byte, root int) ([]byte, error) {
	g.begin()
	return g.host.Announce(msg, root)
}

// Exchange implements collective.Host.
func (g *Group) Exchange(mine uint64, all []uint64) error {
	g.begin()
	return g.host.Exchange(mine, all)
}

// Abort implements collective.Host. A GPU can fault because a peer's memory went
// with its process, so for an error of the driver it first sees whether all ranks live.
func (g *Group) Abort(cause error) {
	if _, onGPU := errors.AsType[*driver.Error](cause); onGPU && g.watch != nil {
		g.watch.RollCall()
	}
	g.host.Abort(cause)
}

// Done implements collective.Host.
func (g *Group) Done() <-chan struct{} { return g.host.Done() }

// Err implements collective.Host.
func (g *Group) Err() error { return g.host.Err() }

// Conclude implements collective.Host. It may also follow Close, for as long as the host group is open.
func (g *Group) Conclude(code int) (int, error) { return g.host.Conclude(code) }
