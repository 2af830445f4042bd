//go:build real

package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"lockstep/test/fixture"
)

func need(t *testing.T, name string) string {
	value := os.Getenv(name)
	if value == "" {
		t.Fatalf("%s is not set; run scripts/test-real", name)
	}
	return value
}

// The README's first command, into an empty cache, and then again with no network.
func TestRealFirstCommand(t *testing.T) {
	j := newJob(t, "HuggingFaceTB/SmolLM2-135M-Instruct")
	cache := "HF_HUB_CACHE=" + t.TempDir()
	args := []string{"run", "--model", j.model, "--nproc-per-node", "2", "-i", "../../examples/chat.jsonl", "-o", j.out}
	start(t, []string{cache, "HF_HUB_OFFLINE=1"}, args...).expect(1, "HF_HUB_OFFLINE")
	start(t, []string{cache}, args...).expect(0)
	if text := j.answers()["capital"].Text; !strings.Contains(text, "Paris") {
		t.Errorf("the capital of France: %q", text)
	}
	start(t, []string{cache, "HF_HUB_OFFLINE=1"}, append(args, "--overwrite")...).expect(0, "model loaded")
}

func TestRealModel(t *testing.T) {
	model, path := need(t, "LOCKSTEP_TEST_MODEL"), filepath.Join(t.TempDir(), "reference.json")
	if out, err := exec.Command(need(t, "LOCKSTEP_TEST_PYTHON"), "../../scripts/reference/real.py", model, path).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	ref := fixture.Read(t, path)

	for dtype, match := range map[string]func(map[string]fixture.Answer) (fixture.Accuracy, error){"float32": ref.MatchFloat32, "auto": ref.MatchBF16} {
		t.Run("matches Transformers in "+dtype, func(t *testing.T) {
			j := newJob(t, model, referenceLines(ref)...)
			j.start(2, "--dtype", dtype).expect(0, "50 of 50")
			accuracy, err := match(j.answers())
			fixture.Must(t, err)
			t.Logf("%+v; Transformers' bfloat16: %+v", accuracy, ref.BF16Error)
		})
	}

	var short fixture.Reference
	for _, c := range ref.Cases {
		if len(c.PromptIDs) < 70 {
			short.Cases = append(short.Cases, c)
		}
	}
	t.Run("same at any split", func(t *testing.T) {
		lines := append(sampledLines(short, 12), referenceLines(short)[:6]...)
		for i := range 3 { // these start small and outgrow a small cache together
			lines = append(lines, fixture.Line(fmt.Sprint("long", i), map[string]any{"prompt": "Once", "max_tokens": 100, "ignore_eos": true, "logprobs": 1}))
		}
		first := newJob(t, model, lines...)
		first.start(1).expect(0)
		for ranks, flag := range map[int]string{1: "--max-num-seqs=1", 2: "--kv-cache-memory-bytes=3MB", 3: "--max-num-batched-tokens=19", 4: "--threads=2"} {
			j := newJob(t, model, lines...)
			log := j.start(ranks, flag, "--log-level=debug").expect(0, "preemptions=").log()
			if j.equals(first); ranks == 2 && strings.Contains(log, "preemptions=0") {
				t.Errorf("nothing was preempted\n%s", log)
			}
		}
	})

	t.Run("survives kills", func(t *testing.T) {
		lines := sampledLines(short, 5000)
		killRepeatedly(openEnded{newJob(t, model, lines...), lines}, 300*time.Millisecond, "--max-num-seqs=2")
	})

	t.Run("each rank holds its shard", func(t *testing.T) {
		const ranks = 3
		weights, err := os.Stat(filepath.Join(model, "model.safetensors"))
		fixture.Must(t, err)
		j := newJob(t, model, sampledLines(short, 500)...)
		p := j.start(ranks, "--max-num-seqs=2")
		j.awaitResults(p, 1)
		for r := range ranks {
			status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.rank(r)))
			fixture.Must(t, err)
			peak, err := strconv.ParseInt(string(regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status)[1]), 10, 64)
			fixture.Must(t, err)
			peak -= sharedProgramKB(t, p.rank(r))
			if limit := weights.Size()/ranks*115/100 + 100e6; peak<<10 > limit {
				t.Errorf("rank %d reached %d bytes, past %d", r, peak<<10, limit)
			}
			t.Logf("rank %d: peak resident set %d MB, beside the program", r, peak<<10/1e6)
		}
		fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
		p.expect(75)
	})
}

// sharedProgramKB is how much of the executable's read-only parts a process has mapped in. All ranks share those pages.
func sharedProgramKB(t *testing.T, pid int) (kb int64) {
	program, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", pid))
	fixture.Must(t, err)
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps", pid))
	fixture.Must(t, err)
	for _, match := range regexp.MustCompile(`(?s) r-.p [^\n]* `+regexp.QuoteMeta(program)+`\n.*?\nRss: *(\d+) kB`).FindAllSubmatch(maps, -1) {
		n, err := strconv.ParseInt(string(match[1]), 10, 64)
		fixture.Must(t, err)
		kb += n
	}
	return kb
}
