package e2e

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

// poisonedJob has short requests, and on one line a request that outlasts any test. The twin has short ones only.
func poisonedJob(t *testing.T, line int) (j, twin *job, mended [][]byte) {
	model := fixture.Copy(t, tiny, "config.json", map[string]any{"max_position_embeddings": 1 << 17})
	mended = sampledLines(fixture.Of(t, tiny), 12)
	lines := slices.Clone(mended)
	lines[line-1] = fixture.Line(fmt.Sprint("r", line-1), map[string]any{"prompt": "the", "max_tokens": 130_000, "ignore_eos": true})
	twin = newJob(t, model, mended...)
	twin.start(1).expect(0)
	return newJob(t, model, lines...), twin, mended
}

// ledger tells whether the request on a line is running, and how many crashes are held against it.
func (j *job) ledger(line int) (running bool, crashes int) {
	data, _ := os.ReadFile(j.out + ".partial/running.log") // it comes and goes
	for event := range strings.Lines(string(data)) {
		if strings.HasSuffix(event, fmt.Sprintf(" %d\n", line)) {
			what, _, _ := strings.Cut(event, " ")
			if running = what == "start" || what == "alone"; what == "crash" {
				crashes++
			}
		}
	}
	return running, crashes
}

// crashOn kills the rank that victim picks each time that a line's request runs, until the job ends.
func (j *job) crashOn(p *process, line int, victim func() int) {
	j.t.Helper()
	handled := -1
	waitFor(j.t, "the job to end", func() bool {
		if running, crashes := j.ledger(line); running && crashes > handled {
			handled = crashes
			fixture.Must(j.t, syscall.Kill(p.rank(victim()), syscall.SIGKILL))
		}
		return p.ended()
	})
}

// expectCondemned checks that only the request on one line failed, and that the rest are the twin's.
func (j *job) expectCondemned(twin *job, line int) {
	j.t.Helper()
	got, want := j.answers(), twin.answers()
	condemned := j.results()[line-1]
	if condemned.Error == nil || condemned.Error.Code != "request_crashed" || len(got) != len(want)-1 {
		j.t.Fatalf("%d of %d requests succeeded, and line %d has the error %v", len(got), len(want), line, condemned.Error)
	}
	for id, answer := range got {
		if answer.Choices != want[id].Choices {
			j.t.Fatalf("%s: got %s, want %s", id, answer.Choices, want[id].Choices)
		}
	}
}

func TestARequestThatCrashesTheGroupIsFailedAlone(t *testing.T) {
	const line = 5
	j, twin, mended := poisonedJob(t, line)
	p, kills := j.start(2, "--max-num-seqs=1", "--max-restarts=2"), 0
	j.crashOn(p, line, func() int { kills++; return kills % 2 }) // the lead and the other, in turn
	if p.expect(3, "r4", "until it is edited"); kills != 4 {
		t.Errorf("it took %d crashes, want two in company and two alone", kills)
	}
	j.expectCondemned(twin, line)

	j.start(1).expect(3) // which would never end if it ran the request
	j.expectCondemned(twin, line)

	j.write(mended...)
	j.start(1).expect(0, "requests=1 ")
	j.equals(twin)
}

// processorTime is what a process has used, in clock ticks.
func processorTime(pid int) int {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)) // it may be gone
	if fields := strings.Fields(string(stat)); len(fields) > 14 {
		user, _ := strconv.Atoi(fields[13])
		return user
	}
	return 0
}

// busyRank waits until one of two ranks computes while the other sleeps.
func (p *process) busyRank() (busy int) {
	p.t.Helper()
	waitFor(p.t, "one rank alone to be busy", func() bool {
		pids := [2]int{p.rank(0), p.rank(1)}
		before := [2]int{processorTime(pids[0]), processorTime(pids[1])}
		var used [2]int
		waitFor(p.t, "a rank to compute", func() bool {
			used = [2]int{processorTime(pids[0]) - before[0], processorTime(pids[1]) - before[1]}
			return max(used[0], used[1]) >= 20
		})
		busy = slices.Index(used[:], max(used[0], used[1]))
		return used[1-busy] <= 1
	})
	return busy
}

func TestARequestThatCrashesAReplicaIsFailedAlone(t *testing.T) {
	const line = 2 // which is dealt to the replica that does not own the files
	j, twin, _ := poisonedJob(t, line)
	p := j.start(2, "--tensor-parallel-size=1", "--max-num-seqs=1", "--max-restarts=2", "--threads=1")
	j.awaitResults(p, 1)
	var victims []int
	j.crashOn(p, line, func() int {
		victims = append(victims, p.busyRank())
		return victims[len(victims)-1]
	})
	if p.expect(3, "r1", "until it is edited"); len(victims) != 4 || victims[0] != 0 {
		t.Errorf("the ranks %v crashed; want four crashes, the first of rank 0\n%s", victims, p.log())
	}
	j.expectCondemned(twin, line)
}

func TestKillsOfTheWholeJobCondemnNothing(t *testing.T) {
	const line = 2
	j, _, _ := poisonedJob(t, line)
	for range 5 {
		before, _ := os.Stat(j.out + ".partial/running.log")
		p := j.start(2, "--max-num-seqs=1")
		waitFor(t, "the request to run", func() bool {
			now, _ := os.Stat(j.out + ".partial/running.log")
			running, crashes := j.ledger(line)
			if crashes > 0 || p.ended() {
				t.Fatalf("%d crashes are held against the request\n%s", crashes, p.log())
			}
			return running && now != nil && !os.SameFile(before, now)
		})
		fixture.Must(t, p.Process.Kill())
		p.expect(-1)
	}
}
