package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/test/fixture"
)

func TestCommandsWithOtherFilesDoNotMerge(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 2)
	j, other := newJob(t, fixture.Dir(tiny), lines...), newJob(t, fixture.Dir(tiny), lines...)
	for _, c := range []struct{ flag, theirs, ours string }{{"--input-file", other.in, j.in}, {"--output-file", other.out, j.out}} {
		for _, agent := range j.startNodes(node{ranks: 1, flags: []string{c.flag, c.theirs}}, node{ranks: 1}) {
			agent.expect(2, fmt.Sprintf("%s is %q for rank 0", c.flag, c.theirs), strconv.Quote(c.ours), "--rdzv-id", "--shard")
		}
	}
	fixture.Must(t, os.Link(j.in, j.in+".1")) // only the owner's need exist
	start(t, nil, "launch", "--nproc-per-node=2", "sh", "-c", `exec "$0" "$@" -i "`+j.in+`.$RANK"`, binary, "run", "--model", j.model, "-o", j.out).
		expect(2, strconv.Quote(j.in+".0"), strconv.Quote(j.in+".1"))
	start(t, nil, "launch", "--nproc-per-node=2", "sh", "-c", `exec "$0" "$@" -o "`+j.out+`.$RANK"`, binary, "run", "--model", j.model, "-i", j.in).
		expect(2, strconv.Quote(j.out+".0"), strconv.Quote(j.out+".1"))
	if left, _ := filepath.Glob(j.out + "*"); len(left) > 0 {
		t.Fatalf("the refused jobs left %v", left)
	}

	here, err := os.Getwd()
	fixture.Must(t, err)
	relative, err := filepath.Rel(here, j.in)
	fixture.Must(t, err)
	for _, agent := range j.startNodes(node{ranks: 1, flags: []string{"-i", relative}}, node{ranks: 1}) {
		agent.expect(0)
	}
}

func TestOverwriteAppliesOnceInAnOuterJob(t *testing.T) {
	for _, outer := range []string{"SLURM_JOB_ID=%d SLURM_RESTART_COUNT=%d", "TORCHELASTIC_RUN_ID=%d TORCHELASTIC_RESTART_COUNT=%d"} {
		j := endlessJob(t)
		fixture.Must(t, os.WriteFile(j.out, []byte("not this job's\n"), 0o600))
		for _, c := range []struct {
			id, restarts int
			keeps        bool
		}{
			{7, 1, false}, // its first start never got as far
			{7, 2, true},
			{7, 3, true},
			{8, 1, false}, // the results are another job's
			{8, 0, false}, // the user has typed the command again
		} {
			before := len(successes(j.partial()))
			p := start(t, strings.Fields(fmt.Sprintf(outer, c.id, c.restarts)), append([]string{"run"}, j.flags("--overwrite", "--max-num-seqs=2")...)...)
			j.awaitResults(p, before+1)
			fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
			if log := p.expect(75).log(); strings.Contains(log, "kept=0") == c.keeps || strings.Contains(log, "--overwrite is left out") != c.keeps {
				t.Fatalf("%s, %+v:\n%s", outer, c, log)
			}
		}
	}
}

func TestARequeuedJobOverwritesAnOldOutput(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 3)...)
	j.start(1).expect(0)
	start(t, []string{"SLURM_JOB_ID=7", "SLURM_RESTART_COUNT=1"}, append([]string{"run"}, j.flags("--overwrite")...)...).expect(0, "requests=3 kept=0")
	if len(j.answers()) != 3 {
		t.Fatal("results were lost")
	}
}

func TestAGuestThatFreezesBeforeThePlanIsBlamed(t *testing.T) {
	mostlyWaits(t)
	j := newJob(t, fixture.Copy(t, tiny, "config.json", nil), sampledLines(fixture.Of(t, tiny), 1)...)
	jammed := jam(t, j.model)
	p := j.start(2, "--tensor-parallel-size=1", "--collective-timeout=2s", "--max-restarts=0")
	jammed() // the owner has heard from rank 0
	pid, owner := p.rank(0), p.rank(1)
	fixture.Must(t, syscall.Kill(pid, syscall.SIGSTOP))
	waitFor(t, "rank 0 to be killed", func() bool { return p.family()[pid] == nil })
	fixture.Must(t, syscall.Kill(owner, syscall.SIGKILL)) // the jam would hold it for all its grace
	p.expect(1, "frozen").expectBlame(0, pid)
}

func TestAReplicaThatFreezesWhileItLoadsIsBlamed(t *testing.T) {
	mostlyWaits(t)
	j := endlessJob(t)
	j.model = fixture.Copy(t, tiny, "config.json", nil)
	p := j.start(2, "--tensor-parallel-size=1", "--collective-timeout=2s", "--max-num-seqs=1", "--threads=1")
	p.awaitLoads(2)
	jammed := jam(t, j.model)
	j.disturb(p, 0, syscall.SIGKILL)
	jammed() // the new rank 0 is loading
	time.Sleep(3 * time.Second)
	if strings.Contains(p.log(), "frozen") {
		t.Fatalf("a slow load was blamed\n%s", p.log())
	}
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGSTOP))
	p.awaitLoads(3)
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75, "frozen").expectStarts(1)
}

func TestAStallWhileOpeningIsReported(t *testing.T) {
	mostlyWaits(t)
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
	record := filepath.Join(j.out+".partial", "overwritten-by")
	fixture.Must(t, errors.Join(os.Mkdir(filepath.Dir(record), 0o700), syscall.Mkfifo(record, 0o600)))
	p := start(t, []string{"SLURM_JOB_ID=7", "SLURM_RESTART_COUNT=1"}, append([]string{"run"}, j.flags("--overwrite", "--collective-timeout=1s")...)...)
	pipe, err := os.OpenFile(record, os.O_WRONLY, 0)
	fixture.Must(t, err)
	waitFor(t, "the warning", func() bool { return p.ended() || strings.Contains(p.log(), "stalled: reading") })
	fixture.Must(t, pipe.Close())
	p.expect(0, "storage is slow or stalled: reading "+j.in+" and opening "+j.out)
}
