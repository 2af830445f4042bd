//go:build real

package e2e

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

func reference(t *testing.T, script string, args ...string) []byte {
	t.Helper()
	cmd := exec.Command(need(t, "LOCKSTEP_TEST_PYTHON"), append([]string{"../../scripts/reference/" + script}, args...)...)
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%v\n%s", err, &stderr)
	}
	return out
}

func TestRealTablesComeBackWhole(t *testing.T) {
	dir, rng := t.TempDir(), rand.New(rand.NewPCG(1, 1))
	reference(t, "parquet_types.py", "write", dir)
	j := newTableJob(t, fixture.Dir(tiny), "", "{{ text }}")
	for _, writer := range []string{"pyarrow", "polars", "duckdb"} {
		j.in = filepath.Join(dir, writer+".parquet")
		for name, flags := range map[string][]string{"": nil, "-shard": {"--shard", "0/2"}} {
			j.out = filepath.Join(dir, writer+name+".out.parquet")
			j.run(flags...).expect(0)
		}
	}

	j.in, j.out = filepath.Join(dir, "pyarrow.parquet"), filepath.Join(dir, "killed.out.parquet")
	answers := &job{t: t, out: j.out + ".lockstep/answers.jsonl"}
	for kill := range 20 {
		stored, p := len(answers.partial()), j.run("--max-num-seqs", "1")
		if kill%2 == 0 {
			waitFor(t, "a result", func() bool { return p.ended() || len(answers.partial()) > stored })
		}
		time.Sleep(time.Duration(rng.IntN(60)) * time.Millisecond)
		_ = p.Process.Kill() // it may have finished
		waitFor(t, "the job to end", func() bool { return p.ended() && len(p.family()) == 0 })
	}
	j.run().expect(0)
	reference(t, "parquet_types.py", "check", dir)
}

func TestRealLabelsAreTransformers(t *testing.T) {
	texts, labels := []string{"I loved it.", "Das war schlecht, wirklich sehr schlecht.", strings.Repeat("So so. ", 30)}, []string{"good", "good enough", "bad", "très mal"}
	// gpt2 has no chat template.
	for _, model := range []string{need(t, "LOCKSTEP_TEST_MODEL"), "openai-community/gpt2"} {
		j := newTableJob(t, model, "text\n\""+strings.Join(texts, "\"\n\"")+"\"\n", "{{ text }} Verdict:")
		j.run("--labels", strings.Join(labels, ","), "--dtype", "float32", "--nproc-per-node", "2").expect(0)
		want := gjson.ParseBytes(reference(t, "labels.py", model, strings.Join(labels, ","), strings.Join(texts, " Verdict:|")+" Verdict:"))
		worst := 0.0
		for i, row := range j.rows() {
			for n, label := range labels {
				worst = max(worst, math.Abs(math.Log(row["p_"+label].(float64)/want.Get(fmt.Sprint(i, ".", n)).Num)))
			}
		}
		if t.Logf("%s: the logs of the probabilities differ by at most %.1g", filepath.Base(model), worst); !(worst < 1e-3) || len(j.rows()) != len(texts) {
			t.Errorf("%s: got %v, want %s", model, j.rows(), want)
		}
	}
}
