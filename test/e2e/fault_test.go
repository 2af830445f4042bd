package e2e

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"lockstep/test/fixture"
)

// awaitResults waits until a job has stored n successes.
func (j *job) awaitResults(p *process, n int) {
	j.t.Helper()
	waitFor(j.t, "results", func() bool {
		if p.ended() {
			j.t.Fatalf("the job ended too soon\n%s", p.log())
		}
		return len(successes(j.partial())) >= n
	})
}

// awaitFirst waits until a job has stored a success for each of its first n lines.
func (j *job) awaitFirst(p *process, n int) {
	j.t.Helper()
	waitFor(j.t, "the first results", func() bool {
		if p.ended() {
			j.t.Fatalf("the job ended too soon\n%s", p.log())
		}
		return len(slices.DeleteFunc(successes(j.partial()), func(r result) bool { return r.Lockstep.Line > n })) >= n
	})
}

// expectBlame checks that the job fails, and that its last lines name the rank.
func (p *process) expectBlame(rank, pid int) {
	p.t.Helper()
	lines := strings.Split(strings.TrimSpace(p.expect(1).log()), "\n")
	if last := lines[len(lines)-1]; !strings.Contains(last, fmt.Sprintf("rank %d ", rank)) || !strings.Contains(last, fmt.Sprint(pid)) {
		p.t.Fatalf("the last line does not name rank %d, pid %d\n%s", rank, pid, p.log())
	}
}

// expectStarts checks how often the owner of the files has started work.
func (p *process) expectStarts(n int) *process {
	p.t.Helper()
	if got := strings.Count(p.log(), " starting: "); got != n {
		p.t.Fatalf("work was started %d times, want %d\n%s", got, n, p.log())
	}
	return p
}

// disturb waits for a new result, and then signals a rank, whose pid it returns.
func (j *job) disturb(p *process, rank int, signal syscall.Signal) int {
	j.t.Helper()
	j.awaitResults(p, len(successes(j.partial()))+1)
	pid := p.rank(rank)
	fixture.Must(j.t, syscall.Kill(pid, signal))
	return pid
}

// awaitLoads waits until leads have loaded the model n times.
func (p *process) awaitLoads(n int) {
	p.t.Helper()
	waitFor(p.t, "the model to be loaded", func() bool {
		if p.ended() {
			p.t.Fatalf("the job ended too soon\n%s", p.log())
		}
		return strings.Count(p.log(), "model loaded") >= n
	})
}

// twinJobs is a job and its unbroken twin. It may end before a test can disturb it, unlike an openEnded one.
func twinJobs(t *testing.T, requests int) (j, unbroken *job) {
	lines := orderedLines(t, requests)
	unbroken = newJob(t, fixture.Dir(tiny), lines...)
	unbroken.start(1).expect(0)
	return newJob(t, fixture.Dir(tiny), lines...), unbroken
}

func TestSignalsInterruptCleanly(t *testing.T) {
	j := newOpenEnded(t)
	const launcher = -1
	for _, c := range []struct {
		signal syscall.Signal
		target int
	}{{syscall.SIGTERM, launcher}, {syscall.SIGINT, launcher}, {syscall.SIGUSR1, launcher}, {syscall.SIGTERM, 0}, {syscall.SIGUSR1, 1}} {
		before := len(j.partial())
		p := j.start(2, "--max-num-seqs=4")
		pid := p.Process.Pid
		if c.target != launcher {
			pid = p.rank(c.target)
		}
		// The first fetch may be all answered while the second still reads ahead, and then nothing is there to interrupt.
		j.awaitResults(p, len(successes(j.partial()))+20)
		fixture.Must(t, syscall.Kill(pid, c.signal))
		for range 3 {
			_ = p.Process.Signal(syscall.SIGTERM) // it may be gone by now
		}
		p.expect(75, "interrupted", "unfinished")

		// Requests are fetched in order, so every one up to the last that this attempt wrote must have a line.
		seen, last, interrupted := map[int]bool{}, 0, 0
		for i, r := range j.partial() {
			if r.Error == nil || i >= before {
				seen[r.Lockstep.Line], last = true, max(last, r.Lockstep.Line)
			}
			if r.Error != nil && i >= before {
				if interrupted++; r.Error.Code != "interrupted" {
					t.Fatalf("%v: %+v", c, r.Error)
				}
			}
		}
		if _, err := os.Stat(j.out); interrupted == 0 || len(seen) != last || err == nil {
			t.Fatalf("%v: %d interrupted, lines for %d of the first %d requests, and for the output: %v", c, interrupted, len(seen), last, err)
		}
	}
	unbroken := j.shorten()
	j.start(1).expect(0)
	j.equals(unbroken)
}

