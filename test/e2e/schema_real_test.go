//go:build real

package e2e

import (
	"bytes"
	"os"
	"os/exec"
	"testing"

	"lockstep/test/fixture"
)

func TestRealAnswersFollowPydanticSchemas(t *testing.T) {
	script := func(action string, input []byte) []byte {
		cmd := exec.Command(need(t, "LOCKSTEP_TEST_PYTHON"), "../../scripts/reference/schema_requests.py", action)
		var problems bytes.Buffer
		cmd.Stdin, cmd.Stderr = bytes.NewReader(input), &problems
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%s: %v\n%s%s", action, err, out, &problems)
		}
		return bytes.TrimSpace(out)
	}
	j := newJob(t, need(t, "LOCKSTEP_TEST_MODEL"), script("write", nil))
	j.start(2).expect(0, "500 of 500")
	results, err := os.ReadFile(j.out)
	fixture.Must(t, err)
	verdict := script("judge", results)
	if t.Logf("%s", verdict); !bytes.HasPrefix(verdict, []byte("500 answers")) {
		t.Fatal("some answers were not judged")
	}
}
