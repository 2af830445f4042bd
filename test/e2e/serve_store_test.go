package e2e

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

func TestABatchWaitsForAWorkerWithItsSettings(t *testing.T) {
	j := newJob(t, fixture.Dir("llama-bf16"), unseededLines(5000)...) // which outlast the test
	s := startServer(t, "--no-worker", "--model", j.model)
	batch := s.createBatch(j.in, "/v1/completions")
	done := func() int64 { return s.call(batch, "").Get("request_counts.completed").Int() }
	work := func(flags ...string) *process {
		return s.worker(append(flags, "--model", j.model, "--nproc-per-node=1", "--max-num-seqs=1")...)
	}
	first := work("--seed=1", "--max-model-len=64")
	s.await("a first answer", func() bool { return done() > 0 })
	// This is what 0.1.0 pinned its batches to, by its own `status --json`.
	if got := s.call("GET /v1/status", "").Get("workers.0.fingerprint").Str; got != "781c5860585bf67a" {
		t.Errorf("the fingerprint is %s, so batches that 0.1.0 began would wait for ever", got)
	}
	fixture.Must(t, first.Process.Signal(syscall.SIGTERM))
	first.expect(75)
	before := done()

	work("--seed=2", "--max-model-len=48", "--name=other")
	const why = "it began with max-model-len 64, seed 1, and worker other has max-model-len 48, seed 2"
	s.awaitPhrase(why)
	s.call("POST /v1/completions", `{"prompt":"a","max_tokens":1}`) // so the worker has been looking for work
	if status := s.output(0, "status"); !strings.Contains(status, why) || done() != before {
		t.Fatalf("%d lines were done, and now %d are\n%s", before, done(), status)
	}
	work("--seed=1", "--max-model-len=64")
	s.await("the batch to go on", func() bool { return done() > before })
}

func TestAServerWithoutItsFoldersIsNotReady(t *testing.T) {
	for _, gone := range []string{"state", "data"} {
		t.Run(gone, func(t *testing.T) {
			dir := t.TempDir()
			s := startServer(t, "--state", filepath.Join(dir, "state"), "--data", filepath.Join(dir, "data")).ready()
			const task = `{"handler":"h","params":{}}`
			s.call("POST /v1/tasks", task)
			fixture.Must(t, os.RemoveAll(filepath.Join(dir, gone)))
			if status, answer := s.try("GET /readyz", ""); status != http.StatusServiceUnavailable {
				t.Errorf("/readyz gave %d %s", status, answer)
			}
			if status, answer := s.try("POST /v1/tasks", task); gone == "state" && status != http.StatusServiceUnavailable {
				t.Errorf("a task got %d %s", status, answer)
			}
			if lacks := parseSamples(t, s.text("GET /metrics", "")).lacks(samples{"store_up": 0}); lacks != nil {
				t.Error(lacks)
			}
			s.awaitPhrase("has been removed or replaced")
		})
	}
}
