package launcher

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"lockstep/internal/version"
	"lockstep/launcher/cluster"
	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
)

// seat is an agent that has been admitted.
type seat struct {
	*meeting.Agent
	*wire.Hello
	place *wire.Place // once all have come
	polls int         // Stops that it has yet to answer
}

// roster admits agents, and numbers their ranks. It has no clock and does no I/O.
type roster struct {
	seats   []*seat // by index; nil for an agent that has not come
	byAgent map[*meeting.Agent]*seat
	task    *cluster.Task // that of the coordinator's agent, if any

	maxRestarts int32
}

// admit seats an agent, or says why not.
func (r *roster) admit(a *meeting.Agent, h *wire.Hello) (*seat, error) {
	index := int(h.Index)
	if index < 0 {
		index = slices.Index(r.seats, nil)
	}
	switch {
	case h.Version != version.Version:
		return nil, fmt.Errorf("it runs Lockstep %s, and this is %s; use one version on all hosts", version.Version, h.Version)
	case int(h.Agents) != len(r.seats):
		return nil, fmt.Errorf("it has %d %ss, but this one expects %d; give all the same --nnodes", len(r.seats), r.noun(), h.Agents)
	case h.MaxRestarts != r.maxRestarts:
		return nil, fmt.Errorf("it allows %d restarts, and this one %d; give all the same --max-restarts", r.maxRestarts, h.MaxRestarts)
	case index < 0 || index >= len(r.seats) || h.Ranks < 1:
		return nil, fmt.Errorf("it has no room for %s %d with %d ranks", r.noun(), index, h.Ranks)
	case r.seats[index] != nil:
		return nil, fmt.Errorf("%s %d has already joined, from %s; give each its own --node-rank", r.noun(), index, r.seats[index].Host)
	}
	s := &seat{Agent: a, Hello: h}
	r.seats[index], r.byAgent[a] = s, s
	return s, nil
}

// vacate frees a seat, before the ranks are numbered.
func (r *roster) vacate(s *seat) {
	r.seats[slices.Index(r.seats, s)] = nil
	delete(r.byAgent, s.Agent)
}

func (r *roster) full() bool { return len(r.byAgent) == len(r.seats) }

func (r *roster) noun() string {
	if r.task != nil && r.task.Count != len(r.task.Nodes) {
		return "task"
	}
	return "node"
}

// absent says who has not come, and who has.
func (r *roster) absent() (who, present string) {
	var missing, hosts []string
	came := map[string]int{}
	for i, s := range r.seats {
		if s == nil {
			missing = append(missing, strconv.Itoa(i))
		} else if came[s.Host]++; came[s.Host] == 1 {
			hosts = append(hosts, s.Host)
		}
	}
	text := r.noun() + " "
	if len(missing) > 1 {
		text = r.noun() + "s "
	}
	text += list(missing)
	if r.task != nil && r.task.Nodes != nil {
		var short []string
		for _, n := range r.task.Nodes {
			if came[n.Name] < n.Tasks {
				short = append(short, n.Name)
			}
		}
		text += " on " + list(short)
	}
	return text, fmt.Sprintf("%d of %d came, from %s", len(r.byAgent), len(r.seats), list(hosts))
}

func list(items []string) string {
	const most = 64
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}

// number gives each seat its place, and returns the seat of each rank. A node's
// ranks are consecutive, and nodes are in the order of their first agents.
func (r *roster) number() (owners []*seat) {
	var nodes [][]*seat
	named := map[string]int{}
	for _, s := range r.seats {
		at, known := named[s.Node]
		if !known || s.Node == "" {
			at, nodes = len(nodes), append(nodes, nil)
			named[s.Node] = at
		}
		nodes[at] = append(nodes[at], s)
	}
	own := r.ownAddress()
	for n, node := range nodes {
		first := len(owners)
		for _, s := range node {
			s.place = &wire.Place{
				FirstRank: int32(len(owners)), FirstLocalRank: int32(len(owners) - first),
				Node: int32(n), Nodes: int32(len(nodes)), Address: cmp.Or(s.Address, own.String()),
			}
			if s.Address == "" && s.From.IsValid() && (!s.From.IsLoopback() || own.IsLoopback()) {
				s.place.Address = s.From.String()
			}
			owners = append(owners, slices.Repeat([]*seat{s}, int(s.Ranks))...)
		}
		for _, s := range node {
			s.place.LocalSize = int32(len(owners) - first)
		}
	}
	for _, s := range r.seats {
		s.place.WorldSize, s.place.MasterAddress = int32(len(owners)), owners[0].place.Address
	}
	return owners
}

// ownAddress is where the others reached the coordinator's host. It is loopback only if they all came that way.
func (r *roster) ownAddress() netip.Addr {
	own := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	for _, s := range r.seats {
		if s.To.IsValid() && own.IsLoopback() {
			own = s.To
		}
	}
	return own
}
