package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

// unseededLines is completions, in full and bare, that only their custom_id or line number seeds.
func unseededLines(n int) (lines [][]byte) {
	for i := range n {
		body := map[string]any{"prompt": "Once upon", "max_tokens": 8 + i%9, "n": 1 + i%2, "ignore_eos": true}
		if lines = append(lines, fixture.Line(fmt.Sprint("é<", i), body)); i%5 == 0 {
			lines = append(lines, []byte(`{"prompt":["a","b"],"max_tokens":9}`))
		}
	}
	return lines
}

func TestServeAnswersAsRunDoesThroughKills(t *testing.T) {
	run := newJob(t, fixture.Dir(tiny), unseededLines(100)...)
	run.start(1, "--seed=5").expect(0)

	state := t.TempDir()
	flags := []string{"--model", run.model, "--seed=5", "--max-num-seqs=2", "--lease-timeout=1h", "--state", state}
	s := startServer(t, flags...)
	batch := s.createBatch(run.in, "/v1/completions")
	for _, done := range []int64{0, 1, 60} {
		s.await("the batch to get on", func() bool { return s.call(batch, "").Get("request_counts.completed").Int() >= done })
		fixture.Must(t, s.Process.Kill())
		if log := s.expect(-1).log(); strings.Contains(log, "leaving with results") {
			t.Errorf("the local worker outlived its server, trying to report\n%s", log)
		}
		s = startServer(t, flags...)
	}
	sameChoices(t, s.batchOutput(batch), run)
	s.ready()
	if left, err := os.ReadDir(filepath.Join(state, "scratch")); len(left) != 1 {
		t.Errorf("the scratch folders are %v (%v), want only the live worker's", left, err)
	}
}

// sampledBody lacks its closing brace.
const sampledBody = `{"prompt":"Once","max_tokens":60,"ignore_eos":true,"temperature":2,"top_k":0,"top_p":1`

func (s *service) say(more string) string {
	s.t.Helper()
	return s.call("POST /v1/completions", sampledBody+more).Get("choices.0.text").Str
}

// expectSameStream returns the text for the seed 1, which must be the same whether or not it is streamed.
func (s *service) expectSameStream() string {
	s.t.Helper()
	var streamed strings.Builder
	events, ended := strings.CutSuffix(s.text("POST /v1/completions", sampledBody+`,"seed":1,"stream":true}`), "data: [DONE]\n\n")
	for event := range strings.SplitSeq(events, "\n\n") {
		streamed.WriteString(gjson.Get(strings.TrimPrefix(event, "data: "), "choices.0.text").Str)
	}
	whole := s.say(`,"seed":1}`)
	if !ended || streamed.String() != whole {
		s.t.Errorf("the stream gave %q, want %q", events, whole)
	}
	return whole
}

func TestServeInteractively(t *testing.T) {
	s := startServer(t, "--model", fixture.Dir(tiny), "--served-model-name=tiny", "--nproc-per-node=2", "--dtype=float32", "--lease-timeout=1h")
	ref := fixture.Of(t, tiny)
	answers := map[string]fixture.Answer{}
	for _, c := range ref.Cases { // the first waits for the worker
		line := gjson.ParseBytes(fixture.Line("", c.Body(map[string]any{"model": "tiny"})))
		answers[c.Name] = fixture.ReadAnswer(t, []byte(s.text("POST "+line.Get("url").Str, line.Get("body").Raw)))
	}
	_, err := ref.MatchFloat32(answers)
	fixture.Must(t, err)

	if first, second := s.say("}"), s.say("}"); first == second {
		t.Errorf("two requests without a seed both gave %q", first)
	}
	whole := s.expectSameStream()
	if status, answer := s.try("POST /v1/completions", sampledBody+`,"tools":[1],"stream":true}`); status != 400 || gjson.Get(answer, "error.param").Str != "tools" {
		t.Errorf("an unsupported parameter: %d %s", status, answer)
	}

	// The local worker is started again when it is killed, and not when it is drained.
	for pid, env := range s.ready().family() {
		if pid != s.Process.Pid && slices.Contains(env, "LOCKSTEP_API_KEY="+serverKey) {
			t.Error("the local worker was given the API key")
		}
		if args, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.Contains(string(args), "\x00worker\x00") {
			_ = syscall.Kill(pid, syscall.SIGKILL) // a rank may have followed its launcher already
		}
	}
	if again := s.say(`,"seed":1}`); again != whole || !strings.Contains(s.log(), "restarting it") {
		t.Errorf("after a kill: %q, want %q\n%s", again, whole, s.log())
	}
	s.output(0, "worker", "drain", "--all")
	s.await("the worker to leave", func() bool { return strings.Contains(s.log(), "the local worker has left") })
	if status, answer := s.try("POST /v1/completions", sampledBody+"}"); status != 503 || gjson.Get(answer, "error.code").Str != "no_worker" {
		t.Errorf("with no worker: %d %s", status, answer)
	}
	fixture.Must(t, s.Process.Signal(syscall.SIGINT))
	if log := s.expect(0).log(); strings.Contains(log, serverToken) || strings.Contains(log, serverKey) {
		t.Errorf("a secret is in the log\n%s", log)
	}
}

