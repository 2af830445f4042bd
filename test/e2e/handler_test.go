package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
	"lockstep/test/fixture/puppet"
)

func handlerJob(t *testing.T, lines ...string) *job {
	return newJob(t, "", []byte(strings.Join(lines, "\n")))
}

func (j *job) handle(command string, flags ...string) *process {
	j.t.Helper()
	return start(j.t, nil, append([]string{"run", "--handler", command, "-i", j.in, "-o", j.out, "--nproc-per-node", "2"}, flags...)...)
}

func puppetAnswer(t *testing.T, r result) (a puppet.Answer) {
	t.Helper()
	if r.Error != nil {
		t.Fatalf("line %d failed: %+v", r.Lockstep.Line, r.Error)
	}
	fixture.Must(t, json.Unmarshal(r.Response.Body, &a))
	return a
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func TestHandlerSurvivesACrashAndResumes(t *testing.T) {
	j := handlerJob(t, `{"do":"spawn"}`, `{"do":"crash","on":1}`, `[]`, `{"do":"print","echo":"last"}`)
	script := filepath.Join(t.TempDir(), "handler.sh")
	fixture.Must(t, os.WriteFile(script, []byte(puppet.Command()), 0o600))
	command := "sh " + script
	if p := j.handle(command).expect(3, "crashed on rank 1: it was killed by SIGKILL", "on stdout", `first="handler_crashed: `); p.stdout.Len() > 0 {
		t.Errorf("a print reached standard output: %s", &p.stdout)
	}
	first := j.results()
	before, after := puppetAnswer(t, first[0]), puppetAnswer(t, first[3])
	if first[1].Error.Code != "handler_crashed" || first[2].Error == nil || after.Echo != "last" || before.Helper == 0 || before.Port == "" || before.PID == after.PID {
		t.Fatalf("got %+v", first)
	}

	// A changed script is refused, unless the user vouches for it.
	fixture.Must(t, os.WriteFile(script, []byte("# mended\n"+puppet.Command()), 0o600))
	j.write([]byte(`{"do":"spawn"}` + "\n{}\n{}\n" + `{"do":"print","echo":"last"}`))
	_, was, _ := strings.Cut(j.handle(command, "--redo-changed").expect(2, "handler-version was").log(), `handler-version was "`)
	was, _, _ = strings.Cut(was, `"`)
	j.handle(command, "--redo-changed", "--handler-version", was).expect(0, "2 kept")
	if again := puppetAnswer(t, j.results()[0]); again != before {
		t.Errorf("a finished line ran again: %+v, then %+v", before, again)
	}
}

func TestHandlerFilesAreKeptOnlyWhenWhole(t *testing.T) {
	text := filepath.Join(t.TempDir(), "text")
	fixture.Must(t, os.WriteFile(text, []byte("from a file"), 0o600))
	line := func(id, do string) string {
		return fmt.Sprintf(`{"custom_id":%q,"do":%q,"on":1,"text":%q}`, id, do, text)
	}
	j := handlerJob(t, line("../a", ""), line("b", "forget"), line("c", "spoil"), `{"text":"missing"}`, `{}`, line("d", ""))
	dir := t.TempDir()
	// Each rank is a replica, so that one of them draws from the other's pool.
	j.handle(puppet.Command(), "--handler-input", "text", "--handler-output", "copy.txt", "--output-dir", dir, "--nproc-per-node", "4", "--tensor-parallel-size", "2").expect(3)
	var codes []string
	for _, r := range j.results()[1:5] {
		codes = append(codes, r.Error.Code)
	}
	if want := []string{"output_missing", "handler_error", "input_failed", "invalid_request"}; !slices.Equal(codes, want) {
		t.Errorf("got %v, want %v", codes, want)
	}
	kept, _ := filepath.Glob(dir + "/*")
	data, _ := os.ReadFile(dir + "/%2E.%2Fa/copy.txt")
	if len(kept) != 2 || string(data) != "from a file" || !exists(dir+"/d/copy.txt") {
		t.Errorf("kept %v, and %q", kept, data)
	}
}

func TestHandlerStartErrorIsToldOnce(t *testing.T) {
	j := handlerJob(t, `{}`)
	log := j.handle(`echo "no such weights" >&2; exit 1`, "--nproc-per-node", "4", "--tensor-parallel-size", "2").expect(1, "failed to start").log()
	if strings.Count(log, "no such weights") != 1 || strings.Contains(log, "restarting") {
		t.Errorf("the log is:\n%s", log)
	}
}

func TestHandlerThatOnlyCrashesEndsTheJob(t *testing.T) {
	j := handlerJob(t, `{"do":"crash"}`, `{"do":"crash"}`, `{}`)
	if log := j.handle(puppet.Command(), "--handler-max-crashes", "2").expect(1, "2 subtasks in a row").log(); strings.Contains(log, "restarting all ranks") {
		t.Errorf("the log is:\n%s", log)
	}
	j.handle(puppet.Command()).expect(3)
	puppetAnswer(t, j.results()[2])
}

func TestNoHandlerOutlivesItsJob(t *testing.T) {
	for signal, code := range map[syscall.Signal]int{syscall.SIGTERM: 75, syscall.SIGKILL: -1} {
		j := handlerJob(t, `{"do":"spawn"}`, `{"do":"hang"}`)
		p := j.handle(puppet.Command())
		waitFor(t, "the first result, which a long batch must not hold back", func() bool { return len(successes(j.partial())) == 1 || p.ended() })
		fixture.Must(t, p.Process.Signal(signal))
		p.expect(code) // which waits for all descendants
	}
}

// With the launcher and all that it started killed at once, only the kernel is left to end the handler and its helper.
func TestNoHandlerOutlivesAKillOfAllOurProcesses(t *testing.T) {
	j := handlerJob(t, `{"do":"spawn"}`, `{"do":"hang"}`)
	p := j.handle(strings.TrimPrefix(puppet.Command(), "exec ") + "; exit")
	j.awaitResults(p, 1)
	t.Cleanup(func() {
		for pid := range p.family() {
			_ = syscall.Kill(pid, syscall.SIGKILL) // it may be gone by now
		}
	})
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGKILL} {
		for pid, env := range p.family() {
			if !slices.Contains(env, "LOCKSTEP_HANDLER=1") {
				_ = syscall.Kill(pid, signal) // likewise
			}
		}
	}
	p.expect(-1)
}

