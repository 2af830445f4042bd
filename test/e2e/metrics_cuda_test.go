//go:build cuda

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"lockstep/test/fixture"
)

func TestCUDAMetricsHaveTheGPUsReadings(t *testing.T) {
	j := endlessJob(t)
	p := j.onGPUs(1, "--max-num-seqs=4", "--metrics-addr=:0")
	e := awaitEndpoint(t, p)
	j.awaitResults(p, 1)
	waitFor(t, "the readings of the rank's GPU", func() bool {
		s := e.scrape()
		of := func(name string) float64 { return s[fmt.Sprintf(`gpu_%s{gpu=%q}`, name, gpuOfRank(s, 0))] }
		return of("memory_used_bytes") <= of("memory_capacity_bytes") &&
			min(of("memory_capacity_bytes"), of("power_watts"), of("temperature_celsius"), of("sm_clock_hertz")) > 0
	})
	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(75)
}

func gpuOfRank(s samples, rank int) (gpu string) {
	for series := range s {
		if uuid, found := strings.CutSuffix(series, fmt.Sprintf(`",rank="%d"}`, rank)); found && strings.HasPrefix(uuid, "rank_gpu_info") {
			_, gpu, _ = strings.Cut(uuid, `"`)
		}
	}
	return gpu
}

func TestStandinAnXidIsNamedWithTheRankOnItsGPU(t *testing.T) {
	standin(t)
	j, xid := endlessJob(t), filepath.Join(t.TempDir(), "xid")
	t.Setenv("LOCKSTEP_STANDIN_XID", xid)
	p := j.onGPUs(2, "--max-num-seqs=4", "--max-restarts=0", "--metrics-addr=:0")
	e := awaitEndpoint(t, p)
	j.awaitResults(p, 1)
	gpu := gpuOfRank(e.scrape(), 1)
	fixture.Must(t, os.WriteFile(xid, []byte("1 79\n"), 0o600))
	of := func(name string) string { return fmt.Sprintf(`gpu_%s{gpu=%q}`, name, gpu) }
	s := awaitSamples(t, e.scrape, samples{of("xid_errors_total"): 1, of("last_xid"): 79, of("power_watts"): 200, of("temperature_celsius"): 41})
	if s[`collective_bytes_total{op="all_reduce",rank="0"}`] == 0 {
		t.Errorf("NCCL's bytes are not counted: %v", s)
	}

	pid := p.ownRank(1)
	fixture.Must(t, syscall.Kill(pid, syscall.SIGKILL))
	p.expectBlame(1, pid)
	p.expect(1, "was killed by SIGKILL, after Xid 79 (the GPU has fallen off the bus) on "+gpu)
}

// The other rank waits for it within NCCL, where the host sees only a GPU that has not finished.
func TestStandinARankSlowedBySignalsIsBlamed(t *testing.T) {
	standin(t)
	slowRankZero(t, (*job).onGPUs)
}