func TestKillAtRandomMoments(t *testing.T) {
	killRepeatedly(newOpenEnded(t), 40*time.Millisecond, "--max-num-seqs=2")
}

// killRepeatedly kills the launcher or a rank 20 times, each up to delay after
// the start or after a first result, and then lets the job finish.
func killRepeatedly(j openEnded, delay time.Duration, flags ...string) {
	t, rng := j.t, rand.New(rand.NewPCG(9, 9))
	for round := range 20 {
		ranks := 1 + rng.IntN(3)
		victim := rng.IntN(ranks+1) - 1
		kept := len(successes(j.partial()))
		p := j.start(ranks, append([]string{"--max-restarts=0"}, flags...)...)
		pid := p.Process.Pid
		if victim >= 0 {
			pid = p.rank(victim)
		}
		if round%4 > 0 {
			j.awaitResults(p, kept+1)
		}
		time.Sleep(time.Duration(rng.Int64N(int64(delay))))
		fixture.Must(t, syscall.Kill(pid, syscall.SIGKILL))
		killed := time.Now()
		if victim < 0 {
			p.expect(-1)
			continue
		}
		p.expectBlame(victim, pid)
		t.Logf("rank %d of %d was named, and all had exited, after %v", victim, ranks, time.Since(killed).Round(time.Millisecond))
	}

	kept, unbroken := map[string]bool{}, j.shorten()
	for _, r := range successes(j.partial()) {
		if kept[r.ID] {
			t.Fatalf("%s was computed twice", r.ID)
		}
		kept[r.ID] = true
	}
	j.start(2).expect(0, fmt.Sprintf("requests=%d kept=%d", len(unbroken.results())-len(kept), len(kept)))
	j.equals(unbroken)
}

// openEnded is a job that lasts until a test has done with it.
type openEnded struct {
	*job
	lines [][]byte
}

func newOpenEnded(t *testing.T) openEnded {
	lines := orderedLines(t, 20_000)
	return openEnded{newJob(t, fixture.Dir(tiny), lines...), lines}
}

// shorten ends the input of a stopped job soon after the last line with a result, and returns its unbroken twin.
func (j openEnded) shorten(flags ...string) (unbroken *job) {
	j.t.Helper()
	last := 0
	for _, r := range j.partial() {
		last = max(last, r.Lockstep.Line)
	}
	lines := j.lines[:min(last+20, len(j.lines))]
	j.write(lines...)
	unbroken = newJob(j.t, j.model, lines...)
	unbroken.start(1, flags...).expect(0)
	return unbroken
}

// conclude waits until p has answered all that it can have been running so far, and
// interrupts it. Those answers must have been stored once, and be a single rank's.
func (j openEnded) conclude(p *process) *process {
	j.t.Helper()
	const mostRunning = 32
	last := mostRunning
	for _, r := range successes(j.partial()) {
		last = max(last, r.Lockstep.Line+mostRunning)
	}
	waitFor(j.t, "the requests that were disturbed", func() bool {
		stored := map[int]bool{}
		for _, r := range successes(j.partial()) {
			if stored[r.Lockstep.Line] || p.ended() {
				j.t.Fatalf("%s was stored twice, or the job ended\n%s", r.ID, p.log())
			}
			if r.Lockstep.Line <= last {
				stored[r.Lockstep.Line] = true
			}
		}
		return len(stored) == last
	})
	fixture.Must(j.t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)

	unbroken := newJob(j.t, j.model, j.lines[:last]...)
	unbroken.start(1).expect(0)
	j.write(j.lines[:last]...)
	j.start(1, "--redo-changed").expect(0).expectStarts(0)
	j.equals(unbroken)
	return p
}

