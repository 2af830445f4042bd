package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

// orderedLines is sampledLines that run in input order, since no prompt is long enough for the look-ahead.
func orderedLines(t *testing.T, n int) [][]byte {
	ref := fixture.Of(t, tiny)
	ref.Cases = slices.DeleteFunc(ref.Cases, func(c fixture.Case) bool {
		prompt, err := json.Marshal([]any{c.Prompt, c.Messages})
		fixture.Must(t, err)
		return len(prompt) >= 128
	})
	return sampledLines(ref, n)
}

// inShell runs a script in which `run` is `lockstep run` on the job's model, and $IN and $OUT are its files.
// Temporary files go to the folder that it returns.
func (j *job) inShell(script string) (p *process, temporary string) {
	temporary = j.t.TempDir()
	env := []string{"BINARY=" + binary, "MODEL=" + j.model, "IN=" + j.in, "OUT=" + j.out, "TMPDIR=" + temporary}
	return startProgram(j.t, env, "bash", "-c", `run() { exec "$BINARY" run --model "$MODEL" "$@"; }; `+script), temporary
}

// collect stores streamed lines as the job's output, in input order, once it has checked that there are n and none is repeated.
func (j *job) collect(stream []byte, n int) {
	j.t.Helper()
	ordered := make([][]byte, n)
	for line := range bytes.Lines(stream) {
		number := readResults(j.t, line)[0].Lockstep.Line
		if ordered[number-1] != nil {
			j.t.Fatalf("line %d was streamed twice\n%s", number, stream)
		}
		ordered[number-1] = line
	}
	if missing := slices.IndexFunc(ordered, func(line []byte) bool { return line == nil }); missing >= 0 {
		j.t.Fatalf("line %d was not streamed\n%s", missing+1, stream)
	}
	fixture.Must(j.t, os.WriteFile(j.out, bytes.Join(ordered, nil), 0o600))
}

func expectNoSpool(t *testing.T, temporary string) {
	t.Helper()
	if left, _ := filepath.Glob(temporary + "/*spool*"); len(left) > 0 {
		t.Fatalf("the job left %v", left)
	}
}

func TestPipesGiveWhatFilesDo(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 6)
	twin := newJob(t, fixture.Dir(tiny), lines...)
	twin.start(1).expect(0)
	for name, script := range map[string]string{
		"standard streams":     `gzip <"$IN" | run -i - -o - --nproc-per-node 2 --tensor-parallel-size 1`,
		"process substitution": `run -i <(cat "$IN") -o >(cat)`,
		"named pipes":          `cd "$TMPDIR"; mkfifo a b; (cat "$IN" >a; cat b) & run -i a -o b`,
		"pipe to file":         `(cat "$IN" | run -i /dev/stdin -o "$OUT") && cat "$OUT"`,
	} {
		t.Run(name, func(t *testing.T) {
			j := newJob(t, twin.model, lines...)
			p, temporary := j.inShell(script)
			j.collect(p.expect(0).stdout.Bytes(), len(lines))
			j.equals(twin)
			expectNoSpool(t, temporary)
		})
	}
}

func TestPipesOutlastCrashes(t *testing.T) {
	const line = 5
	j, twin, lines := poisonedJob(t, line)
	p, temporary := j.inShell(`run -i - -o - --nproc-per-node 2 --max-num-seqs 1 --max-restarts 2 < <(cat "$IN"; echo '{"broken')`)

	// The spool's ledger tells when to kill, from where crashOn looks for one.
	var spool struct{ Ledger string }
	waitFor(t, "the spool", func() bool {
		for _, variable := range p.family()[p.rank(0)] {
			if value, ok := strings.CutPrefix(variable, "LOCKSTEP_SPOOL="); ok {
				fixture.Must(t, json.Unmarshal([]byte(value), &spool))
			}
		}
		return spool.Ledger != ""
	})
	fixture.Must(t, os.Mkdir(j.out+".partial", 0o700))
	fixture.Must(t, os.Symlink(spool.Ledger, j.out+".partial/running.log"))
	kills := 0
	j.crashOn(p, line, func() int { kills++; return kills % 2 })
	fixture.Must(t, os.RemoveAll(j.out+".partial"))

	j.collect(p.expect(3).stdout.Bytes(), len(lines)+1)
	j.expectCondemned(twin, line)
	expectNoSpool(t, temporary)
}

// lingeringJob has some short requests, and then one that outlasts any test.
func lingeringJob(t *testing.T) *job {
	model := fixture.Copy(t, tiny, "config.json", map[string]any{"max_position_embeddings": 1 << 17})
	return newJob(t, model, []byte(`{"prompt":"the"}`), []byte(`{"prompt":"a"}`), []byte(`{"prompt":"the","max_tokens":130000,"ignore_eos":true}`))
}

func TestAClosedPipeEndsTheJob(t *testing.T) {
	p, _ := lingeringJob(t).inShell(`cd "$TMPDIR"; mkfifo pipe; exec 3<>pipe >pipe 3<&-; run -i "$IN" -o -`)
	p.expect(1, "the reader of the output closed it")
}

