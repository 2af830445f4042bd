//go:build cluster

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// slurmConf has two nodes on loopback, which claim more CPUs and GPUs than there are.
// It leaves out the delays that spare a busy scheduler.
const slurmConf = `ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=DIR/munge.sock
StateSaveLocation=DIR/state
SlurmdSpoolDir=DIR/%n
SlurmctldPidFile=DIR/ctld.pid
SlurmdPidFile=DIR/%n.pid
SlurmctldLogFile=DIR/ctld.log
SlurmdLogFile=DIR/%n.log
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
LaunchParameters=use_interactive_step
GresTypes=gpu
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=16 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
`

// slurmBoot takes the cluster's folder and the binary.
const slurmBoot = `cd "$0"
ip address add 127.0.0.2/8 dev lo # without a second address, Slurm resolves none
mkdir state n1 n2 bin
ln -s "$1" bin/lockstep
for i in 0 1 2 3; do mknod gpu$i c 1 3; done
echo "Name=gpu File=$0/gpu[0-3]" >gres.conf
mungekey --create --keyfile="$0/key"
munged --key-file="$0/key" --socket="$0/munge.sock" --pid-file="$0/munge.pid" --log-file="$0/munge.log" --seed-file="$0/seed"
slurmctld
slurmd -N n1
slurmd -N n2
`

// slurm is a cluster of a test's own, with lockstep on its PATH.
type slurm struct {
	*host
	dir string
}

func newSlurm(t *testing.T) *slurm {
	t.Helper()
	// Munge wants a folder that all can enter, and sockets want a short path.
	dir, err := os.MkdirTemp("", "slurm") //nolint:usetesting // see above
	fixture.Must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	fixture.Must(t, os.Chmod(dir, 0o755))
	fixture.Must(t, os.WriteFile(dir+"/slurm.conf", []byte(strings.ReplaceAll(slurmConf, "DIR", dir)), 0o644))

	s := &slurm{newHost(t, "localhost"), dir}
	s.env = []string{"SLURM_CONF=" + dir + "/slurm.conf", "PATH=" + dir + "/bin:" + os.Getenv("PATH")}
	s.run("bash", "-ec", slurmBoot, dir, binary)
	s.await("both nodes", func() bool { return s.run("sinfo", "--noheader", "--format=%D %T") == "2 idle" })
	return s
}

// await is waitFor at a pace that suits a condition which starts a command.
func (s *slurm) await(what string, happened func() bool) {
	s.t.Helper()
	waitFor(s.t, what, func() bool {
		if happened() {
			return true
		}
		time.Sleep(200 * time.Millisecond)
		return false
	})
}

// srun starts a job of lockstep's. Each task's output has its number in front.
func (s *slurm) srun(options string, args ...string) *process {
	s.t.Helper()
	return s.start(nil, slices.Concat([]string{"srun", "--label"}, strings.Fields(options), []string{"lockstep"}, args)...)
}

// batch is a submitted job.
type batch struct {
	*slurm
	id string
}

func example(name string) string { return filepath.Join(fixture.Root(), "examples", "slurm", name) }

func (s *slurm) sbatch(args ...string) batch {
	s.t.Helper()
	return batch{s, s.run(append([]string{"sbatch", "--parsable", "--chdir=" + s.dir}, args...)...)}
}

func (b batch) task(i int) batch { return batch{b.slurm, fmt.Sprint(b.id, "_", i)} }

func (b batch) log() string {
	data, _ := os.ReadFile(fmt.Sprintf("%s/slurm-%s.out", b.dir, b.id)) // it is absent until the job starts
	return string(data)
}

// field is one of the values that scontrol shows.
func (b batch) field(name string) string {
	b.t.Helper()
	return regexp.MustCompile(`\s` + name + `=(\S*)`).FindStringSubmatch(b.run("scontrol", "show", "job", b.id))[1]
}

// awaitThat fails as soon as the job has ended without it.
func (b batch) awaitThat(what string, happened func(state string) bool) {
	b.t.Helper()
	b.await(what, func() bool {
		state := b.field("JobState")
		if happened(state) {
			return true
		}
		if !slices.Contains([]string{"PENDING", "CONFIGURING", "RUNNING", "SIGNALING", "COMPLETING", "REQUEUED"}, state) {
			b.t.Fatalf("job %s is %s, while waiting for %s\n%s\n%s", b.id, state, what, b.log(), b.run("tail", b.dir+"/ctld.log", b.dir+"/n1.log"))
		}
		return false
	})
}

func (b batch) awaitState(want string) {
	b.t.Helper()
	b.awaitThat(want, func(state string) bool { return state == want })
}

func (b batch) awaitLog(phrase string) {
	b.t.Helper()
	b.awaitThat(fmt.Sprintf("%q", phrase), func(string) bool { return strings.Contains(b.log(), phrase) })
}

func (b batch) awaitResults(j *job) {
	b.t.Helper()
	b.awaitThat("results", func(string) bool { return len(successes(j.partial())) > 0 })
}

func (b batch) awaitRequeue() {
	b.t.Helper()
	b.awaitThat("a requeue", func(state string) bool { return state == "PENDING" && b.field("Restarts") == "1" })
}

// hurry spares a requeued job most of the two minutes for which Slurm holds it. A node refuses
// a job that starts within the second in which the credential of its last run was revoked.
func (b batch) hurry() { b.run("scontrol", "update", "JobId="+b.id, "StartTime=now+2") }

func (b batch) expectLog(phrases ...string) {
	b.t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(b.log(), phrase) {
			b.t.Fatalf("the log of job %s lacks %q\n%s", b.id, phrase, b.log())
		}
	}
}
