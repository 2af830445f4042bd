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

// member is an agent that has been admitted.
type member struct {
	*meeting.Agent
	*wire.Hello
	place *wire.Place // once all have come
	polls int         // Stops that it has yet to answer
}

// roster admits agents, and numbers their ranks. It has no clock and does no I/O.
type roster struct {
	members []*member // by index; nil for an agent that has not come
	byAgent map[*meeting.Agent]*member
	task    *cluster.Task // that of the coordinator's agent, if any

	maxRestarts int32
}

// admit makes an agent a member, or says why not.
func (r *roster) admit(a *meeting.Agent, h *wire.Hello) (*member, error) {
	index := int(h.Index)
	if index < 0 {
		index = slices.Index(r.members, nil)
	}
	switch {
	case h.Version != version.Version:
		return nil, fmt.Errorf("it runs Lockstep %s, and this is %s; use one version on all hosts", version.Version, h.Version)
	case int(h.Agents) != len(r.members):
		return nil, fmt.Errorf("it has %d %ss, but this one expects %d; give all the same --nnodes", len(r.members), r.noun(), h.Agents)
	case h.MaxRestarts != r.maxRestarts:
		return nil, fmt.Errorf("it allows %d restarts, and this one %d; give all the same --max-restarts", r.maxRestarts, h.MaxRestarts)
	case index < 0 || index >= len(r.members) || h.Ranks < 1:
		return nil, fmt.Errorf("it has no room for %s %d with %d ranks", r.noun(), index, h.Ranks)
	case r.members[index] != nil:
		return nil, fmt.Errorf("%s %d has already joined, from %s; give each its own --node-rank", r.noun(), index, r.members[index].Host)
	}
	m := &member{Agent: a, Hello: h}
	r.members[index], r.byAgent[a] = m, m
	return m, nil
}

// vacate frees a member's index, before the ranks are numbered.
func (r *roster) vacate(m *member) {
	r.members[slices.Index(r.members, m)] = nil
	delete(r.byAgent, m.Agent)
}

func (r *roster) full() bool { return len(r.byAgent) == len(r.members) }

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
	for i, m := range r.members {
		if m == nil {
			missing = append(missing, strconv.Itoa(i))
		} else if came[m.Host]++; came[m.Host] == 1 {
			hosts = append(hosts, m.Host)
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
	return text, fmt.Sprintf("%d of %d came, from %s", len(r.byAgent), len(r.members), list(hosts))
}

func list(items []string) string {
	const most = 64
	if len(items) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(items[:most], ", "), len(items)-most)
	}
	return strings.Join(items, ", ")
}

// number gives each member its place, and returns the member of each rank. A node's
// ranks are consecutive, and nodes are in the order of their first agents.
func (r *roster) number() (owners []*member) {
	var nodes [][]*member
	named := map[string]int{}
	for _, m := range r.members {
		at, known := named[m.Node]
		if !known || m.Node == "" {
			at, nodes = len(nodes), append(nodes, nil)
			named[m.Node] = at
		}
		nodes[at] = append(nodes[at], m)
	}
	own := r.ownAddress()
	for n, node := range nodes {
		first := len(owners)
		for _, m := range node {
			m.place = &wire.Place{
				FirstRank: int32(len(owners)), FirstLocalRank: int32(len(owners) - first),
				Node: int32(n), Nodes: int32(len(nodes)), Address: cmp.Or(m.Address, own.String()),
			}
			if m.Address == "" && m.From.IsValid() && (!m.From.IsLoopback() || own.IsLoopback()) {
				m.place.Address = m.From.String()
			}
			owners = append(owners, slices.Repeat([]*member{m}, int(m.Ranks))...)
		}
		for _, m := range node {
			m.place.LocalSize = int32(len(owners) - first)
		}
	}
	for _, m := range r.members {
		m.place.WorldSize, m.place.MasterAddress = int32(len(owners)), owners[0].place.Address
	}
	return owners
}

// ownAddress is where the others reached the coordinator's host. It is loopback only if they all came that way.
func (r *roster) ownAddress() netip.Addr {
	own := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	for _, m := range r.members {
		if m.To.IsValid() && own.IsLoopback() {
			own = m.To
		}
	}
	return own
}
