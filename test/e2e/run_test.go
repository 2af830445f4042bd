package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

const tiny = "llama-bf16"

func TestMatchesTransformers(t *testing.T) {
	for i, model := range fixture.Models {
		ref := fixture.Of(t, model)
		j := newJob(t, fixture.Dir(model), referenceLines(ref)...)
		j.start(2+i, "--dtype", "float32").expect(0, fmt.Sprintf("%d of %[1]d requests succeeded", len(ref.Cases)))
		_, err := ref.MatchFloat32(j.answers())
		fixture.Must(t, err)
	}
}

func TestBadLinesCostOnlyThemselves(t *testing.T) {
	good := func(id string) []byte { return fixture.Line(id, map[string]any{"prompt": "the"}) }
	lines := [][]byte{
		good("a"), []byte(`{"custom_id": "b", `), good("a"),
		fixture.Line("d", map[string]any{"prompt": make([]int, 600)}),
		fixture.Line("e", map[string]any{"prompt": "the", "suffix": "end"}), good("f"),
	}
	j := newJob(t, fixture.Dir(tiny), lines...)
	j.start(2).expect(3, "4 failed")
	var codes []string
	for i, r := range j.results() {
		if r.Error != nil {
			codes = append(codes, r.Error.Code)
			if !strings.Contains(r.Error.Message, fmt.Sprintf("line %d:", i+1)) {
				t.Errorf("%q does not name line %d", r.Error.Message, i+1)
			}
		}
	}
	if want := []string{"invalid_json", "duplicate_custom_id", "context_length_exceeded", "unsupported_parameter"}; !slices.Equal(codes, want) {
		t.Fatalf("got %v, want %v", codes, want)
	}
	for allowance, code := range map[string]int{"3": 3, "4": 0, "66%": 3, "67%": 0} {
		j.start(1, "--max_failures", allowance).expect(code)
	}

	j.write(lines[0], good("b"), good("c"), good("d"), good("e"), lines[5], good("added"))
	j.start(3).expect(0, "requests=5 kept=2", "7 of 7")
}

func TestResumeNeverMixesAnswers(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 4)
	j := newJob(t, fixture.Dir(tiny), lines...)
	j.start(1).expect(0, "model loaded")
	before, err := os.ReadFile(j.out)
	fixture.Must(t, err)

	j.model = fixture.Copy(t, tiny, "config.json", nil)
	if log := j.start(2, "--threads=3", "--max-num-seqs=2").expect(0, "4 kept").log(); strings.Contains(log, "model loaded") {
		t.Errorf("weights were loaded with nothing to do\n%s", log)
	}
	j.start(2, "--seed=1").expect(2, "seed", "--overwrite")
	j.start(1, "--dtype=float32").expect(2, "dtype", "--overwrite")
	j.start(1, "--cpu-kernels=reference").expect(2, "cpu-kernels")
	j.start(1, "--max-model-len=400").expect(2, "max-model-len")
	for setting, dir := range map[string]string{
		"config":            fixture.Copy(t, tiny, "config.json", map[string]any{"rope_theta": 77}),
		"generation-config": fixture.Copy(t, tiny, "generation_config.json", map[string]any{"top_k": 3}),
		"tokenizer":         fixture.Copy(t, tiny, "tokenizer_config.json", map[string]any{"chat_template": "x"}),
		"weights":           withOneBitFlipped(t),
	} {
		j.model = dir
		j.start(1).expect(2, setting, "--overwrite")
	}
	j.model = fixture.Dir(tiny)
	start(t, nil, "run", "--model", j.model, "-i", j.in, "-o", j.in, "--overwrite").expect(2, "input")
	j.write(fixture.Line("r0", map[string]any{"prompt": "edited"}), lines[1], lines[2])
	j.start(1).expect(2, `"r0"`, "--redo-changed")
	if after, _ := os.ReadFile(j.out); !bytes.Equal(after, before) {
		t.Fatal("a refused run changed the output")
	}

	j.start(1, "--redo-changed").expect(0, "requests=1 kept=2")
	j.start(1, "--overwrite", "--seed=1").expect(0, "requests=3 kept=0")
}

