package e2e

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"lockstep/test/fixture"
)

var (
	binary     = os.Getenv("LOCKSTEP_TEST_BINARY") // or else it is built
	buildFlags []string                            // of this test binary, for that one
	scratch    string
)

// shortTests is what go test -short runs of this package: quick cases of run, serve, worker and task.
const shortTests = "^Test(Stored|MatchesTransformers$|BadLines|SignalsInterruptCleanly)"

func TestMain(m *testing.M) {
	if flag.Parse(); testing.Short() && flag.Lookup("test.run").Value.String() == "" {
		_ = flag.Set("test.run", shortTests) // any text is a value of it
	}
	var err error
	if scratch, err = os.MkdirTemp("", "lockstep-e2e"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(scratch)
	if binary == "" {
		binary = filepath.Join(scratch, "bin", "lockstep")
		if out, err := exec.Command("go", slices.Concat([]string{"build", "-o", binary}, buildFlags, []string{"../../cmd/lockstep"})...).CombinedOutput(); err != nil {
			panic(fmt.Sprintf("%v\n%s", err, out))
		}
	}
	m.Run()
}

// patience bounds every wait for something that must happen. It is not a measure of speed.
const patience = 3 * time.Minute

func waitFor(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !happened(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// mostlyWaits marks a test that spends its time on the command's timeouts, and not on the processor.
// Such tests run beside each other, once the rest have ended.
func mostlyWaits(t *testing.T) { t.Parallel() }

// process is a running command, usually lockstep.
type process struct {
	*exec.Cmd
	t      *testing.T
	mark   string // in the environment of it and all its descendants
	stdout bytes.Buffer
	stderr string // a file, so that it can be read at any time
	done   chan struct{}
}

func start(t *testing.T, env []string, args ...string) *process {
	t.Helper()
	return startProgram(t, env, binary, args...)
}

func startProgram(t *testing.T, env []string, program string, args ...string) *process {
	t.Helper()
	fixture.Must(t, dependOnSources())
	dir := t.TempDir()
	p := &process{Cmd: exec.Command(program, args...), t: t, mark: "E2E_MARK=" + dir, stderr: filepath.Join(dir, "stderr"), done: make(chan struct{})}
	stderr, err := os.Create(p.stderr)
	fixture.Must(t, err)
	defer stderr.Close()
	p.Env = slices.Concat(os.Environ(), []string{p.mark, "XDG_CACHE_HOME=" + scratch, "XDG_CONFIG_HOME=" + scratch, "AWS_EC2_METADATA_DISABLED=true", "GORACE=atexit_sleep_ms=0 halt_on_error=1"}, env)
	p.Stdout, p.Stderr = &p.stdout, stderr
	fixture.Must(t, p.Start())
	go func() {
		_ = p.Wait() // ProcessState has the outcome
		close(p.done)
	}()
	t.Cleanup(func() {
		_ = p.Process.Kill() // it has usually ended
		<-p.done
	})
	return p
}

func (p *process) log() string {
	data, err := os.ReadFile(p.stderr)
	fixture.Must(p.t, err)
	return string(data)
}

func (p *process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// expect waits for the process and all its descendants, and checks its exit code (-1 for a signal) and log.
func (p *process) expect(code int, phrases ...string) *process {
	p.t.Helper()
	waitFor(p.t, "the command and its descendants to end", func() bool { return p.ended() && len(p.family()) == 0 })
	if got := p.ProcessState.ExitCode(); got != code {
		p.t.Fatalf("%v: exit code %d, want %d\n%s", p.Args[1:], got, code, p.log())
	}
	for _, phrase := range phrases {
		if !strings.Contains(p.log(), phrase) {
			p.t.Fatalf("%v: the log lacks %q\n%s", p.Args[1:], phrase, p.log())
		}
	}
	return p
}

// family is the environment of each live process that this one started, by pid, itself included.
func (p *process) family() map[int][]string {
	found := map[int][]string{}
	entries, err := os.ReadDir("/proc")
	fixture.Must(p.t, err)
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid)) // it may be gone, or another user's
			if env := strings.Split(string(data), "\x00"); slices.Contains(env, p.mark) {
				found[pid] = env
			}
		}
	}
	return found
}

// rank waits for a rank to start, and returns its pid.
func (p *process) rank(r int) (pid int) {
	p.t.Helper()
	waitFor(p.t, fmt.Sprint("rank ", r), func() bool {
		for candidate, env := range p.family() {
			if slices.Contains(env, fmt.Sprint("RANK=", r)) {
				pid = candidate
			}
		}
		if pid == 0 && p.ended() {
			p.t.Fatalf("the command ended before rank %d was seen\n%s", r, p.log())
		}
		return pid != 0
	})
	return pid
}