func TestResultsAreStreamedAsTheyFinish(t *testing.T) {
	for signal, code := range map[syscall.Signal]int{syscall.SIGTERM: 75, syscall.SIGKILL: -1} {
		j := lingeringJob(t)
		p, temporary := j.inShell(`run -i - -o - <"$IN" >"$OUT"`)
		waitFor(t, "two results", func() bool {
			data, _ := os.ReadFile(j.out) // the shell may not have made it yet
			return p.ended() || len(readResults(t, data)) == 2
		})
		fixture.Must(t, p.Process.Signal(signal))
		p.expect(code)
		if got := j.results(); len(got) != 2 || len(successes(got)) != 2 {
			t.Fatalf("after %v the stream holds %v", signal, got)
		}
		expectNoSpool(t, temporary)
	}
}

func TestPipesThatCannotWorkAreRefused(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), []byte(`{"prompt":"the"}`))
	for script, says := range map[string]string{
		`true | run -i - -o -`:                               "standard input holds no requests",
		`gzip <"$IN" | head -c 20 | run -i - -o "$OUT"`:      "truncated",
		`run -i "$IN" -o - >>"$IN"`:                          "is the input file",
		`run -i /dev/fd/99 -o "$OUT"`:                        "bad file descriptor",
		`run -i - -o "$OUT" --nnodes 2 --node-rank 0 <"$IN"`: "name files with -i and -o",
	} {
		p, _ := j.inShell(script)
		p.expect(2, says)
	}
}

func TestDryRunNeedsNoWeights(t *testing.T) {
	ref := fixture.Of(t, tiny)
	j := newJob(t, fixture.Copy(t, tiny, "config.json", nil), referenceLines(ref)...)
	weights, _ := filepath.Glob(j.model + "/*.safetensors")
	fixture.Must(t, os.Remove(weights[0]))
	tokens := 0
	for _, c := range ref.Cases {
		tokens += len(c.PromptIDs)
	}
	for script, want := range map[string]struct {
		code int
		says string
	}{
		`run --dry-run -i "$IN"`: {0, fmt.Sprintf("requests: %d good 0 bad\nprompt tokens: %d;", len(ref.Cases), tokens)},
		`(echo '{"prompt":"a","max_tokens":1000000}'; cat "$IN") | run --dry-run -i -`: {3, "line 1: context_length_exceeded"},
		`(cat "$IN"; yes x | head -n 30) | run --dry-run -i - --max-failures 30`:       {0, "and 10 more\n"},
	} {
		p, _ := j.inShell(script)
		if got := strings.ReplaceAll(p.expect(want.code).stdout.String(), ",", ""); !strings.Contains(got, want.says) {
			t.Errorf("%s printed %q, want %q in it", script, got, want.says)
		}
	}
}

func TestEachSharedPrefixIsComputedOnce(t *testing.T) {
	const prefixes, sharers, length = 24, 3, 128
	rng := rand.New(rand.NewPCG(1, 2))
	var lines [][]byte
	for range prefixes {
		prefix := rng.Perm(length)
		for last := range sharers {
			line, err := json.Marshal(map[string]any{"prompt": append(prefix[:length:length], last), "max_tokens": 1})
			fixture.Must(t, err)
			lines = append(lines, line)
		}
	}
	rng.Shuffle(len(lines), func(i, j int) { lines[i], lines[j] = lines[j], lines[i] })
	p := newJob(t, fixture.Dir(tiny), lines...).start(1, "--kv-cache-memory-bytes=256KiB", "--max-num-seqs=1", "--log-level=debug").expect(0)
	if pool := regexp.MustCompile(`kv_tokens=(\d+)`).FindStringSubmatch(p.log()); pool == nil {
		t.Fatalf("the log lacks the size of the cache\n%s", p.log())
	} else if room, _ := strconv.Atoi(pool[1]); room > prefixes*length/2 {
		t.Fatalf("a cache of %d tokens would hold most prefixes in any order", room)
	}
	p.expect(0, fmt.Sprintf("cached_tokens=%d ", prefixes*(sharers-1)*length))
}

func TestAResumeKeepsTheDateThatTheTemplatePrints(t *testing.T) {
	const day = "2001-02-03"
	model := fixture.Copy(t, tiny, "generation_config.json", nil)
	template := `{{ strftime_now("%Y-%m-%d") if given is not defined else given }}`
	fixture.Must(t, os.WriteFile(filepath.Join(model, "chat_template.jinja"), []byte(template), 0o600))
	line := func(id, kwargs string) []byte {
		return fmt.Appendf(nil, `{"custom_id":%q,"messages":[{"role":"user","content":""}],"chat_template_kwargs":%s,`+
			`"max_tokens":1,"temperature":0,"return_token_ids":true}`, id, kwargs)
	}
	first := line("given", `{"given":"`+day+`"}`)
	j := newJob(t, model, first)
	j.start(1).expect(0)
	stored, err := os.ReadFile(j.out)
	fixture.Must(t, err)
	fixture.Must(t, os.WriteFile(j.out, regexp.MustCompile(`date=[-\d]+`).ReplaceAll(stored, []byte("date="+day)), 0o600))

	j.write(first, line("printed", "null"))
	j.start(2).expect(0, "kept=1")
	stored, err = os.ReadFile(j.out)
	fixture.Must(t, err)
	prompts := regexp.MustCompile(`"prompt_token_ids":\[.*?\]`).FindAll(stored, -1)
	if len(prompts) != 2 || !bytes.Equal(prompts[0], prompts[1]) || bytes.Count(stored, []byte("date="+day)) != 2 {
		t.Fatalf("both answers should be of %s:\n%s", day, stored)
	}
}