func TestCutAnswersAreCounted(t *testing.T) {
	cut := map[string]any{"prompt": "the", "max_tokens": 2, "ignore_eos": true}
	stopped := map[string]any{"prompt": "the", "logit_bias": map[string]int{"7": 100}, "stop_token_ids": []int{7}}
	j := newJob(t, fixture.Dir(tiny), fixture.Line("a", cut), fixture.Line("b", stopped), fixture.Line("c", cut))
	summary := filepath.Join(t.TempDir(), "summary.json")
	for _, want := range []string{`{"length":2,"stop":1}`, ""} { // the second run keeps all, and answers none
		log := j.start(2, "--tensor-parallel-size=1", "--summary", summary).expect(0, "finish reasons: 1 stop, 2 length").log()
		if lines := slices.Collect(strings.Lines(log)); !strings.Contains(lines[len(lines)-1], "2 of 3 answers were cut short") {
			t.Errorf("the last line does not count the cut answers\n%s", log)
		}
		report, err := os.ReadFile(summary)
		fixture.Must(t, err)
		if got := gjson.GetBytes(report, "finish_reasons|@ugly").Raw; got != want {
			t.Errorf("the report has the finish reasons %s, want %s", got, want)
		}
	}
}

// answering is a handler that gives the same item for every line.
func answering(item string) string {
	return `echo '{"type":"ready"}' >&4; while read -r _ <&3; do echo '{"type":"done","items":[` + item + `]}' >&4; done`
}

func TestNullOutputsAreCounted(t *testing.T) {
	handlerJob(t, "{}", "{}").handle(answering("{}")).expect(0, "complete, but 2 of 2 outputs are null")
}

func TestHandlerThatOnlyFailsIsStopped(t *testing.T) {
	failing := answering(`{"error":"no such weights"}`)
	j := handlerJob(t, slices.Repeat([]string{"{}"}, 1000)...)
	j.handle(failing, "--handler-version=1").expect(1, "succeeded on none", "no such weights", "--max-failures", "resumes").expectStarts(1)
	j.handle(failing, "--handler-version=1", "--max-failures=100%").expect(0, "1,000 failed")

	// One stored success shows that the handler can work.
	j.write([]byte("{}"))
	j.handle(answering(`{"output":1}`), "--handler-version=1").expect(0)
	j.write(slices.Repeat([][]byte{[]byte("{}")}, 300)...)
	j.handle(failing, "--handler-version=1").expect(3, "299 failed")
}

func TestResultDamagedDuringARunIsAnsweredAgain(t *testing.T) {
	j := handlerJob(t, `{"n":1}`, `{"n":2}`)
	// Once the first result is stored, and before it gives the second, the handler zeroes 16 bytes of it.
	damage := fmt.Sprintf(`f='%s.partial/000001.jsonl'; until [ -s "$f" ]; do sleep 0.01; done; dd if=/dev/zero of="$f" bs=1 seek=130 count=16 conv=notrunc`, j.out)
	command := `echo '{"type":"ready"}' >&4; while read -r batch <&3; do case $batch in *'"n":2'*) ` + damage + `;; esac; ` +
		`echo '{"type":"done","items":[{"output":"a text of more than sixteen bytes"}]}' >&4; done`
	j.handle(command).expect(0, "input line 1 was altered", "requests=1 kept=1")
	j.expectBodies(strings.Repeat(`"a text of more than sixteen bytes"`, 2))
}

func TestMessagesCannotDriveATerminal(t *testing.T) {
	const attack = "\u009b2J\x1b[2J"
	j := newJob(t, fixture.Dir(tiny), fixture.Line("a", map[string]any{"prompt": "the", "max_tokens": "\u009b2J"}))
	for _, p := range []*process{
		j.start(1, "--dry-run").expect(3), j.start(1).expect(3),
		j.start(1, "-i", attack).expect(2), j.start(1, "-i", attack, "--log-format=json").expect(2), j.start(1, "--"+attack).expect(2),
	} {
		if text := p.stdout.String() + p.log(); strings.ContainsAny(text, "\u009b\x1b") || !strings.Contains(text, `u009b2J`) {
			t.Errorf("%q printed %q", p.Args[1:], text)
		}
	}
}

func withOneBitFlipped(t *testing.T) string {
	dir := fixture.Copy(t, tiny, "config.json", nil)
	path := filepath.Join(dir, "model.safetensors")
	data, err := os.ReadFile(path)
	fixture.Must(t, err)
	data[len(data)/2] ^= 1
	fixture.Must(t, os.WriteFile(path, data, 0o600))
	return dir
}