func TestProgressRefillsRestartsAndOverwriteAppliesOnce(t *testing.T) {
	j := newOpenEnded(t)
	fixture.Must(t, os.WriteFile(j.out, []byte("not this job's\n"), 0o600))
	p := j.start(2, "--max-num-seqs=2", "--max-restarts=1", "--overwrite")
	const kills = 3
	for round := range kills {
		p.awaitLoads(round + 1)
		j.awaitResults(p, len(successes(j.partial()))+10)
		j.disturb(p, round%2, syscall.SIGKILL)
	}
	if log := j.conclude(p).expectStarts(kills + 1).log(); strings.Count(log, "kept=0") != 1 {
		t.Fatalf("a restart discarded results\n%s", log)
	}
}

// jam holds up the next rank that opens a model's config.json, with a file lease that the kernel honours for 45 s.
// await returns once a rank is held up. Later ranks find a copy.
func jam(t *testing.T, model string) (await func()) {
	config := filepath.Join(model, "config.json")
	text, err := os.ReadFile(config)
	fixture.Must(t, err)
	file, err := os.Open(config)
	fixture.Must(t, err)
	t.Cleanup(func() { _ = file.Close() })
	waitFor(t, "a lease on config.json", func() bool {
		_, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_WRLCK)
		if !errors.Is(err, unix.EAGAIN) { // which means that another process has it open
			fixture.Must(t, err)
		}
		return err == nil
	})
	return func() {
		waitFor(t, "a rank to open config.json", func() bool {
			lease, err := unix.FcntlInt(file.Fd(), unix.F_GETLEASE, 0)
			fixture.Must(t, err)
			return lease != unix.F_WRLCK
		})
		fixture.Must(t, errors.Join(os.WriteFile(config+".copy", text, 0o600), os.Rename(config+".copy", config)))
	}
}

func TestASlowStartIsNotBlamedAndAFrozenOneIs(t *testing.T) {
	mostlyWaits(t)
	for victim := range 2 {
		j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
		flags := []string{"--collective-timeout=2s", "--max-restarts=0"}
		nodes, slow := []node{{ranks: 1, flags: flags}, {ranks: 1, flags: flags}}, fixture.Copy(t, tiny, "config.json", nil)
		nodes[victim].flags = append(flags, "--model", slow)
		jammed := jam(t, slow)
		agents := j.startNodes(nodes...)
		jammed()
		time.Sleep(3 * time.Second)
		pid := agents[victim].rank(victim)
		fixture.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
		for _, agent := range agents {
			agent.expect(1, "frozen").expectBlame(victim, pid)
		}
	}
}

func TestOverwriteStillAppliesAfterACrashThatCameFirst(t *testing.T) {
	j := newJob(t, fixture.Copy(t, tiny, "config.json", nil), sampledLines(fixture.Of(t, tiny), 3)...)
	j.start(1).expect(0)
	jammed := jam(t, j.model)
	p := j.start(1, "--overwrite", "--seed=1")
	jammed()
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGKILL))
	p.expect(0, "requests=3 kept=0")
}

func TestAFrozenRankIsBlamed(t *testing.T) {
	mostlyWaits(t)
	for _, size := range []string{"2", "1"} { // alone in its replica, it is missed by the other
		for victim := range 2 {
			j := endlessJob(t)
			p := j.start(2, "--tensor-parallel-size", size, "--collective-timeout=2s", "--max-restarts=0", "--max-num-seqs=4")
			p.awaitLoads(map[string]int{"2": 1, "1": 2}[size])
			p.expectBlame(victim, j.disturb(p, victim, syscall.SIGSTOP))
			p.expect(1, "frozen")
		}
	}
}

