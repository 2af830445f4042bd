//go:build cluster

package e2e

import (
	"regexp"
	"slices"
	"testing"

	"github.com/tidwall/gjson"
)

// The replica spans both nodes, and the slow rank is on the one without the lead.
func TestClusterSlurmHasAnEndpointForEachNode(t *testing.T) {
	t.Parallel()
	j, s := handlerJob(t, slices.Repeat([]string{"{}"}, 2000)...), newSlurm(t)
	p := s.srun("--nodes=2 --ntasks-per-node=2", "run", "--handler", "PAUSE0=1; "+pacedHandler, "-i", j.in, "-o", j.out, "--metrics-addr=:0")
	j.awaitResults(p, 4)
	var addresses []string
	announcement := regexp.MustCompile(`serving metrics: url=http://(\S+)/metrics`)
	waitFor(t, "both endpoints", func() bool { return len(announcement.FindAllString(p.log(), -1)) >= 2 })
	for _, m := range announcement.FindAllStringSubmatch(p.log(), -1) {
		if addresses = append(addresses, m[1]); gjson.Get(s.run(binary, "status", "--json", m[1]), "ranks.#").Int() != 2 {
			t.Errorf("%s does not cover two ranks", m[1])
		}
	}
	status := s.run(append([]string{binary, "status"}, addresses...)...)
	if !regexp.MustCompile(`\n0 +up .*straggler\n1 +up .*-\n2 +up .*-\n3 +up .*-$`).MatchString(status) {
		t.Errorf("want rank 0 of 4 marked\n%s", status)
	}
	s.run("scancel", "--user=root")
	waitFor(t, "the step to end", p.ended)
}