func TestServeTaskCommands(t *testing.T) {
	model, dir := fixture.Dir(tiny), t.TempDir()
	pipelines, params := filepath.Join(dir, "twice.yaml"), filepath.Join(dir, "params.jsonl")
	fixture.Must(t, os.WriteFile(pipelines, fmt.Appendf(nil, `stages:
  - {name: first, model: %q, url: /v1/completions, body: {prompt: {$from: params.prompt}, max_tokens: {$from: params.n}, ignore_eos: true}}
  - {name: second, model: %[1]q, url: /v1/completions, body: {prompt: [1], max_tokens: {$from: first.usage.completion_tokens}, ignore_eos: true}}
`, model), 0o600))
	fixture.Must(t, os.WriteFile(params, []byte("\ufeff"+`{"prompt":"a","n":3}`+"\r\n"+`{"prompt":"b","n":-1}`+"\r\n"), 0o600))
	s := startServer(t, "--no-worker", "--model", model, "--pipeline", pipelines, "--lease-timeout=1h")
	shows := func(output string, patterns ...string) {
		t.Helper()
		for _, pattern := range patterns {
			if !regexp.MustCompile(`(?m)` + strings.ReplaceAll(pattern, " ", " +")).MatchString(output) {
				t.Fatalf("%q is not in\n%s", pattern, output)
			}
		}
	}

	for range 2 {
		submit := s.command("task", "submit", "--pipeline=twice", "-i", params, "--key=k\n\x1b[2J").expect(0, "no worker has this runner")
		shows(submit.stdout.String(), `\A1\n2\n\z`)
	}
	shows(s.output(0, "task", "submit", "--pipeline=twice", "--json", `{"prompt":"c","n":5}`), `^{"id":3}$`)
	s.command("task", "submit", "--pipeline=twice").expect(1, "params.prompt")
	s.command("task", "submit", "--pipeline=twice", "prompt=c").expect(2, "JSON object")
	s.command("task", "result", "1").expect(3, "--wait")
	shows(s.output(1, "task", "cancel", "9", "3"), `^3 twice cancelled`)
	shows(s.output(0, "status"), `^twice/first model:\S+ 0 0 2 0 0$`, `^twice/second model:\S+ 0 2 0 0 0$`, "no workers")

	worker := s.worker("--name=spare", "--dtype=float32") // the server tells it what to load
	shows(s.output(3, "task", "get", "--wait", "1", "2"), `^1 second \S+ succeeded 1 spare`, `^2 first \S+ failed .*max_tokens`, `^2 second \S+ skipped`)
	s.output(0, "task", "resume", "3")
	if got := gjson.Get(s.output(0, "task", "result", "--wait", "3", "1"), "..#.usage.completion_tokens").Raw; got != "[5,3]" {
		t.Errorf("the second stages gave %s tokens", got)
	}
	shows(s.output(0, "task", "list", "--status=failed"), `\AID .*\n2 twice failed .* "k\\n\\x1b\[2J/2" .*\n\z`)
	shows(s.output(0, "status"), "nothing is queued", `^spare idle \S+ 1 \S+ ago 0/\d+ \S+ \d+% `)
	shows(s.output(0, "status", "--json"), `"id":"spare".*"lag_ns":\d+,"cpu_percent":.*"resident_bytes":\d+,"gpu_percent":.*"seen":"`)

	start(t, []string{"LOCKSTEP_TOKEN=" + serverKey}, "status", "--server", s.url).expect(1, "token")
	s.output(0, "worker", "stop", "spare")
	worker.expect(0)
}

func TestServeRefusesToStart(t *testing.T) {
	keys := filepath.Join(t.TempDir(), "keys")
	fixture.Must(t, os.WriteFile(keys, []byte("\ufeff# for the lab\r\n\r\nfrom-a-file\r\n"), 0o600))
	s := startServer(t, "--api-key-file", keys).ready()
	for key, want := range map[string]int{"from-a-file": 200, serverKey: 200, "# for the lab": 401} {
		s.key = key
		if status, _ := s.try("GET /v1/models", ""); status != want {
			t.Errorf("the key %q got %d, want %d", key, status, want)
		}
	}
	for _, c := range []struct {
		flag, phrase string
		code         int
	}{
		{"--listen=:0", "--allow-plain-http", 2},
		{"--api-key=" + serverToken, "equals the token", 2},
		{"--api-key-file=/dev/null", "holds no key", 2},
		{"--threads=2", "is for the local worker", 2},
		{"--pipeline=" + keys, keys, 2},
		{"--state=" + s.state, s.state, 1},
		{"--listen=" + strings.TrimPrefix(s.url, "http://"), "another --listen", 1},
	} {
		start(t, serverEnv, serveArgs(t.TempDir(), c.flag)...).expect(c.code, c.phrase)
	}
	broken := startServer(t, "--model", t.TempDir())
	waitFor(t, "the server to give up", broken.ended)
	if broken.ProcessState.Success() || !strings.Contains(broken.log(), "the local worker could not start") {
		t.Errorf("a folder with no model: %v\n%s", broken.ProcessState, broken.log())
	}
}
