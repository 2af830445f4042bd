//go:build cluster

package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"lockstep/test/fixture"
)

func TestClusterSlurmRequeuesAnInterruptedRun(t *testing.T) {
	t.Parallel()
	j, s := newOpenEnded(t), newSlurm(t)
	b := s.sbatch(append([]string{example("run.sbatch")}, j.flags("--tensor-parallel-size=4", "--max-num-seqs=4")...)...)
	successor := s.sbatch("--dependency=afterok:"+b.id, "--wrap=wc -l <"+j.out)

	b.awaitResults(j.job)
	s.run("scancel", "--signal=USR1", b.id)
	b.awaitRequeue()
	kept, unbroken := len(successes(j.partial())), j.shorten()
	requests := len(unbroken.results())
	if state := successor.field("JobState"); state != "PENDING" {
		t.Fatalf("the successor of an unfinished job is %s", state)
	}

	b.hurry()
	b.awaitState("COMPLETED")
	b.expectLog("ranks=4", "interrupted", fmt.Sprintf("requests=%d kept=%d", requests-kept, kept))
	j.equals(unbroken)
	successor.awaitState("COMPLETED")
	successor.expectLog(fmt.Sprint(requests))
}

func TestClusterSlurmDoesNotRequeueACancelledRun(t *testing.T) {
	t.Parallel()
	j, s := endlessJob(t), newSlurm(t)
	b := s.sbatch(append([]string{example("run.sbatch")}, j.flags()...)...)
	b.awaitResults(j)
	s.run("scancel", b.id)
	b.awaitState("CANCELLED")
	if restarts := b.field("Restarts"); restarts != "0" {
		t.Errorf("the job was requeued %s times", restarts)
	}
	b.expectLog("interrupted")
	if _, err := os.Stat(j.out + ".lease"); err == nil || !slices.ContainsFunc(j.partial(), func(r result) bool { return r.Error != nil && r.Error.Code == "interrupted" }) {
		t.Errorf("the job did not stop cleanly\n%s", b.log())
	}
}

// Slurm looks at time limits twice a minute, so this test mostly waits.
func TestClusterSlurmRequeuesPyTorchAtTheTimeLimit(t *testing.T) {
	t.Parallel()
	s := newSlurm(t)
	s.env = append(s.env, "PYTHON_EXEC="+pythonWithTorch(t))
	b := s.sbatch(example("launch.sbatch"), example("train.py"), "--checkpoint=state.pt", "--steps=100000")
	b.awaitLog("2 ranks start at step 0")
	s.run("scontrol", "update", "JobId="+b.id, "TimeLimit=2")
	b.awaitRequeue()
	saved := regexp.MustCompile(`saved step (\d+)`).FindStringSubmatch(b.log())
	if saved == nil {
		t.Fatalf("nothing was saved\n%s", b.log())
	}
	s.run("scontrol", "update", "JobId="+b.id, "TimeLimit=60")
	b.hurry()
	b.awaitLog("2 ranks start at step " + saved[1])
}

func TestClusterSlurmArray(t *testing.T) {
	t.Parallel()
	const requests = 60
	lines := orderedLines(t, requests)
	unbroken := newJob(t, endlessModel(t), lines...)
	unbroken.start(1).expect(0)
	// This id falls to the last shard, which then lasts until its signal.
	holdUp := fixture.Line("endless1", map[string]any{"prompt": "the", "max_tokens": endless, "ignore_eos": true})
	j := newJob(t, unbroken.model, append(lines, holdUp)...)
	s, folder := newSlurm(t), filepath.Join(t.TempDir(), "shards")
	array := s.sbatch("--array=0-2", example("array.sbatch"), folder, "--model", j.model, "-i", j.in, "--max-num-seqs=1", "--threads=1")
	shard := func(i int) *job { return &job{t: t, out: fmt.Sprintf("%s/%d.jsonl", folder, i)} }

	// The last task has the job id of the array, and must requeue only itself.
	last := array.task(2)
	last.awaitResults(shard(2))
	s.run("scancel", "--signal=USR1", last.id)
	last.awaitRequeue()
	for i := range 2 {
		array.task(i).awaitState("COMPLETED")
	}
	j.write(lines...)
	last.hurry()

	merged := make([][]byte, requests)
	for i := range 3 {
		array.task(i).awaitState("COMPLETED")
		if restarts := array.task(i).field("Restarts"); i < 2 && restarts != "0" {
			t.Errorf("task %d was requeued %s times", i, restarts)
		}
		data, err := os.ReadFile(shard(i).out)
		fixture.Must(t, err)
		lines := slices.Collect(bytes.Lines(data))
		for n, r := range shard(i).results() {
			merged[r.Lockstep.Line-1] = append(merged[r.Lockstep.Line-1], lines[n]...)
		}
	}
	fixture.Must(t, os.WriteFile(j.out, bytes.Join(merged, nil), 0o600))
	j.equals(unbroken)
}

func TestClusterSlurmTaskLayouts(t *testing.T) {
	t.Parallel()
	s := newSlurm(t)
	_, unbroken := twinJobs(t, 20)
	lines := orderedLines(t, 20)
	// All at once, so that jobs share the nodes.
	jobs := map[*job]*process{}
	for _, c := range []struct{ options, flags string }{
		{"--nodes=2 --ntasks=4", "--tensor-parallel-size=4"}, // three and one
		{"--nodes=2 --ntasks=3 --distribution=cyclic", "--tensor-parallel-size=3"},
		{"--nodes=2 --ntasks=3", ""},
		{"--nodes=1 --ntasks=2 --nodelist=n1", ""},
		{"--nodes=1 --ntasks=2 --nodelist=n1", ""},
	} {
		j := newJob(t, unbroken.model, lines...)
		jobs[j] = s.srun(c.options, append([]string{"run"}, j.flags(strings.Fields(c.flags)...)...)...)
	}
	for j, p := range jobs {
		p.expect(0)
		j.equals(unbroken)
	}
}

func TestClusterSlurmLaunchesTwoJobsOnTheSameNodes(t *testing.T) {
	t.Parallel()
	s := newSlurm(t)
	// Each rank waits until both jobs have all theirs.
	const script = `echo "$RANK/$WORLD_SIZE $LOCAL_RANK $GROUP_RANK $SLURMD_NODENAME $MASTER_ADDR:$MASTER_PORT"
touch "$0/$SLURM_JOB_ID.$RANK"
until [ "$(ls "$0" | wc -l)" = 8 ]; do sleep 0.1; done`
	args := []string{"launch", "--nproc-per-node=2", "sh", "-c", script, t.TempDir()}
	masters := map[string]bool{}
	for _, p := range []*process{s.srun("--nodes=2 --ntasks=2", args...), s.srun("--nodes=2 --ntasks=2", args...)} {
		got := slices.Sorted(strings.Lines(p.expect(0).stdout.String()))
		master := got[0][strings.LastIndexByte(got[0], ' '):]
		want := []string{"0: 0/4 0 0 n1" + master, "0: 1/4 1 0 n1" + master, "1: 2/4 0 1 n2" + master, "1: 3/4 1 1 n2" + master}
		if masters[master] = true; !slices.Equal(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	if len(masters) != 2 {
		t.Errorf("the jobs share a port: %v", masters)
	}
}
