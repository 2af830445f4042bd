package e2e

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"lockstep/launcher"
	"lockstep/service/client"
	"lockstep/service/httpapi"
	"lockstep/service/store"
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

var chaosSeed = flag.Uint64("chaos-seed", 1, "chooses the faults of the chaos run")

const (
	chaosRounds, chaosPerRound = 40, 250
	chaosWindow                = 8 // rounds that are under way at once
	chaosWorkers               = 4
	chaosToken                 = "a-token-for-the-chaos-run"
	chaosPipelines             = `
name: plain
stages:
  - {name: only, handler: stamp, retries: 100}
---
name: files
stages:
  - {name: first, handler: stamp, retries: 100, outputs: [draft]}
  - {name: second, handler: stamp, retries: 100, inputs: [draft], outputs: [final]}
`
)

// chaos is a client of servers and workers that it kills and freezes. It knows only what a client can.
type chaos struct {
	t      *testing.T
	ctx    context.Context
	random *rand.Rand
	dir    string

	database  string // empty for SQLite
	addresses []string
	clients   []*client.Client
	servers   []*process
	workers   []*process
	names     []string           // of the workers
	frozen    map[int]chaosStamp // by task, the run whose worker was frozen with it in hand
	spared    *process           // the last of those workers, whose stale result is to reach a server
}

// chaosEnding is a task that has ended, with the content of each stage's file.
type chaosEnding struct {
	httpapi.Task
	Files []string
}

func TestChaos(t *testing.T) { runChaos(t, "", 1) }

func runChaos(t *testing.T, database string, servers int) {
	c := startChaos(t, database, servers)
	var ids []int64
	var seen []chaosEnding // each as it was first seen to have ended
	for round := 0; round < chaosRounds+chaosWindow; round++ {
		if round < chaosRounds {
			ids = append(ids, c.play(round)...)
		}
		if round >= chaosWindow {
			for _, e := range c.endings(ids[len(seen) : len(seen)+chaosPerRound]) {
				if _, frozen := c.frozen[len(seen)]; frozen {
					c.signal(c.spared, syscall.SIGCONT)
				}
				seen = append(seen, e)
			}
		}
	}

	// Once the workers have delivered all that they have, stale or not, nothing may have changed.
	waitFor(t, "the workers to be drained", func() bool {
		time.Sleep(50 * time.Millisecond)
		_, _ = worker.Order(c.ctx, c.addresses[0], []byte(chaosToken), "", false) // one that is not attached hears the next
		return !slices.ContainsFunc(c.workers, func(p *process) bool { return !p.ended() })
	})
	for _, p := range c.workers {
		p.expect(0)
	}
	for i := range c.servers {
		c.restartServer(i)
	}
	again := 0
	for n, e := range c.endings(ids) {
		if !reflect.DeepEqual(seen[n], e) {
			t.Fatalf("a task changed after it had ended:\n%s", cmp.Diff(seen[n], e))
		}
		c.check(n, e)
		again += min(e.Stages[0].Attempt-1, 1)
	}
	var newest []httpapi.Task
	fixture.Must(t, c.ask(func(s *client.Client) (err error) {
		newest, _, err = s.List(c.ctx, "", 1)
		return err
	}))
	if newest[0].ID != int64(len(ids)) { // ids count from 1
		t.Fatalf("%d tasks were acknowledged, and there are %d", len(ids), newest[0].ID)
	}
	t.Logf("seed %d: %d of %d tasks were leased more than once", *chaosSeed, again, len(ids))
}

func startChaos(t *testing.T, database string, servers int) *chaos {
	ctx, cancel := context.WithTimeout(t.Context(), 2*patience)
	t.Cleanup(cancel)
	c := &chaos{t: t, ctx: ctx, random: rand.New(rand.NewPCG(*chaosSeed, 0)), dir: t.TempDir(), database: database, frozen: map[int]chaosStamp{},
		servers: make([]*process, servers), workers: make([]*process, chaosWorkers), names: make([]string, chaosWorkers)}
	fixture.Must(t, os.WriteFile(filepath.Join(c.dir, "pipelines.yaml"), []byte(chaosPipelines), 0o600))
	for i := range servers {
		port, release, err := launcher.ReservePort() // even while its server is dead
		fixture.Must(t, err)
		t.Cleanup(release)
		c.addresses = append(c.addresses, fmt.Sprint("127.0.0.1:", port))
		s, err := client.New(c.addresses[i], []byte(chaosToken))
		fixture.Must(t, err)
		c.clients = append(c.clients, s)
		c.restartServer(i)
	}
	for i := range chaosWorkers {
		c.restartWorker(i, true)
	}
	return c
}

// signal reaches a command and its descendants.
func (*chaos) signal(p *process, s syscall.Signal) {
	for pid := range p.family() {
		_ = syscall.Kill(pid, s) // it may have ended
	}
}

func (c *chaos) kill(p *process) {
	if p != nil {
		waitFor(c.t, "a killed command to end", func() bool {
			c.signal(p, syscall.SIGKILL)
			return p.ended() && len(p.family()) == 0
		})
	}
}

func (c *chaos) start(args ...string) *process {
	p := start(c.t, []string{"LOCKSTEP_TOKEN=" + chaosToken, "TMPDIR=" + c.dir}, args...)
	c.t.Cleanup(func() {
		if c.kill(p); c.t.Failed() {
			c.t.Logf("%v:\n%s", args, p.log())
		}
	})
	return p
}

