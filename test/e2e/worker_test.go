package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"lockstep/runner"
	"lockstep/source/feed"
	"lockstep/source/worker"
	"lockstep/test/fixture"
)

func (p *process) awaitPhrase(phrase string) {
	p.t.Helper()
	waitFor(p.t, phrase, func() bool {
		ended, found := p.ended(), strings.Contains(p.log(), phrase)
		if ended && !found {
			p.t.Fatalf("the command ended without %q\n%s", phrase, p.log())
		}
		return found
	})
}

func (d *fakeServer) expectNoScratch() {
	d.t.Helper()
	if left, err := os.ReadDir(d.scratch); err != nil || len(left) > 0 {
		d.t.Fatalf("the worker left %v, %v", left, err)
	}
}

func TestAWorkersReplicasAnswerAsRunDoesAndDrainTogether(t *testing.T) {
	d, lines := newFakeServer(t), sampledLines(fixture.Of(t, tiny), 24)
	j := newJob(t, fixture.Dir(tiny), lines...)
	j.start(1).expect(0)
	p := d.worker("--model", j.model, "--served-model-name=small", "--name=w", "--nproc-per-node=4", "--tensor-parallel-size=2")
	a, b := d.session(p, 0), d.session(p, 1)
	if min(a.ID, b.ID) != "w/0" || max(a.ID, b.ID) != "w/1" || a.Model != "small" || a.Fingerprint == "" || a.Fingerprint != b.Fingerprint ||
		len(a.Devices) != 2 || a.Memory == 0 || a.Slots != 2 || a.Assignable || !slices.Equal(a.Capabilities, []string{"generate"}) {
		t.Fatalf("the offers are %+v and %+v", a.Profile, b.Profile)
	}
	for i, line := range lines {
		d.submit(fmt.Sprint("r", i), line)
	}
	d.await(p, "the last fetch", func() bool { return len(d.queue) == 0 })
	d.expect(p, fmt.Sprint("r", len(lines)-1), "")
	for id, want := range j.answers() {
		if got := fixture.ReadAnswer(t, d.expect(p, id, "").Output); got.Choices != want.Choices {
			t.Errorf("%s is %s, want %s", id, got.Choices, want.Choices)
		}
	}
	d.command(nil, "worker", "drain", "w/0", "--server", d.url).expect(0)
	p.expect(0, "the server drained it")
	d.await(p, "both to leave", func() bool { return a.left && b.left })
	d.expectNoScratch()
}

func TestAWorkerRemovesTheScratchFolderOfAKilledOneOnly(t *testing.T) {
	d := newFakeServer(t)
	live, killed := d.worker(), d.worker()
	d.session(live, 1)
	fixture.Must(t, killed.Process.Kill())
	killed.expect(-1)
	d.worker("--idle-exit=1ms").expect(0)
	if left, err := os.ReadDir(d.scratch); len(left) != 1 {
		t.Fatalf("the scratch folders are %v (%v), want only the live worker's", left, err)
	}
	fixture.Must(t, live.Process.Signal(syscall.SIGTERM))
	live.expect(75)
	d.expectNoScratch()
}

func TestASignalOrAStopHandsBackAWorkersSubtasks(t *testing.T) {
	model := endlessModel(t)
	for _, c := range []struct {
		grace string
		code  int
	}{{"0", 75}, {"200ms", 75}, {"1h", 0}} {
		d := newFakeServer(t)
		p := d.worker("--model", model, "--nproc-per-node=2", "--grace", c.grace)
		d.occupy(p, "long")
		if c.code == 0 {
			d.command([]string{"LOCKSTEP_SERVER=" + d.url}, "worker", "stop", "--all").expect(0)
		} else {
			fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
		}
		d.expect(p, "long", runner.CodeInterrupted)
		p.expect(c.code)
		d.expectNoScratch()
	}
}

