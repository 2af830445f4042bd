//go:build cluster

package e2e

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// serveOn starts a server with no worker at a host's HOST:PORT.
func serveOn(h *host, address string) {
	h.t.Helper()
	p := h.start(serverEnv, binary, "serve", "--no-worker", "--allow-plain-http", "--listen", address, "--state", h.t.TempDir(), "--model", fixture.Dir(tiny))
	p.awaitPhrase("serving")
}

func TestClusterCutLinkBetweenAWorkersReplicas(t *testing.T) {
	t.Parallel()
	hosts, server := linkedHosts(t), addresses[0]+":8000"
	serveOn(hosts[0], server)
	var nodes [2]*process
	for i, h := range hosts {
		nodes[i] = h.start(serverEnv, binary, "worker", "--server=http://"+server, "--model", fixture.Dir(tiny), "--tensor-parallel-size=1",
			"--nnodes=2", fmt.Sprint("--node-rank=", i), "--rdzv-endpoint="+addresses[0])
	}
	for _, p := range nodes {
		p.awaitPhrase("ready for work")
	}
	for _, h := range hosts {
		h.unplug()
	}
	cut := time.Now()
	for i, p := range nodes {
		p.expectLoss(1-i, cut)
	}
}

func TestClusterSlurmWorkerFromSalloc(t *testing.T) {
	t.Parallel()
	const server = "127.0.0.1:8000"
	s := newSlurm(t)
	serveOn(s.host, server)
	log := t.TempDir() + "/log"
	worker := fmt.Sprintf("srun lockstep worker --server=http://%s --model=%s --tensor-parallel-size=2 --idle-exit=1ms 2>%s", server, fixture.Dir(tiny), log)
	s.atTerminal(append([]string{"SHELL=" + program(t, worker)}, serverEnv...), "salloc -N2 -n2")
	if text := s.run("cat", log); strings.Count(text, "model loaded") != 1 {
		t.Errorf("the tasks did not form one replica\n%s", text)
	}
}