func (c *chaos) restartServer(i int) {
	c.kill(c.servers[i])
	args := []string{"serve", "--no-worker", "--listen", c.addresses[i], "--lease-timeout=2s", "--pipeline", filepath.Join(c.dir, "pipelines.yaml"),
		"--state", filepath.Join(c.dir, fmt.Sprint("state", i)), "--data", filepath.Join(c.dir, "data")}
	if c.database != "" {
		args = append(args, "--db", c.database)
	}
	c.servers[i] = c.start(args...)
}

// restartWorker may keep the name, which returns the old leases at once. Else they must expire.
func (c *chaos) restartWorker(i int, rename bool) {
	if c.kill(c.workers[i]); rename {
		c.names[i] = fmt.Sprintf("w%d-%x", i, c.random.Uint32())
	}
	self, err := os.Executable()
	fixture.Must(c.t, err)
	args := []string{"worker", "--name", c.names[i], "--handler", fmt.Sprintf("%s=%s exec '%s'", chaosVar, c.names[i], self), "--capability=stamp",
		"--batch-size=32", "--device=cpu", fmt.Sprint("--nproc-per-node=", 1+i%2), "--collective-timeout=10m", "--handler-grace=10m"}
	for j := range c.addresses {
		args = append(args, "--server", c.addresses[(i+j)%len(c.addresses)])
	}
	c.workers[i] = c.start(args...)
}

// ask asks one server after another, until one answers.
func (c *chaos) ask(do func(*client.Client) error) error {
	for i := 0; ; i++ {
		if err := do(c.clients[i%len(c.clients)]); err == nil || c.ctx.Err() != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// play submits a round's tasks, and does its damage at a random moment of that and of the work under way.
func (c *chaos) play(round int) (ids []int64) {
	first, trap := round*chaosPerRound, ""
	if round%16 == 2 { // so that the last one frozen has been continued
		trap = c.t.TempDir()
	}
	tasks := make([]httpapi.NewTask, chaosPerRound)
	for i := range tasks {
		params := chaosParams{N: first + i}
		if i == round%3 { // which has files, or not
			params.Trap = trap
		}
		tasks[i].Key = fmt.Sprint(params.N)
		tasks[i].Params, _ = json.Marshal(params)
	}
	submitted := make(chan error, 1)
	go func() {
		submitted <- c.ask(func(s *client.Client) error {
			files, err := s.Submit(c.ctx, httpapi.Submission{Pipeline: "files", Tasks: tasks[:2]})
			if err != nil {
				return err
			}
			plain, err := s.Submit(c.ctx, httpapi.Submission{Pipeline: "plain", Tasks: tasks[2:]})
			ids = append(files.IDs, plain.IDs...)
			return err
		})
	}()

	time.Sleep(time.Duration(c.random.IntN(30)) * time.Millisecond)
	server, victim, rename := c.random.IntN(len(c.servers)), c.random.IntN(chaosWorkers), c.random.IntN(4) == 0
	switch {
	case trap != "":
		c.freeze(trap)
	case round%8 == 5:
		c.restartServer(server)
	case round%4 == 3 && c.workers[victim] != c.spared:
		c.restartWorker(victim, rename)
	}
	fixture.Must(c.t, <-submitted)
	return ids
}

// freeze stops the worker that is caught in a trap, with a result that it will report when it is continued.
func (c *chaos) freeze(trap string) {
	var stamp chaosStamp
	waitFor(c.t, "a worker to be caught", func() bool {
		caught, _ := os.Readlink(filepath.Join(trap, "caught"))
		return json.Unmarshal([]byte(caught), &stamp) == nil
	})
	c.frozen[stamp.N], c.spared = stamp, c.workers[slices.Index(c.names, stamp.Worker)]
	c.signal(c.spared, syscall.SIGSTOP)
	fixture.Must(c.t, os.WriteFile(filepath.Join(trap, "released"), nil, 0o600))
}

// endings waits for tasks to end.
func (c *chaos) endings(ids []int64) (endings []chaosEnding) {
	fixture.Must(c.t, c.ask(func(s *client.Client) error {
		return s.Tasks(c.ctx, ids[len(endings):], true, func(task httpapi.Task) error {
			e := chaosEnding{Task: task}
			for _, stage := range task.Stages {
				for _, name := range stage.Files {
					file, err := s.Download(c.ctx, task.ID, name)
					if err != nil {
						return err
					}
					content, err := io.ReadAll(file)
					if file.Close(); err != nil {
						return err
					}
					e.Files = append(e.Files, string(content))
				}
			}
			endings = append(endings, e)
			return nil
		})
	}))
	return endings
}

// check demands that each stage's output and file come from one run, on the worker of its last
// lease and not on a frozen one, and that the next stage has read that same file.
func (c *chaos) check(n int, e chaosEnding) {
	input, hasFiles := "", n%chaosPerRound < 2
	for i, stage := range e.Stages {
		var got chaosStamp
		if err := json.Unmarshal(stage.Output, &got); err != nil || e.Status != store.Succeeded ||
			got != (chaosStamp{n, stage.Worker, got.Run, input}) || got == c.frozen[n] ||
			hasFiles && (len(e.Files) != 2 || e.Files[i] != string(stage.Output)) {
			c.t.Fatalf("task %d is %s (%v), on %s, with the output %s and the files %q", n, e.Status, e.Error, stage.Worker, stage.Output, e.Files)
		}
		input = string(stage.Output)
	}
}