func TestGraceFinishesWhatIsHeldAndTakesNoMore(t *testing.T) {
	d := newFakeServer(t)
	p := d.worker("--model", endlessModel(t), "--nproc-per-node=2", "--grace=1h")
	d.occupy(p, "long")
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGSTOP))
	// The lead answers a bad subtask by itself, and only once it holds those before it.
	d.prompt("short", 5)
	d.submit("bad", []byte("{}"))
	d.await(p, "the refusal", func() bool { return d.outcomes["bad"].Failure != nil })
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.awaitPhrase("finishing the work in hand")
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGCONT))
	d.expect(p, "short", "")
	d.prompt("late", 1)
	d.session(p, 0).notifier.Cancel(worker.Lease{ID: "long", Attempt: 1})
	p.expect(75)
	d.locked(func() {
		if r, ran := d.outcomes["late"]; ran && r.Failure == nil {
			t.Error("the worker ran new work after the signal")
		}
	})
}

func TestAWorkerRestartsUnderItsName(t *testing.T) {
	d := newFakeServer(t)
	// With a grace, the launcher's TERM to the survivor cannot pass for the cause.
	p := d.worker("--model", endlessModel(t), "--nproc-per-node=2", "--max-restarts=1", "--grace=1h")
	for round := range 2 { // each witness refills the restarts
		id := fmt.Sprint("long ", round)
		d.occupy(p, id)
		fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGKILL))
		d.expect(p, id, runner.CodeRankFailed)
		if first, again := d.session(p, 0), d.session(p, round+1); first.ID != again.ID {
			t.Fatalf("%s came back as %s", first.ID, again.ID)
		}
	}
	lead := p.rank(1)
	fixture.Must(t, syscall.Kill(lead, syscall.SIGKILL))
	p.expectBlame(1, lead)
	d.expectNoScratch()
}

func TestAWorkerLoadsWhatItIsToldWithoutRestarts(t *testing.T) {
	d, broken := newFakeServer(t), fixture.Copy(t, tiny, "config.json", map[string]any{"architectures": []string{"Unheard"}, "model_type": "unheard"})
	p := d.worker("--nproc-per-node=2", "--tensor-parallel-size=1", "--max-restarts=0")
	empty := d.session(p, 0)
	if !empty.Assignable || empty.Model != "" || len(empty.Devices) != 2 {
		t.Fatalf("the first offer is %+v", empty.Profile)
	}
	empty.notifier.Order(feed.Orders{Model: broken})
	if again := d.session(p, 1); again.ID != empty.ID || !slices.Equal(again.Unfit, []string{broken}) {
		t.Fatalf("the second offer is %+v", again.Profile)
	}
	for i, model := range []string{fixture.Dir(tiny), fixture.Dir("llama-f32")} {
		d.session(p, 1+2*i).notifier.Order(feed.Orders{Model: model})
		if a, b := d.session(p, 2+2*i), d.session(p, 3+2*i); a.Model != model || b.Model != model || a.Name() != empty.ID {
			t.Fatalf("after an order for %s, the offers are %+v and %+v", model, a.Profile, b.Profile)
		}
		d.prompt(model, 2)
		var body struct{ Model string }
		if err := json.Unmarshal(d.expect(p, model, "").Output, &body); err != nil || body.Model != model {
			t.Fatalf("%s answered for %s: %v", body.Model, model, err)
		}
	}
	d.session(p, 4).notifier.Order(feed.Orders{Stop: true})
	p.expect(0, "cannot run here", "the server stopped it")
}

func TestAWorkerExitsOnceAllItsReplicasAreIdle(t *testing.T) {
	newFakeServer(t).worker("--idle-exit=100ms").expect(0, "no work for 100ms")

	// On a slow machine a worker may rightly count as idle before its first fetch is answered.
	for idle := 200 * time.Millisecond; idle < patience/8; idle *= 2 {
		d := newFakeServer(t)
		d.prompt("long", endless)
		p := d.worker("--model", endlessModel(t), "--nproc-per-node=2", "--tensor-parallel-size=1", "--idle-exit", idle.String())
		sessions := []*fakeSession{d.session(p, 0), d.session(p, 1)}
		time.Sleep(3 * idle)
		var stayed bool
		if d.locked(func() { stayed = d.fetched["long"] && !sessions[0].left && !sessions[1].left }); stayed {
			for _, s := range sessions {
				s.notifier.Cancel(worker.Lease{ID: "long", Attempt: 1})
			}
			p.expect(0, "no work for "+idle.String())
			return
		}
		_ = p.Process.Kill() // it may have ended
	}
	t.Fatal("a replica left while another was busy")
}

