package launcher

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/internal/auth"
	"lockstep/launcher/rendezvous"
)

// puppetVar makes the test binary a Native rank, which takes orders from that socket.
const puppetVar = "LAUNCHER_TEST_PUPPET"

func bePuppet(socket string) {
	terms := make(chan os.Signal, 1)
	signal.Notify(terms, syscall.SIGTERM)
	go func() {
		<-terms
		syscall.Exit(75)
	}()
	ctx := context.Background()
	agent, err := rendezvous.Dial()
	if err != nil {
		panic(err)
	}
	conn, err := net.Dial("unix", socket)
	if err != nil {
		panic(err)
	}
	fmt.Fprintln(conn, os.Getenv("RANK"), os.Getenv("TORCHELASTIC_RESTART_COUNT"), os.Getpid())
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		verb, arg, _ := strings.Cut(lines.Text(), " ")
		n, _ := strconv.Atoi(arg)
		var answer []byte
		var err error
		switch verb {
		case "exit":
			fmt.Fprintln(os.Stderr, "last words of", os.Getenv("RANK"))
			syscall.Exit(n)
		case "env":
			answer = []byte(os.ExpandEnv(arg))
		case "deaf":
			signal.Ignore(syscall.SIGTERM)
		case "put":
			err = agent.Put(ctx, "key", []byte(arg))
		case "get": // for at most n ms
			ctx, cancel := context.WithTimeout(ctx, time.Duration(n)*time.Millisecond)
			answer, err = agent.Get(ctx, "key")
			cancel()
		case "split":
			err = agent.SetReplicaSize(ctx, n)
		case "progress":
			agent.Progress()
		case "blame":
			err = agent.Blame(ctx, n, "it is frozen")
		case "renew":
			err = agent.Renew(ctx)
		case "give-up":
			err = agent.GiveUp(ctx)
		}
		if err != nil {
			answer = []byte(err.Error())
		}
		fmt.Fprintf(conn, "%s\n", answer)
	}
	syscall.Exit(9)
}

// puppet is one start of a rank.
type puppet struct {
	t                  *testing.T
	rank, attempt, pid int
	conn               net.Conn
	lines              *bufio.Reader
}

// do gives an order, and checks that the answer has want in it, or is empty if that is.
func (p *puppet) do(order, want string) {
	p.t.Helper()
	must(p.t, p.conn.SetDeadline(time.Now().Add(patience)))
	fmt.Fprintln(p.conn, order)
	got, err := p.lines.ReadString('\n')
	if err != nil || !strings.Contains(got, want) || want == "" && got != "\n" {
		p.t.Fatalf("rank %d, %s: got %q, %v; want %q", p.rank, order, got, err, want)
	}
}

func (p *puppet) exit(code int) { fmt.Fprintln(p.conn, "exit", code) }

// show is a job of puppets, whose agents run in this process.
type show struct {
	t        *testing.T
	listener *net.UnixListener
	endpoint string // kept for it
}

func newShow(t *testing.T) *show {
	t.Setenv(auth.TokenVar, "the token")
	l, err := net.ListenUnix("unix", &net.UnixAddr{Name: "@" + rand.Text()})
	must(t, err)
	port, release, err := ReservePort()
	must(t, err)
	t.Cleanup(func() { _ = l.Close(); release() })
	return &show{t, l, fmt.Sprint("127.0.0.1:", port)}
}

// node describes one of n agents.
func (s *show) node(index, n, ranks, restarts int) Config {
	return Config{
		Program: os.Args[0], Env: []string{puppetVar + "=" + s.listener.Addr().String()}, NProc: ranks, Native: true,
		Hosts: Hosts{NNodes: n, NodeRank: &index, Endpoint: s.endpoint}, MaxRestarts: restarts, Verdicts: []int{1, 3, 75}, Final: []int{3, 75},
	}
}

// agent is a call of Run.
type agent struct {
	t      *testing.T
	cancel func()
	done   chan struct{}
	err    error

	mu  sync.Mutex
	log strings.Builder
}

func (s *show) start(cfg Config) *agent {
	ctx, cancel := context.WithCancel(context.Background())
	a := &agent{t: s.t, cancel: cancel, done: make(chan struct{})}
	cfg.Logger = hclog.New(&hclog.LoggerOptions{Output: &a.log, Mutex: &a.mu})
	go func() {
		defer close(a.done)
		a.err = Run(ctx, cfg)
	}()
	s.t.Cleanup(func() { cancel(); <-a.done })
	return a
}

func (a *agent) logged() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.log.String()
}

// wait checks that the agent ends with an error that has all the phrases, or with none if there are none.
func (a *agent) wait(phrases ...string) error {
	a.t.Helper()
	select {
	case <-a.done:
	case <-time.After(patience):
		a.t.Fatalf("the agent did not end\n%s", a.logged())
	}
	if (a.err == nil) != (len(phrases) == 0) {
		a.t.Fatalf("got %v, want %q\n%s", a.err, phrases, a.logged())
	}
	for _, phrase := range phrases {
		if !strings.Contains(a.err.Error(), phrase) {
			a.t.Fatalf("got %v, want %q\n%s", a.err, phrase, a.logged())
		}
	}
	return a.err
}

// await waits for n ranks to start, all in that attempt.
func (s *show) await(n, attempt int) map[int]*puppet {
	s.t.Helper()
	must(s.t, s.listener.SetDeadline(time.Now().Add(patience)))
	ranks := map[int]*puppet{}
	for range n {
		conn, err := s.listener.Accept()
		must(s.t, err)
		s.t.Cleanup(func() { _ = conn.Close() })
		p := &puppet{t: s.t, conn: conn, lines: bufio.NewReader(conn)}
		_, err = fmt.Fscanln(p.lines, &p.rank, &p.attempt, &p.pid)
		must(s.t, err)
		if p.attempt != attempt || ranks[p.rank] != nil {
			s.t.Fatalf("rank %d started in attempt %d, want %d ranks in attempt %d", p.rank, p.attempt, n, attempt)
		}
		ranks[p.rank] = p
	}
	return ranks
}

func exitAll(ranks map[int]*puppet, code int) {
	for _, p := range ranks {
		p.exit(code)
	}
}
