package e2e

import (
	"bufio"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"lockstep/test/fixture"
)

// launch runs `lockstep launch` with flags that hold no spaces.
func launch(t *testing.T, env []string, flags string, command ...string) *process {
	t.Helper()
	return start(t, env, slices.Concat([]string{"launch"}, strings.Fields(flags), command)...)
}

func sortedLines(text string) string { return strings.Join(slices.Sorted(strings.Lines(text)), "") }

// expectOutput checks the lines of stdout, in sorted order.
func (p *process) expectOutput(lines ...string) {
	p.t.Helper()
	if diff := cmp.Diff(strings.Join(lines, "\n")+"\n", sortedLines(p.stdout.String())); diff != "" {
		p.t.Errorf("%v: stdout differs:\n%s\n%s", p.Args[1:], diff, p.log())
	}
}

// writeScript returns the path of a new executable file.
func writeScript(t *testing.T, name, text string) string {
	path := filepath.Join(t.TempDir(), name)
	syscall.ForkLock.RLock() // a child that inherited the open file would make it busy
	defer syscall.ForkLock.RUnlock()
	fixture.Must(t, os.WriteFile(path, []byte(text), 0o700))
	return path
}

// logTree is all that lies below the one run folder in dir, with each file's lines sorted.
func logTree(t *testing.T, dir, runID string) map[string]string {
	t.Helper()
	runs, _ := filepath.Glob(filepath.Join(dir, runID+"_*"))
	if len(runs) != 1 {
		t.Fatalf("the run folders in %s are %v", dir, runs)
	}
	tree := map[string]string{}
	fixture.Must(t, fs.WalkDir(os.DirFS(runs[0]), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			tree[path+"/"] = ""
			return err
		}
		data, err := os.ReadFile(filepath.Join(runs[0], path))
		tree[path] = sortedLines(string(data))
		return err
	}))
	return tree
}

func TestLaunchFlagsAndVariables(t *testing.T) {
	const show = `echo $RANK/$WORLD_SIZE $ROLE_NAME ${local_rank} $LOCAL_RANK`
	env := []string{"PET_NPROC_PER_NODE=3", "PET_ROLE=pet", "PET_VIRTUAL_LOCAL_RANK=0"}
	launch(t, env, "", "sh", "-c", show).expect(0).expectOutput("0/3 pet 0 0", "1/3 pet 1 1", "2/3 pet 2 2")
	launch(t, env, "--nproc_per 2 --role=flag --virtual_local_rank", "sh", "-c", show).expect(0).expectOutput("0/2 flag 0 0", "1/2 flag 1 0")
	launch(t, []string{"PET_NNODES=1:2"}, "", "true").expect(2, "PET_NNODES", "elastic")
	launch(t, nil, "--nnodes 2 --node-rank 2", "true").expect(2, "--node-rank 2")
	launch(t, []string{"PET_NNODES=1:2"}, "--nnodes 1", "true").expect(0)

	launch(t, nil, "", "echo", "$$ $local_rank").expect(0).expectOutput("$$ 0")
	launch(t, nil, "--no-python", "echo", "$$ $local_rank").expect(0).expectOutput("$ 0")
	python := []string{"PYTHON_EXEC=echo"}
	launch(t, python, "", "a.py", "--tee").expect(0).expectOutput("-u a.py --tee")
	launch(t, python, "-m", "a.b", "c").expect(0).expectOutput("-u -m a.b c")
	launch(t, python, "--no-python", writeScript(t, "a.py", "#!/bin/sh\necho direct")).expect(0).expectOutput("direct")
}

func TestLaunchCountsCPUsAndGPUs(t *testing.T) {
	const size = `[ $RANK != 0 ] || echo $WORLD_SIZE`
	for _, word := range []string{"cpu", "auto"} {
		launch(t, []string{"CUDA_VISIBLE_DEVICES="}, "--nproc-per-node "+word, "sh", "-c", size).expect(0).expectOutput(fmt.Sprint(runtime.NumCPU()))
	}
	if slices.Contains(buildFlags, "-tags=cuda") {
		return // that build asks NVML
	}
	smi := writeScript(t, "nvidia-smi", "#!/bin/sh\nprintf 'GPU-a\\nGPU-b\\nGPU-c\\n'")
	path := "PATH=" + filepath.Dir(smi) + ":" + os.Getenv("PATH")
	launch(t, []string{path, "CUDA_VISIBLE_DEVICES=2,0"}, "--nproc-per-node gpu --virtual-local-rank", "sh", "-c", "echo $RANK $CUDA_VISIBLE_DEVICES").
		expect(0).expectOutput("0 2", "1 0")
	launch(t, []string{path, "CUDA_VISIBLE_DEVICES="}, "--nproc-per-node gpu", "true").expect(2, "no NVIDIA GPU")
}

func TestLaunchLogs(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	p := launch(t, nil, "--nproc-per-node 3 --rdzv-id j -r 0:2 -t 0:1,1:3 --local-ranks-filter 0 --duplicate-stdout-filters pear,a,,b --log-dir "+dir,
		"sh", "-c", `echo a,b $RANK; echo a $RANK; echo err $RANK >&2`).expect(0)
	p.expectOutput("[default0]:a 0", "[default0]:a,b 0")
	if diff := cmp.Diff(map[string]string{
		"./": "", "attempt_0/": "", "attempt_0/0/": "", "attempt_0/1/": "", "attempt_0/2/": "",
		"attempt_0/0/stdout.log": "a 0\na,b 0\n", "attempt_0/0/stderr.log": "err 0\n",
		"attempt_0/1/stdout.log": "a 1\na,b 1\n", "attempt_0/1/stderr.log": "err 1\n",
		"attempt_0/filtered_stdout.log": "[default0]:a,b 0\n",
	}, logTree(t, dir, "j")); diff != "" || p.log() != "" {
		t.Errorf("%s\nstderr: %s", diff, p.log())
	}
	launch(t, nil, "--log-dir "+filepath.Join(writeScript(t, "file", ""), "logs"), "true").expect(1, "--log-dir")
}