// job is an input and an output in a folder of their own.
type job struct {
	t              *testing.T
	model, in, out string
}

func newJob(t *testing.T, model string, lines ...[]byte) *job {
	dir := t.TempDir()
	j := &job{t, model, filepath.Join(dir, "in.jsonl"), filepath.Join(dir, "out.jsonl")}
	j.write(lines...)
	return j
}

func (j *job) write(lines ...[]byte) {
	fixture.Must(j.t, os.WriteFile(j.in, append(bytes.Join(lines, []byte("\n")), '\n'), 0o600))
}

// flags names the job to `lockstep run`, followed by more, which may name another model or file.
func (j *job) flags(more ...string) []string {
	var flags []string
	for _, usual := range []struct{ short, long, value string }{
		{"--model", "--model", j.model}, {"-i", "--input-file", j.in}, {"-o", "--output-file", j.out},
	} {
		if !slices.Contains(more, usual.short) && !slices.Contains(more, usual.long) {
			flags = append(flags, usual.short, usual.value)
		}
	}
	return append(flags, more...)
}

func (j *job) start(ranks int, flags ...string) *process {
	j.t.Helper()
	return start(j.t, nil, append([]string{"run", "--nproc-per-node", strconv.Itoa(ranks)}, j.flags(flags...)...)...)
}

// result is a line of output.
type result struct {
	ID       string `json:"custom_id"`
	Response struct{ Body json.RawMessage }
	Error    *struct{ Code, Message string }
	Lockstep struct{ Line int }
}

// readResults leaves out a torn last line.
func readResults(t *testing.T, data []byte) (results []result) {
	t.Helper()
	for line := range bytes.Lines(data) {
		if bytes.HasSuffix(line, []byte("\n")) {
			var r result
			fixture.Must(t, json.Unmarshal(line, &r))
			results = append(results, r)
		}
	}
	return results
}

func (j *job) results() []result {
	j.t.Helper()
	data, err := os.ReadFile(j.out)
	fixture.Must(j.t, err)
	left, _ := filepath.Glob(j.out + ".*")
	if left = slices.DeleteFunc(left, func(path string) bool { return strings.HasPrefix(path, j.out+".dropped-") }); len(left) > 0 {
		j.t.Fatalf("a finished job left %v", left)
	}
	return readResults(j.t, data)
}

// partial is what all attempts have stored so far.
func (j *job) partial() (results []result) {
	files, _ := filepath.Glob(j.out + ".partial/*.jsonl")
	for _, file := range files {
		data, _ := os.ReadFile(file) // a job that ends removes it
		results = append(results, readResults(j.t, data)...)
	}
	return results
}

func successes(results []result) []result {
	return slices.DeleteFunc(results, func(r result) bool { return r.Error != nil })
}

func (j *job) answers() map[string]fixture.Answer {
	answers := map[string]fixture.Answer{}
	for _, r := range successes(j.results()) {
		answers[r.ID] = fixture.ReadAnswer(j.t, r.Response.Body)
	}
	return answers
}

// equals checks that the output has the lines of another job's, in order, with the same choices.
func (j *job) equals(unbroken *job) {
	j.t.Helper()
	got, want := j.results(), unbroken.results()
	if len(got) != len(want) {
		j.t.Fatalf("got %d lines, want %d", len(got), len(want))
	}
	for i, r := range got {
		if r.ID != want[i].ID || r.Error != nil || r.Lockstep.Line != i+1 ||
			fixture.ReadAnswer(j.t, r.Response.Body).Choices != fixture.ReadAnswer(j.t, want[i].Response.Body).Choices {
			j.t.Fatalf("line %d is %s %v %s\nwant %s %s", i+1, r.ID, r.Error, r.Response.Body, want[i].ID, want[i].Response.Body)
		}
	}
}

func referenceLines(ref fixture.Reference) (lines [][]byte) {
	for _, c := range ref.Cases {
		lines = append(lines, fixture.Line(c.Name, c.Body(nil)))
	}
	return lines
}

// sampledLines is n requests of mixed lengths, seeded by their ids.
func sampledLines(ref fixture.Reference, n int) (lines [][]byte) {
	for i := range n {
		c := ref.Cases[i%len(ref.Cases)]
		lines = append(lines, fixture.Line(fmt.Sprint("r", i), c.Body(map[string]any{"temperature": 0.9, "top_p": 0.95, "max_tokens": 3 + i%29})))
	}
	return lines
}
