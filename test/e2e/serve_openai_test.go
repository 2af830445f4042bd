//go:build real || services

package e2e

import (
	"os"
	"path/filepath"
	"testing"

	"lockstep/test/fixture"
)

// useOpenAIClient has the official Python client use a server, whose batch must have the choices of a run.
func useOpenAIClient(t *testing.T, model string, flags ...string) {
	python := os.Getenv("LOCKSTEP_TEST_PYTHON")
	if python == "" {
		t.Fatal("LOCKSTEP_TEST_PYTHON is not set; run scripts/test-real or scripts/test-services")
	}
	chats, err := os.ReadFile("../../examples/chat.jsonl")
	fixture.Must(t, err)
	unseeded := fixture.Line("unseeded", map[string]any{"messages": []any{map[string]string{"role": "user", "content": "Name a colour."}}, "max_tokens": 16, "n": 2})
	run := newJob(t, model, append(chats, unseeded...))
	run.start(1).expect(0)

	s := startServer(t, append(flags, "--model", model, "--model=unserved", "--lease-timeout=1h")...).ready()
	out := filepath.Join(t.TempDir(), "out.jsonl")
	startProgram(t, []string{"OPENAI_API_KEY=" + serverKey, "no_proxy=*", "NO_PROXY=*"}, python, "testdata/openai_client.py", s.url, run.in, out).expect(0)
	output, err := os.ReadFile(out)
	fixture.Must(t, err)
	sameChoices(t, output, run)
}
