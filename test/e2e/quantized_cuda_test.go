//go:build cuda

package e2e

import (
	"strings"
	"testing"
)

func TestCUDAQuantizedCheckpointMatchesTransformers(t *testing.T) {
	j, reference := scoringJob(t, quantized(t, "awq"))
	if log := j.onGPUs(2, "--dtype=float32").expect(0, "awq (int4)").log(); strings.Contains(log, "cpu/") {
		t.Errorf("it ran on the CPU\n%s", log)
	}
	if worst := j.worstLogprob(reference); worst > 1e-4 {
		t.Errorf("a logprob is %.2g from Transformers'", worst)
	}
}