func TestLaunchReportsLastWordsAndCopiesTheErrorFile(t *testing.T) {
	tmp, own := t.TempDir(), filepath.Join(t.TempDir(), "error.json")
	p := launch(t, []string{"TMPDIR=" + tmp, "TORCHELASTIC_ERROR_FILE=" + own}, "--nproc-per-node 2 -r 2", "sh", "-c", `
		[ $RANK = 0 ] && exec sleep 1000
		echo '{"message": {"message": "the recorded reason"}}' >$TORCHELASTIC_ERROR_FILE; echo the printed reason >&2; exit 7`)
	p.expect(7, "logs are in "+tmp, "rank 1 (pid", "the printed reason", "the recorded reason")
	if data, err := os.ReadFile(own); string(data) != `{"message":{"errorCode":7,"message":"the recorded reason"}}` {
		t.Errorf("the launcher's error file holds %s, %v", data, err)
	}
}

func TestLaunchHandlesMoreSignalsWithinTheTimeout(t *testing.T) {
	mostlyWaits(t)
	p := launch(t, []string{"TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1"}, "--signals-to-handle SIGUSR2", "sh", "-c",
		`trap 'echo got it >&2' USR2; echo ready >&2; while :; do setsid sleep 1000 & wait; done`)
	waitFor(t, "the rank", func() bool { return strings.Contains(p.log(), "ready") })
	fixture.Must(t, p.Process.Signal(syscall.SIGUSR2))
	p.expect(137, "got it", "within 1s")
}

func expectEmpty(t *testing.T, dir string) {
	t.Helper()
	if left, err := os.ReadDir(dir); len(left) > 0 || err != nil {
		t.Errorf("%s holds %v, %v", dir, left, err)
	}
}

func TestEightLaunchesAtOnce(t *testing.T) {
	tmp, release := t.TempDir(), filepath.Join(t.TempDir(), "release")
	var launches []*process
	for range 8 {
		launches = append(launches, launch(t, []string{"TMPDIR=" + tmp}, "--nproc-per-node 2", "sh", "-c",
			`echo $MASTER_PORT; echo ready >&2; until [ -e $0 ]; do sleep 0.1; done; exec $1 bench collective --op barrier --iters 10`, release, binary))
	}
	for _, p := range launches {
		waitFor(t, "the ranks", func() bool { return strings.Count(p.log(), "ready") == 2 || p.ended() })
	}
	fixture.Must(t, os.WriteFile(release, nil, 0o600))
	ports := map[string]bool{}
	for _, p := range launches {
		ports[strings.Fields(p.expect(0).stdout.String())[0]] = true
	}
	if len(ports) != len(launches) {
		t.Errorf("the ports were %v", ports)
	}
	expectEmpty(t, tmp)
}

func TestKilledLaunchLeavesNothing(t *testing.T) {
	tmp := t.TempDir()
	// Each rank has a child, an orphan in a new session, and a grandchild in another.
	p := launch(t, []string{"TMPDIR=" + tmp}, "--nproc-per-node 2", "sh", "-c", `trap '' TERM HUP
		sleep 1000 & (setsid sleep 1000 &); setsid sh -c 'sleep 1000 & echo ready >&2; wait' & wait`)
	waitFor(t, "the ranks' descendants", func() bool { return strings.Count(p.log(), "ready") == 2 && len(p.family()) >= 2+2*5 })
	fixture.Must(t, p.Process.Kill())
	killed := time.Now()
	p.expect(-1)
	t.Logf("all were gone in %v", time.Since(killed))
	expectEmpty(t, tmp)
}

func TestLeadDrawsProgressOnATerminalThroughTheLauncher(t *testing.T) {
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	fixture.Must(t, err)
	user := os.NewFile(uintptr(fd), "ptmx")
	defer user.Close()
	fixture.Must(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	fixture.Must(t, err)
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", n), os.O_RDWR|unix.O_NOCTTY, 0)
	fixture.Must(t, err)
	fixture.Must(t, user.SetReadDeadline(time.Now().Add(patience)))

	p := &process{t: t, mark: "E2E_MARK=" + t.TempDir()}
	p.Cmd = exec.CommandContext(t.Context(), binary, append([]string{"run"}, endlessJob(t).flags("--nproc-per-node=1", "--max-restarts=0")...)...)
	p.Env, p.Stderr = append(os.Environ(), p.mark, "TERM=xterm", "XDG_CACHE_HOME="+scratch), tty
	fixture.Must(t, p.Start())
	fixture.Must(t, tty.Close())
	screen := bufio.NewReader(user)
	for seen := ""; !strings.Contains(seen, "\r\x1b[K"); {
		seen, err = screen.ReadString('K')
		fixture.Must(t, err)
	}
	fixture.Must(t, syscall.Kill(p.rank(0), syscall.SIGKILL))
	rest, _ := io.ReadAll(screen) // ends with EIO
	if err := p.Wait(); err == nil || !regexp.MustCompile(`\n\S+ \[ERROR\] rank 0 was killed`).Match(rest) {
		t.Errorf("the report does not start a line: %v, %q", err, rest)
	}
}
