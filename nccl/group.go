//go:build cuda

package nccl

import (
	"errors"
	"slices"

	"lockstep/collective"
	"lockstep/device"
)

// Config is the same on every rank.
type Config struct {
	// ShareGPU lets ranks use the same GPU, which NCCL otherwise refuses. Each
	// process then poses as a host of its own, and data goes over TCP.
	// That shows whether a job is correct, and nothing about its speed.
	ShareGPU bool
	// HiddenPeers says that this process does not see the GPUs of all the group's ranks on its host.
	// It is the one field that may differ between ranks, and changes only the advice if Join fails.
	HiddenPeers bool
}

// advice names the usual cures for a communicator that cannot connect.
func (c Config) advice(lib *Library) string {
	usual := "NCCL_DEBUG=INFO shows the cause, and the usual cures are NCCL_NVLS_ENABLE=0, NCCL_CUMEM_HOST_ENABLE=0, " +
		"NCCL_SOCKET_IFNAME between hosts, in a container a larger --shm-size and ulimit -l, or another NCCL than " + lib.Path
	if !c.HiddenPeers {
		return usual
	}
	return "this rank does not see the GPUs of its neighbours, which NCCL must open; " +
		"under Slurm, ask for --gpus-per-node with --gpu-bind=none in place of --gpus-per-task; otherwise " + usual
}

// Group implements collective.Group. The goroutine that drives its Device makes
// all calls, Close included, except Abort, Done, Err and Conclude.
//
// It departs from that interface in two ways. AllReduce adds in an order of
// NCCL's choosing. And Broadcast and AllReduce of whole rows include the
// padding between those rows, which stays zero if it was.
type Group struct {
	host   collective.Group
	d      Device
	closed bool
	// NoGraphs says why the device runs its passes op by op, if Join has made it do so.
	NoGraphs error

	// A group of one has none of these.
	watch *collective.Watch
	link  *link

	tensors []allocation
	staging device.Tensor  // through which views with gaps, and bytes, travel
	token   device.Tensor  // what a Barrier sums
	message []byte         // the host's side of staging
	warm    map[warmth]int // the bytes up to which they have run
}

var _ collective.Group = (*Group)(nil)

// Join forms a group of the ranks of host, on any hosts, and checks
// its collectives. Each rank is a process with a device of its own. A failure
// aborts host.
//
// The stream may make no progress for host's StallTimeout, which must therefore
// exceed the time of two passes.
//
// The caller keeps host and d, and closes them after the Group. Until then it
// uses the Group's Host methods rather than host's.
func Join(host collective.Group, d Device, cfg Config) (*Group, error) {
	g := &Group{host: host, d: d, watch: host.Watch(), warm: map[warmth]int{}}
	d.Watch(g.check)
	if host.Size() == 1 {
		_, g.NoGraphs = d.TryGraph(func() {}, func(recorded bool) bool { return recorded })
		return g, nil
	}
	if err := g.join(cfg); err != nil {
		err = g.fail(err)
		return nil, errors.Join(err, g.Close())
	}
	return g, nil
}

func (g *Group) join(cfg Config) (err error) {
	if err := prepareEnvironment(cfg, g.host); err != nil {
		return err
	}
	lib, err := Load()
	if err != nil {
		return err
	}
	if err := g.agree(uint64(lib.Version), "it loaded a different version of NCCL; give all ranks the same environment"); err != nil {
		return err
	}
	if g.token, err = g.d.Alloc(device.Dense(device.F32, 1, 1)); err != nil {
		return err
	}
	if err := g.growStaging(messageBytes); err != nil {
		return err
	}
	g.message = make([]byte, messageBytes)

	id, err := g.shareID(lib)
	if err != nil {
		return err
	}
	if g.link, err = newLink(lib, g.d, g.host); err != nil {
		return err
	}
	g.link.advice = cfg.advice(lib)
	err = g.link.whileConnecting(func() error {
		g.link.connect(id)
		if err := g.selfCheck(); err != nil {
			return err
		}
		return g.checkGraph()
	})
	if err != nil {
		return err
	}
	return g.Exchange(0, make([]uint64, g.Size())) // no rank goes on unless all passed
}

func (g *Group) shareID(lib *Library) (id uniqueID, err error) {
	if g.Rank() == g.lead() {
		var r result
		if id, r = lib.newID(); r != success {
			return id, lib.explain("ncclGetUniqueId", r)
		}
	}
	msg, err := g.Announce(id[:], g.lead())
	copy(id[:], msg)
	return id, err
}

// agree fails the group unless every rank has the lead's word, blaming the first that does not.
func (g *Group) agree(word uint64, otherwise string) error {
	all := make([]uint64, g.Size())
	if err := g.Exchange(word, all); err != nil {
		return err
	}
	if r := slices.IndexFunc(all, func(w uint64) bool { return w != all[g.lead()] }); r >= 0 {
		g.watch.Blame(r, errors.New(otherwise))
		return g.Err()
	}
	return nil
}

// fail aborts the group, and returns its first failure.
func (g *Group) fail(cause error) error {
	g.Abort(cause)
	return g.Err()
}

// sync waits for the stream.
func (g *Group) sync() error {
	if err := device.Sync(g.d); err != nil {
		return g.fail(err)
	}
	return g.Err()
}

// check is what the device polls while it waits.
func (g *Group) check() error {
	if g.link != nil {
		g.link.watchStream()
	}
	return g.Err()
}

// Close frees the communicator, and the device's graphs with it. On a sound
// group it first lets the collectives in flight finish on all ranks.
//
// It fails only if NCCL does not let go, and the process should then end.
func (g *Group) Close() error {
	if g.closed {
		return nil
	}
	g.closed = true
	if g.watch != nil {
		g.watch.Leave()
	}
	if g.link != nil {
		if g.Err() == nil && g.sync() == nil {
			g.watch.Drain()
		}
		g.d.ReleaseGraphs()
		err := g.link.close()
		if g.link = nil; err != nil {
			// Kernels may still be running, so the device must not wait for them.
			g.d.Watch(func() error { return err })
			return err
		}
	}
	g.d.Watch(nil)
	return nil
}
