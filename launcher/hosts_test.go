package launcher

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"lockstep/internal/auth"
	"lockstep/internal/version"
	"lockstep/launcher/cluster"
	"lockstep/launcher/internal/meeting"
	"lockstep/launcher/internal/wire"
)

func awaitTrue(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !happened(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// awaitListener returns once the coordinator listens, and so has read its token.
func (s *show) awaitListener() {
	awaitTrue(s.t, "the coordinator", func() bool {
		conn, err := net.Dial("tcp", s.endpoint)
		return err == nil && conn.Close() == nil
	})
}

func TestUnevenNodesMeetInAnyOrder(t *testing.T) {
	s := newShow(t)
	agents := []*agent{s.start(s.node(2, 3, 1, 0)), s.start(s.node(1, 3, 2, 0)), s.start(s.node(0, 3, 1, 0))}
	ranks := s.await(4, 0)
	for rank, want := range []string{"0/1 0/3", "0/2 1/3", "1/2 1/3", "0/1 2/3"} {
		ranks[rank].do("env $WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK/$GROUP_WORLD_SIZE $MASTER_ADDR", "4 "+want+" 127.0.0.1")
	}
	ranks[3].do("put hello", "")
	ranks[0].do("get 30000", "hello")
	exitAll(ranks, 0)
	for _, a := range agents {
		_ = a.wait()
	}
}

func TestUnnumberedNodesMeetAndOneTooManyIsToldWhy(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newShow(t)
	cfg := s.node(0, 2, 1, 0)
	cfg.NodeRank = nil
	agents := []*agent{s.start(cfg), s.start(cfg)}
	ranks := s.await(2, 0)
	cfg.JoinTimeout = 2 * time.Second
	_ = s.start(cfg).wait("has all its nodes")
	exitAll(ranks, 0)
	for _, a := range agents {
		_ = a.wait()
	}
}

func TestStrangersAreRefusedAndTheJobGoesOn(t *testing.T) {
	s := newShow(t)
	host := s.start(s.node(0, 2, 1, 0))
	s.awaitListener()

	other := s.node(1, 2, 1, 0)
	other.RunID = "other"
	_ = s.start(other).wait("another job", `"none"`, `"other"`)
	_ = s.start(s.node(1, 3, 1, 0)).wait("same --nnodes")
	_ = s.start(s.node(1, 2, 1, 5)).wait("allows 0 restarts, and this one 5", "same --max-restarts")
	_ = s.start(s.node(0, 2, 1, 0)).wait("address already in use")
	t.Setenv(auth.TokenVar, "a wrong token")
	_ = s.start(s.node(1, 2, 1, 0)).wait("another token")
	awaitTrue(t, "a warning", func() bool { return strings.Contains(host.logged(), "refused a peer") })

	t.Setenv(auth.TokenVar, "the token")
	guest := s.start(s.node(1, 2, 1, 0))
	exitAll(s.await(2, 0), 0)
	_, _ = host.wait(), guest.wait()
}

func TestTimeoutListsTheMissingNodes(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newShow(t)
	guest := s.node(2, 4, 1, 0)
	guest.JoinTimeout = 50 * time.Millisecond
	_ = s.start(guest).wait("node 0 on 127.0.0.1 never came within 50ms")

	host := s.start(s.node(0, 4, 1, 0))
	s.awaitListener()
	guest.JoinTimeout = 2 * time.Second
	for _, a := range []*agent{s.start(guest), host} {
		_ = a.wait("nodes 1, 3 never came", "2 of 4 came")
	}
}

func TestAFaultOfOneAgentEndsAll(t *testing.T) {
	s := newShow(t)
	host, guest := s.start(s.node(0, 2, 1, 3)), s.start(s.node(1, 2, 1, 3))
	s.await(2, 0)
	guest.cancel()
	_ = host.wait("node 1 (", "rank 1): context canceled")
	if err := guest.wait("canceled"); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestAKilledRankOnAnotherNodeWinsOverItsEcho(t *testing.T) {
	s := newShow(t)
	agents := []*agent{s.start(s.node(0, 2, 1, 0)), s.start(s.node(1, 2, 1, 0))}
	ranks := s.await(2, 0)
	killed, keeper := ranks[1].pid, parent(ranks[1].pid)
	must(t, syscall.Kill(keeper, syscall.SIGSTOP)) // so that the echo is reported first
	awaitState(t, "T", keeper)
	must(t, syscall.Kill(killed, syscall.SIGKILL))
	awaitState(t, "Z", killed)
	ranks[0].exit(7)
	awaitTrue(t, "the echo", func() bool { return parent(ranks[0].pid) == 0 })
	must(t, syscall.Kill(keeper, syscall.SIGCONT))
	for _, a := range agents {
		if _ = a.wait("rank 1 ", "SIGKILL"); strings.Contains(a.logged(), "rank 0") {
			t.Errorf("the echo was named\n%s", a.logged())
		}
	}
}

// cuttable relays connections to an address. Once cut it drops all, and closes nothing.
type cuttable struct {
	io.Writer
	cut *atomic.Bool
}

func (c cuttable) Write(p []byte) (int, error) {
	if c.cut.Load() {
		return len(p), nil
	}
	return c.Writer.Write(p)
}

func TestACutLinkIsNamedOnBothSides(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes over a second")
	}
	s := newShow(t)
	host := s.start(s.node(0, 2, 1, 3))
	s.awaitListener()
	relay, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer relay.Close()
	cfg := s.node(1, 2, 2, 3)
	cfg.Endpoint = relay.Addr().String()
	guest := s.start(cfg)

	near, err := relay.Accept()
	must(t, err)
	defer near.Close()
	far, err := net.Dial("tcp", s.endpoint)
	must(t, err)
	defer far.Close()
	var cut atomic.Bool
	go io.Copy(cuttable{near, &cut}, far) //nolint:errcheck // until the test ends
	go io.Copy(cuttable{far, &cut}, near) //nolint:errcheck // the same

	ranks := s.await(3, 0)
	cut.Store(true)
	for _, err := range []error{host.wait("lost node 1 (", "ranks 1 to 2", "silent"), guest.wait("lost node 0 (", "silent")} {
		if !errors.As(err, new(*LostError)) {
			t.Errorf("got %#v", err)
		}
	}
	wantGone(t, []int{ranks[0].pid, ranks[1].pid, ranks[2].pid})
}

func TestAStaleMeetingFileDoesNotMislead(t *testing.T) {
	s, other := newShow(t), newShow(t)
	bystander := other.node(0, 2, 1, 0)
	bystander.RunID = "other"
	other.start(bystander)
	other.awaitListener()
	file := filepath.Join(t.TempDir(), "meet")
	must(t, os.WriteFile(file, fmt.Appendf(nil, `{"Job":"none","Addresses":[%q,%q]}`, s.endpoint, other.endpoint), 0o600))

	node := func(index int) *agent {
		cfg := s.node(index, 2, 1, 0)
		cfg.Endpoint, cfg.MeetingFile, cfg.LocalAddr = "", file, "127.0.0.1"
		return s.start(cfg)
	}
	guest := node(1)
	awaitTrue(t, "the guest to meet the other job", func() bool { return strings.Contains(guest.logged(), "another job") })
	host := node(0)
	exitAll(s.await(2, 0), 0)
	_, _ = host.wait(), guest.wait()
	if left, _ := os.ReadDir(filepath.Dir(file)); len(left) > 0 {
		t.Errorf("left %v", left)
	}
}

func TestAUsersFileIsNotTakenForAMeetingFile(t *testing.T) {
	s := newShow(t)
	cfg := s.node(0, 2, 1, 0)
	cfg.Endpoint, cfg.MeetingFile, cfg.JoinTimeout = "", filepath.Join(t.TempDir(), "meet"), time.Second
	const mine = `{"Job":"my own notes"}`
	must(t, os.WriteFile(cfg.MeetingFile, []byte(mine), 0o600))
	_ = s.start(cfg).wait("Lockstep did not make it")
	if text, err := os.ReadFile(cfg.MeetingFile); string(text) != mine {
		t.Errorf("the file holds %q, %v", text, err)
	}
}

// The variables of outer launchers.
const (
	srun     = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NODELIST=n[1-2] SLURM_STEP_TASKS_PER_NODE=2,1 SLURM_PROCID=1 SLURM_NODEID=1 SLURM_LOCALID=0"
	mpirun   = "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1"
	torchrun = "RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=m"
	pod      = "RANK=1 WORLD_SIZE=4 MASTER_ADDR=m"
)

// environment looks up KEY=value words.
func environment(words string) func(string) string {
	vars := map[string]string{}
	for word := range strings.FieldsSeq(words) {
		key, value, _ := strings.Cut(word, "=")
		vars[key] = value
	}
	return func(key string) string { return vars[key] }
}

func TestWhatAJobLeavesUnusedIsTold(t *testing.T) {
	for _, c := range []struct {
		env   string
		hosts Hosts
		want  string
	}{
		{srun, Hosts{}, ""},
		{srun, Hosts{NNodes: 3, NodeRank: new(1)}, ""},
		{pod, Hosts{NNodes: 2, NodeRank: new(1)}, ""},
		{srun, Hosts{NNodes: 1}, "srun started 3 tasks, but the flags make a job of 1"},
		{srun + " RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1", Hosts{}, "the torchrun within this one"},
		{srun + " RANK=0 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8", Hosts{}, "the torchrun within this one"},
		{"SLURM_JOB_NUM_NODES=2", Hosts{}, "start it with srun"},
	} {
		p, err := makePlan(Config{NProc: 2, Hosts: c.hosts}, environment(c.env))
		if err != nil || !strings.Contains(p.unused, c.want) || c.want == "" && p.unused != "" {
			t.Errorf("%q, %+v: got %q, %v; want %q", c.env, c.hosts, p.unused, err, c.want)
		}
	}
}

func TestPlan(t *testing.T) {
	for _, c := range []struct {
		env    string
		native bool
		hosts  Hosts
		want   string // index/agents, role, host:port, file and MASTER_PORT; or an error
	}{
		{"", false, Hosts{Endpoint: "h:1"}, "0/1 1 :0  0"},
		{"", false, Hosts{NNodes: 2}, "0/2 1 127.0.0.1:0  29500"},
		{"", false, Hosts{NNodes: 2, NodeRank: new(1), MasterAddr: "m", MasterPort: 5}, "1/2 0 m:0  5"},
		{"", false, Hosts{NNodes: 2, Endpoint: "[::1]"}, "-1/2 2 ::1:29400  0"},
		{"", false, Hosts{NNodes: 2, Endpoint: "h:x"}, "is not HOST"},
		{"", false, Hosts{NodeRank: new(1)}, "give --nnodes too"},
		{"", true, Hosts{NNodes: 2, MeetingFile: "f"}, "pass --rdzv-endpoint"},
		{srun, false, Hosts{}, "1/3 0 n1:0  0"},
		{srun, false, Hosts{NNodes: 1}, "0/1 1 :0  0"},
		{srun, true, Hosts{NNodes: 2, MeetingFile: "f"}, "1/3 0 n1:0  0"},
		{srun, true, Hosts{NNodes: 5}, "srun started 3 tasks"},
		{mpirun, false, Hosts{}, "pass --master-addr"},
		{mpirun, false, Hosts{MasterAddr: "m"}, "0/2 1 m:0  0"},
		{torchrun, false, Hosts{}, "1/2 0 m:0  0"},
		{torchrun + " TORCHELASTIC_RUN_ID=x", false, Hosts{}, "0/1 1 :0  0"},
		{torchrun + " TORCHELASTIC_RUN_ID=x", false, Hosts{NNodes: 2}, "1/2 0 m:0  0"},
		{torchrun + " LOCAL_WORLD_SIZE=2", false, Hosts{NNodes: 2, Endpoint: "h:1"}, "-1/2 2 h:1  0"},
		{"RANK=0 WORLD_SIZE=2", false, Hosts{}, "whatever set RANK and WORLD_SIZE started 2 tasks"},
		{pod, false, Hosts{}, "1/4 0 m:0  0"},
		{pod, true, Hosts{}, "1/4 0 m:0  0"},
		{pod, true, Hosts{NNodes: 2}, "1/2 0 m:0  0"},
		{pod, true, Hosts{NNodes: 3, NodeRank: new(2), Endpoint: "h:1"}, "2/3 0 h:1  0"},
		{"RANK=9 WORLD_SIZE=2", true, Hosts{NNodes: 1}, "0/1 1 :0  0"},
		{"PMI_SIZE=2", false, Hosts{}, "PMI_SIZE"},
		{"PMI_SIZE=2", true, Hosts{NNodes: 1}, "0/1 1 :0  0"},
		{mpirun, true, Hosts{MeetingFile: "f"}, "0/2 1 :0 f 0"},
		{mpirun, true, Hosts{MeetingFile: "f", Endpoint: "h:1"}, "0/2 2 h:1  0"},
		{mpirun, true, Hosts{}, "pass --rdzv-endpoint"},
		{torchrun, true, Hosts{MeetingFile: "f"}, "1/2 0 m:0 f 0"},
		{torchrun + " LOCAL_WORLD_SIZE=2", true, Hosts{MeetingFile: "f", Endpoint: "h:1"}, "1/2 0 :0  0"},
	} {
		p, err := makePlan(Config{NProc: 1, Native: c.native, Hosts: c.hosts}, environment(c.env))
		got := fmt.Sprintf("%d/%d %d %s:%d %s %d", p.index, p.agents, p.Role, p.Host, p.Port, p.File, p.masterPort)
		if err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%q, %+v: got %q, %v; want %q", c.env, c.hosts, got, err, c.want)
		}
	}
}

func TestCyclicTasksAreNumberedByNode(t *testing.T) {
	r := roster{members: make([]*member, 4), byAgent: map[*meeting.Agent]*member{}, task: &cluster.Task{Count: 4, Nodes: []cluster.Node{{Name: "a", Tasks: 3}, {Name: "b", Tasks: 1}}}}
	for _, index := range []int32{3, 0, 2, 1} {
		node := string("abaa"[index])
		if index == 1 {
			if got, _ := r.absent(); got != "task 1 on b" {
				t.Errorf("absent: %s", got)
			}
		}
		_, err := r.admit(&meeting.Agent{}, &wire.Hello{Agents: 4, Index: index, Ranks: 1, Host: node, Node: node, Version: version.Version})
		must(t, err)
	}
	r.number()
	for index, want := range []string{"0 0/3 0", "3 0/1 1", "1 1/3 0", "2 2/3 0"} {
		if p := r.members[index].place; fmt.Sprintf("%d %d/%d %d", p.FirstRank, p.FirstLocalRank, p.LocalSize, p.Node) != want {
			t.Errorf("task %d: got %v, want %s", index, p, want)
		}
	}
}
