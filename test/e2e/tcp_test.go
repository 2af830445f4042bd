package e2e

import (
	"regexp"
	"testing"
)

func (p *process) expectPrinted(pattern string) {
	p.t.Helper()
	if !regexp.MustCompile(pattern).Match(p.expect(0).stdout.Bytes()) {
		p.t.Errorf("%v: want %s, got\n%s", p.Args[1:], pattern, &p.stdout)
	}
}

// The benchmark checks each result.
func TestBenchCollectiveOverTCP(t *testing.T) {
	start(t, nil, "bench", "collective", "--transport=tcp", "--nproc-per-node=3", "--bytes=1MiB", "--iters=2").
		expectPrinted(`^barrier 0 .*\nbroadcast .*\nallgather .*\nallreduce 1048576 [\d.]+\n$`)
}
