//go:build real

package e2e

import (
	"os/exec"
	"path/filepath"
	"testing"

	"lockstep/test/fixture"
)

func TestRealGPT2(t *testing.T) {
	const model = "openai-community/gpt2"
	path := filepath.Join(t.TempDir(), "reference.json")
	if out, err := exec.Command(need(t, "LOCKSTEP_TEST_PYTHON"), "../../scripts/reference/real.py", model, path, "--quick").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	ref := fixture.Read(t, path)
	run := func(ranks int, dtype string) *job {
		j := newJob(t, model, referenceLines(ref)...)
		j.start(ranks, "--dtype", dtype).expect(0)
		accuracy, err := ref.MatchFloat32(j.answers()) // the weights are float32
		fixture.Must(t, err)
		t.Logf("%s on %d ranks: %+v", dtype, ranks, accuracy)
		return j
	}
	run(2, "float32")
	run(3, "auto").equals(run(1, "auto"))
}