func TestHandlerFlagsThatWouldDoNothingAreRefused(t *testing.T) {
	j := handlerJob(t, `{}`)
	j.handle("true", "--seed", "1").expect(2, "--seed is for a model")
	j.handle("true", "--handler-output", "../x").expect(2, "--handler-output")
	start(t, nil, "run", "--handler", "true", "--handler-output", "x", "-i", j.in, "-o", "-").expect(2, "needs --output-dir")
	j.model = "any"
	j.start(1, "--batch-size", "2").expect(2, "--batch-size needs --handler")
	start(t, nil, "worker", "--server", "http://127.0.0.1:1", "--handler", "true").expect(2, "needs --capability")
}

func TestGoExampleBuildsOutsideTheCheckout(t *testing.T) {
	dir := t.TempDir()
	fixture.Must(t, os.CopyFS(dir, os.DirFS("../../examples/handlers/gorank")))
	sums, err := os.ReadFile("../../go.sum")
	fixture.Must(t, err)
	fixture.Must(t, os.WriteFile(dir+"/go.sum", sums, 0o600))
	for _, args := range [][]string{
		{"mod", "init", "example.com/gorank"},
		{"mod", "edit", "-require=lockstep@v0.0.0", "-replace=lockstep=" + fixture.Root()},
		{"build", "-mod=mod"},
	} {
		cmd := exec.Command("go", args...)
		cmd.Dir, cmd.Env = dir, append(os.Environ(), "GOPROXY=off", "GOWORK=off")
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("go %v: %v\n%s", args, err, out)
		}
	}
	p := start(t, nil, "launch", "--nproc-per-node", "3", dir+"/gorank", "100", "many", "25000").expect(0, `"many" is not a whole number`)
	if got, want := p.stdout.String(), "25 primes below 100\n2762 primes below 25000\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestServedHandlerGetsNoSecretsAndLosesNoLeaves(t *testing.T) {
	dir := t.TempDir()
	fixture.Must(t, os.WriteFile(dir+"/p.yaml", []byte("{name: p, stages: [{name: only, handler: h, outputs: [result], retries: 0}]}"), 0o600))
	t.Setenv("MARKS", dir)
	s := startServer(t, "--pipeline", dir+"/p.yaml", stageHandler, "--capability", "h", "--nproc-per-node", "1").ready()
	task := "GET /v1/tasks/" + strings.TrimSpace(s.output(0, "task", "submit", "--pipeline", "p", `{"prompt":"x"}`))
	s.await("the task to end", func() bool { return s.call(task, "").Get("ended").Exists() })
	if got := s.call(task, "").Get("stages.0.error"); got.Get("code").Str != "output_failed" || !strings.Contains(got.Get("message").Str, `"result-parts-0.pt"`) {
		t.Errorf("the task is %s", s.call(task, ""))
	}
	if env := readText(t, dir+"/env-0"); strings.Contains(env, serverToken) || strings.Contains(env, serverKey) {
		t.Error("a secret is in the handler's environment")
	}
}

func TestHandlerWorkerOutlastsATaskThatCrashesIt(t *testing.T) {
	dir := t.TempDir()
	pipelines := "{name: copy, inputs: [text], stages: [{name: only, handler: second, inputs: [text], outputs: [copy.txt], retries: 1}]}"
	fixture.Must(t, os.WriteFile(dir+"/copy.yaml", []byte(pipelines), 0o600))
	s := startServer(t, "--pipeline", dir+"/copy.yaml", "--handler", puppet.Command(), "--capability", "first", "--capability", "second", "--nproc-per-node", "2").ready()
	var ids []string
	for _, params := range []string{`{"do":"crash"}`, `{"do":"forget"}`, `{}`} {
		ids = append(ids, strings.TrimSpace(s.output(0, "task", "submit", "--pipeline", "copy", "--input", "text="+dir+"/copy.yaml", params)))
	}
	for i, want := range []string{`["handler_crashed",2]`, `["output_missing",2]`, `[1]`} {
		s.await("the task to end", func() bool { return s.call("GET /v1/tasks/"+ids[i], "").Get("ended").Exists() })
		if got := s.call("GET /v1/tasks/"+ids[i], "").Get("stages.0.[error.code,attempt]").Raw; got != want {
			t.Errorf("task %d has the code and attempts %s, want %s", i, got, want)
		}
	}
	if got := s.text("GET /v1/tasks/"+ids[2]+"/files/copy.txt", ""); got != pipelines {
		t.Errorf("the output is %q", got)
	}
}
