package metrics

import (
	"time"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/internal/spin"
)

const (
	broadcast = iota
	allGather
	allReduce
)

var operations = [...]string{"broadcast", "all_gather", "all_reduce"}

// Meter returns g, counting the bytes of its collectives and the time that they take beyond their waits.
func (r *Recorder) Meter(g collective.Group) collective.Group {
	if _, done := g.(*metered); done || g.Size() == 1 {
		return g
	}
	return &metered{g, r.page}
}

type metered struct {
	collective.Group
	page *page
}

func bytesOf(t device.Tensor) int64 { return int64(t.Rows * t.Cols * t.Type.Size()) }

// working is a clock that stands still while the rank waits.
func (g *metered) working() time.Duration { return spin.Now() - g.Watch().Waited() }

func (g *metered) moved(op int, bytes int64, since time.Duration) {
	g.page.bytes[op].Add(bytes)
	g.page.moving.Add(int64(max(g.working()-since, 0)))
}

// AllGather reads no clock. A pass makes many, and within a host each is only a wait.
func (g *metered) AllGather(t device.Tensor, counts []int) {
	g.page.bytes[allGather].Add(bytesOf(t))
	g.Group.AllGather(t, counts)
}

// AllToAll counts as a gather of this rank's rows.
func (g *metered) AllToAll(t device.Tensor, counts, rows []int) {
	g.page.bytes[allGather].Add(bytesOf(t.RowRange(0, rows[g.Rank()])))
	g.Group.AllToAll(t, counts, rows)
}

func (g *metered) AllReduce(t device.Tensor) {
	defer g.moved(allReduce, bytesOf(t), g.working())
	g.Group.AllReduce(t)
}

func (g *metered) Broadcast(t device.Tensor, root int) {
	defer g.moved(broadcast, bytesOf(t), g.working())
	g.Group.Broadcast(t, root)
}

func (g *metered) BroadcastBytes(buf []byte, root int) error {
	defer g.moved(broadcast, int64(len(buf)), g.working())
	return g.Group.BroadcastBytes(buf, root)
}