func TestAModelThatCannotRunLeavesTheOutputAlone(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 2)...)
	j.start(1).expect(0)
	for _, size := range []string{"1", "2"} {
		j.start(2, "--overwrite", "--kv-cache-memory-bytes=1000TB", "--tensor-parallel-size", size).expect(1, "--kv-cache-memory-bytes").expectStarts(1)
	}
	for phrase, dir := range map[string]string{
		"model.layers.2.": fixture.Copy(t, tiny, "config.json", map[string]any{"num_hidden_layers": 99}),
		"Unheard":         fixture.Copy(t, tiny, "tokenizer.json", map[string]any{"normalizer": map[string]any{"type": "Unheard"}}),
		"does not exist":  "./absent",
	} {
		j.model = dir
		j.start(2, "--overwrite").expect(2, phrase)
	}
	if len(j.answers()) != 2 {
		t.Fatal("results were lost")
	}
}

func TestBadUsage(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
	for phrase, flags := range map[string][]string{
		"--threads":              {"--threads=0"},
		"--device":               {"--device=tpu"},
		"built without CUDA":     {"--device=cuda"},
		"--dtype":                {"--dtype=int8"},
		"--max-failures":         {"--max-failures=many"},
		"--tensor-parallel-size": {"--tensor-parallel-size=3"},
		"--model is required":    {"--model="},
		"no revision":            {"--revision=v2"},
		"--unheard":              {"--unheard"},
		"attention heads":        {"--nproc-per-node=10", "--tensor-parallel-size=10"},
		"context of 512":         {"--max-model-len=513"},
		"absent.jsonl":           {"-i", "absent.jsonl"},
	} {
		j.start(2, flags...).expect(2, phrase)
	}
	if left, _ := filepath.Glob(j.out + "*"); len(left) > 0 {
		t.Errorf("refused runs left %v", left)
	}
}

func TestJSONLogs(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 1)...)
	for line := range strings.Lines(j.start(2, "--log-format=json").expect(0, "succeeded").log()) {
		if !json.Valid([]byte(line)) {
			t.Errorf("not JSON: %s", line)
		}
	}
}

func TestLaunch(t *testing.T) {
	p := start(t, nil, "launch", "--nproc_per_node=3", "sh", "-c", `echo "$RANK/$WORLD_SIZE $0"`, "--flag").expect(0)
	if got := slices.Sorted(strings.Lines(p.stdout.String())); !slices.Equal(got, []string{"0/3 --flag\n", "1/3 --flag\n", "2/3 --flag\n"}) {
		t.Errorf("got %q", got)
	}
	start(t, nil, "launch", "--nproc-per-node=2", "sh", "-c", `[ $RANK = 1 ] && exit 7; sleep 1000`).expect(7, "rank 1")

	lines := sampledLines(fixture.Of(t, tiny), 5)
	plain, launched := newJob(t, fixture.Dir(tiny), lines...), newJob(t, fixture.Dir(tiny), lines...)
	plain.start(1).expect(0)
	start(t, nil, "launch", "--nproc-per-node=3", binary, "run", "--model", launched.model, "-i", launched.in, "-o", launched.out).expect(0, "ranks=3")
	launched.equals(plain)
}

func TestDoctor(t *testing.T) {
	p := start(t, nil, "doctor", "--nproc-per-node=2").expect(0)
	if !regexp.MustCompile(`(?s)rank 0\n.*cpu/.*rank 1\n.*all-reduce.*ready to run on 2 ranks`).Match(p.stdout.Bytes()) {
		t.Errorf("got %s", &p.stdout)
	}
}

func TestBenchCollective(t *testing.T) {
	p := start(t, nil, "bench", "collective", "--op", "allreduce", "--iters", "2").expect(0)
	if !regexp.MustCompile(`^allreduce 4096 [\d.]+\n(allreduce \d+ [\d.]+\n)*allreduce 16777216 [\d.]+\n$`).Match(p.stdout.Bytes()) {
		t.Errorf("got %s", &p.stdout)
	}
	start(t, nil, "bench", "collective", "--op", "scan").expect(2, "scan")
}