func TestAJobGoesOnAfterARankFroze(t *testing.T) {
	mostlyWaits(t)
	j := newOpenEnded(t)
	p := j.start(2, "--collective-timeout=2s", "--max-num-seqs=2")
	j.disturb(p, 0, syscall.SIGSTOP)
	j.conclude(p).expect(75, "frozen").expectStarts(2)
}

// endlessJob is a job that no test waits for.
func endlessJob(t *testing.T) *job {
	var lines [][]byte
	for i := range 5000 {
		lines = append(lines, fixture.Line(fmt.Sprint(i), map[string]any{"prompt": "the", "max_tokens": 1 + i%500, "ignore_eos": true}))
	}
	return newJob(t, fixture.Dir(tiny), lines...)
}

// Slurm signals every process of a job, whatever it is doing.
func TestSignalsToEveryProcessDuringStartUp(t *testing.T) {
	j, rng := endlessJob(t), rand.New(rand.NewPCG(4, 4))
	for round := range 40 {
		p := j.start(3)
		waitFor(t, "the launcher's first child", func() bool { return len(p.family()) > 1 })
		time.Sleep(time.Duration(rng.IntN(1+round)) * time.Millisecond)
		for _, pid := range append([]int{p.Process.Pid}, slices.Collect(maps.Keys(p.family()))...) {
			_ = syscall.Kill(pid, []syscall.Signal{syscall.SIGTERM, syscall.SIGUSR1}[round%2]) // it may be gone by now
		}
		p.expect(75)
	}
}

func TestAFrozenRankDoesNotHoldUpAnInterruption(t *testing.T) {
	mostlyWaits(t)
	j := endlessJob(t)
	p := j.start(2, "--overwrite")
	j.awaitResults(p, 1)
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGSTOP))
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75, "rank 0 did not stop within 1s", "WITHOUT --overwrite")
}

func TestAJobOutlivesTheReaderOfItsLog(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 3)...)
	reader, writer, err := os.Pipe()
	fixture.Must(t, errors.Join(err, reader.Close()))
	defer writer.Close()
	cmd := exec.Command(binary, "run", "--model", j.model, "-i", j.in, "-o", j.out, "--nproc-per-node=2")
	cmd.Env, cmd.Stderr = append(os.Environ(), "XDG_CACHE_HOME="+scratch), writer
	fixture.Must(t, cmd.Run())
	if len(j.answers()) != 3 {
		t.Fatal("results are missing")
	}
}

// A limit on file size fails a write as a full disk does, and needs no privilege.
func TestAFullDiskLosesNothing(t *testing.T) {
	j, unbroken := twinJobs(t, 300)
	limited := []string{"sh", "-c", `ulimit -f 200 && exec "$0" "$@"`, binary, "run", "--model", j.model, "-i", j.in, "-o", j.out, "--max-num-seqs=4"}
	startProgram(t, nil, limited[0], limited[1:]...).expect(1, "disk is full", "finished results are kept").expectStarts(1)
	kept := len(successes(j.partial()))
	if kept == 0 {
		t.Fatal("nothing was stored")
	}
	j.start(2).expect(0, fmt.Sprint("kept=", kept))
	j.equals(unbroken)
}

func TestSecondRunIsRefused(t *testing.T) {
	j := endlessJob(t)
	first := j.start(1, "--max-num-seqs=1")
	j.awaitResults(first, 1)
	j.start(1, "--overwrite").expect(2, fmt.Sprint(first.rank(0)))
	j.awaitResults(first, len(j.partial())+1)
	fixture.Must(t, first.Process.Signal(syscall.SIGTERM))
	first.expect(75)
}