func TestAFrozenReplicaOfAWorkerRestartsAlone(t *testing.T) {
	mostlyWaits(t)
	d := newFakeServer(t)
	p := d.worker("--model", fixture.Dir(tiny), "--name=w", "--nproc-per-node=2", "--tensor-parallel-size=1", "--collective-timeout=3s")
	d.session(p, 1)
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGSTOP))
	if again := d.session(p, 2); again.ID != "w/0" {
		t.Fatalf("%s came back\n%s", again.ID, p.log())
	}
	d.session(p, 2).notifier.Order(feed.Orders{Drain: true})
	p.expect(0, "frozen", "restarting replica 0").expectStarts(1)
}

func TestAWorkerGivesUpOnAServerThatStaysAway(t *testing.T) {
	d := newFakeServer(t)
	p := d.worker("--server-timeout=100ms")
	d.session(p, 0).notifier.Order(feed.Orders{Model: fixture.Dir(tiny)})
	p.awaitPhrase("ready for work")
	d.server.Close()
	if log := p.expect(1, "no server has answered").log(); strings.Contains(log, "restarting") || strings.Contains(log, "cannot run here") {
		t.Fatal(log)
	}
}

func TestAWorkerUnderOtherLaunchers(t *testing.T) {
	for _, launcher := range []string{
		"SLURM_JOB_ID=%d SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0 SLURM_PROCID=%d SLURM_LOCALID=%[2]d",
		"PMIX_NAMESPACE=%d OMPI_COMM_WORLD_RANK=%d OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2",
		"TORCHELASTIC_RUN_ID=%d RANK=%d LOCAL_RANK=%[2]d WORLD_SIZE=2 LOCAL_WORLD_SIZE=2",
	} {
		d, tasks := newFakeServer(t), [2]*process{}
		for i := range tasks {
			tasks[i] = d.command(strings.Fields(fmt.Sprintf(launcher, os.Getpid(), i)), d.workerArgs("--model", fixture.Dir(tiny))...)
		}
		d.prompt("one", 2)
		d.expect(tasks[1], "one", "")
		if s := d.session(tasks[1], 0); s.Ranks != 2 {
			t.Fatalf("the offer is %+v", s.Profile)
		}
		fixture.Must(t, tasks[0].Process.Signal(syscall.SIGTERM))
		for _, p := range tasks {
			p.expect(75)
		}
		d.expectNoScratch()
	}
}

func TestAWorkerWatchesTheServerWhileItFetchesAModel(t *testing.T) {
	var asked atomic.Bool
	hub := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		asked.Store(true)
		<-r.Context().Done()
	}))
	t.Cleanup(hub.Close)
	d, env := newFakeServer(t), []string{"HF_ENDPOINT=" + hub.URL, "HF_HUB_CACHE=" + t.TempDir(), "HF_HUB_OFFLINE=0"}
	p := d.command(env, d.workerArgs("--nproc-per-node=2")...)
	d.session(p, 0).notifier.Order(feed.Orders{Model: "slow/model"})
	d.await(p, "the download", asked.Load)
	d.session(p, 0).notifier.Order(feed.Orders{Stop: true})
	p.expect(0, "the server stopped it")

	d.command(append(env, "LOCKSTEP_TOKEN=some-other-token-of-enough-length"), d.workerArgs("--model=slow/model")...).expect(2, "LOCKSTEP_TOKEN")
}

func TestAWorkerSaysWhyItCannotStart(t *testing.T) {
	d := newFakeServer(t)
	for phrase, args := range map[string][]string{
		"--server is required":   {"worker"},
		"does not name a server": {"worker", "--server=ftp://host"},
		"need --model":           d.workerArgs("--revision=main"),
		"--scratch-dir":          d.workerArgs("--scratch-dir", d.scratch+"/absent"),
		"letters, digits":        d.workerArgs("--name=a/b"),
		"or --all":               {"worker", "stop", "", "--server", d.url},
	} {
		d.command(nil, args...).expect(2, phrase)
	}
	d.expectNoScratch()
}
