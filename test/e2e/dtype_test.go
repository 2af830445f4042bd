package e2e

import (
	"testing"

	"lockstep/test/fixture"
)

func TestEqualDTypesResumeOneJob(t *testing.T) {
	for _, c := range []struct{ model, first, same string }{
		{"llama-bf16", "auto", "bfloat16"},
		{"llama-f16", "float16", "half"},
		{"llama-f16", "float", "float32"},
	} {
		j := newJob(t, fixture.Dir(c.model), sampledLines(fixture.Of(t, c.model), 2)...)
		j.start(1, "--dtype", c.first).expect(0, "2 of 2")
		j.start(1, "--dtype", c.same).expect(0, "2 kept")
	}
	j := newJob(t, fixture.Dir("llama-bf16"), sampledLines(fixture.Of(t, "llama-bf16"), 2)...)
	j.start(1, "--dtype=half").expect(2, "--dtype float16", "bfloat16")
}
