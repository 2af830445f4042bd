//go:build services

package e2e

import (
	"os"
	"testing"

	"lockstep/test/fixture"
	"lockstep/test/fixture/services"
)

func TestServicesOpenAIClient(t *testing.T) {
	state := t.TempDir()
	useOpenAIClient(t, fixture.Dir(tiny), "--db", services.Database(t), "--data", services.Bucket(t), "--state", state)
	if left, _ := os.ReadDir(state); len(left) > 0 {
		t.Errorf("the server kept %v outside PostgreSQL and S3", left)
	}
}

// A server with no worker of its own answers from another's, and finishes a batch that a third began.
func TestServicesServersShareTheirWork(t *testing.T) {
	run := newJob(t, fixture.Dir(tiny), unseededLines(40)...)
	run.start(1).expect(0)
	flags := []string{"--db", services.Database(t), "--data", services.Bucket(t), "--model", run.model, "--lease-timeout=1h"}
	first := startServer(t, append(flags, "--no-worker")...)
	batch := first.createBatch(run.in, "/v1/completions")
	fixture.Must(t, first.Process.Kill())
	first.expect(-1)

	startServer(t, flags...).ready()
	front := startServer(t, append(flags, "--no-worker")...)
	front.expectSameStream()
	sameChoices(t, front.batchOutput(batch), run)
	if progress := parseSamples(t, front.text("GET /metrics", ""))["fleet_progress"]; progress == 0 {
		t.Error("a server without a worker would seem stalled")
	}
}
