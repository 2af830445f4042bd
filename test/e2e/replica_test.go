package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// shares is the number of requests that each replica answered, in the order of their ranks.
func (p *process) shares() (counts []int) {
	for _, match := range regexp.MustCompile(`replica: lead=\d+ requests=(\d+)`).FindAllStringSubmatch(p.log(), -1) {
		n, _ := strconv.Atoi(match[1])
		counts = append(counts, n)
	}
	return counts
}

// expectReplicas checks that n replicas have each answered something.
func (p *process) expectReplicas(n int) *process {
	p.t.Helper()
	if shares := p.shares(); len(shares) != n || slices.Min(shares) == 0 {
		p.t.Fatalf("the replicas answered %v requests, want some from each of %d\n%s", shares, n, p.log())
	}
	return p
}

func TestReplicasAnswerAsOneRankDoes(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 24)
	one := newJob(t, fixture.Dir(tiny), lines...)
	outputTokens := regexp.MustCompile(`and \S+ output tokens`).FindString(one.start(1).expect(0, "output tokens").log())
	for _, c := range []struct{ ranks, size int }{{2, 1}, {3, 1}, {4, 2}} {
		j := newJob(t, fixture.Dir(tiny), lines...)
		p := j.start(c.ranks, fmt.Sprint("--tensor-parallel-size=", c.size)).expect(0, "24 of 24", outputTokens).expectReplicas(c.ranks / c.size)
		if shares := p.shares(); slices.Min(shares) != slices.Max(shares) {
			t.Errorf("%+v: a small input was shared as %v", c, shares)
		}
		j.equals(one)
	}
}

func TestReplicasKeepPrefixesTogether(t *testing.T) {
	var lines [][]byte
	for i := range 16 {
		document := slices.Repeat([]int{100 + i/8}, 256)
		lines = append(lines, fixture.Line(fmt.Sprint(i), map[string]any{"prompt": append(document, i), "max_tokens": 1}))
	}
	// The owner's replica has one of the two documents, and computes it for only the first of its eight requests.
	newJob(t, fixture.Dir(tiny), lines...).start(2, "--tensor-parallel-size=1", "--max-num-batched-tokens=64", "--log-level=debug").
		expect(0, fmt.Sprint("cached_tokens=", 7*256))
}

func TestEveryRankExitsWithTheOwnersCode(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), append(sampledLines(fixture.Of(t, tiny), 5), []byte("not JSON"))...)
	for range 2 { // the second time there is nothing to run
		p := start(t, nil, slices.Concat([]string{"launch", "--nproc-per-node=4", "sh", "-c", `"$0" "$@"; echo $?`, binary, "run"}, j.flags("--tensor-parallel-size=2"))...)
		if got := p.expect(0).stdout.String(); got != "3\n3\n3\n3\n" {
			t.Fatalf("got %q\n%s", got, p.log())
		}
	}
}

func TestAKilledReplicaRestartsAlone(t *testing.T) {
	j := newOpenEnded(t)
	p := j.start(4, "--tensor-parallel-size=2", "--max-num-seqs=1")
	for victim := range 2 {
		p.awaitLoads(2 + victim)
		j.awaitResults(p, len(successes(j.partial()))+10)
		j.disturb(p, victim, syscall.SIGKILL)
	}
	p.awaitLoads(4)
	j.conclude(p).expectStarts(1).expectReplicas(2)
}

func TestAllRestartWithTheOwnersReplica(t *testing.T) {
	j := newOpenEnded(t)
	p := j.start(4, "--tensor-parallel-size=2", "--max-num-seqs=2")
	for round := range 2 {
		p.awaitLoads(2 + 2*round)
		j.disturb(p, 2+round, syscall.SIGKILL)
	}
	p.awaitLoads(6)
	j.conclude(p).expectStarts(3)
}

func TestASignalInterruptsAllReplicas(t *testing.T) {
	const launcher = -1
	for _, target := range []int{launcher, 0, 1, 3} {
		j := endlessJob(t)
		p := j.start(4, "--tensor-parallel-size=2", "--max-num-seqs=4")
		// One replica can answer many requests before the other has begun, but not one that was dealt to the other.
		p.awaitLoads(2)
		j.awaitFirst(p, len(j.partial())+32)
		pid := p.Process.Pid
		if target != launcher {
			pid = p.rank(target)
		}
		fixture.Must(t, syscall.Kill(pid, syscall.SIGTERM))
		if log := p.expect(75, "unfinished").expectStarts(1).expectReplicas(2).log(); strings.Contains(log, "ERROR") {
			t.Errorf("a signal to %d:\n%s", target, log)
		}
		// Requests are fetched in order, so each up to the last must have one line.
		results, last := j.partial(), 0
		for _, r := range results {
			if last = max(last, r.Lockstep.Line); r.Error != nil && r.Error.Code != "interrupted" {
				t.Fatalf("a signal to %d: %+v", target, r.Error)
			}
		}
		if len(results) != last || len(successes(results)) == last {
			t.Fatalf("a signal to %d left %d lines for the first %d requests\n%s", target, len(j.partial()), last, p.log())
		}
	}
}

// node is what one of a job's hosts does otherwise than the rest.
type node struct {
	ranks      int
	env, flags []string
}

// startNodes runs the job on several agents, which meet on loopback. The last has the owner.
func (j *job) startNodes(nodes ...node) (agents []*process) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	fixture.Must(j.t, err)
	fixture.Must(j.t, l.Close())
	for i, n := range nodes {
		agents = append(agents, start(j.t, n.env, slices.Concat([]string{"run",
			fmt.Sprint("--nnodes=", len(nodes)), fmt.Sprint("--node-rank=", i), fmt.Sprint("--nproc-per-node=", n.ranks), "--rdzv-endpoint", l.Addr().String(),
		}, j.flags(n.flags...))...))
	}
	return agents
}

func TestLayoutsOverTwoHosts(t *testing.T) {
	lines := sampledLines(fixture.Of(t, tiny), 12)
	one := newJob(t, fixture.Dir(tiny), lines...)
	one.start(1).expect(0)
	spanning := []string{"--tensor-parallel-size=3"}
	for want, nodes := range map[string][]node{
		"replicas=2 tensor_parallel_size=2": {{ranks: 2, flags: []string{"--model", fixture.Copy(t, tiny, "config.json", nil)}}, {ranks: 2}},
		"replicas=3 tensor_parallel_size=1": {{ranks: 2}, {ranks: 1}},
		"replicas=1 tensor_parallel_size=3": {{ranks: 1, flags: spanning}, {ranks: 2, flags: spanning}},
	} {
		j := newJob(t, fixture.Dir(tiny), lines...)
		agents := j.startNodes(nodes...)
		agents[1].expect(0, want)
		agents[0].expect(0)
		j.equals(one)
		for _, r := range j.results() {
			if !strings.Contains(string(r.Response.Body), strconv.Quote(j.model)) {
				t.Fatalf("%s: the model's name differs in %s", want, r.Response.Body)
			}
		}
	}
}

func TestHostsThatDifferAreRefused(t *testing.T) {
	j := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 2)...)
	j.start(1).expect(0)
	for phrase, flags := range map[string][]string{
		`--seed is "1" for rank 0`:  {"--seed=1"},
		"the digest of its weights": {"--model", withOneBitFlipped(t)},
		"does not exist":            {"--model", "./absent"},
	} {
		agents := j.startNodes(node{ranks: 1, flags: append(flags, "--overwrite")}, node{ranks: 1, flags: []string{"--overwrite"}})
		agents[1].expect(2, phrase)
		agents[0].expect(2)
	}
	if len(j.answers()) != 2 {
		t.Fatal("results were lost")
	}
}

func TestEachHostFetchesTheOwnersCommitOnce(t *testing.T) {
	commit := strings.Repeat("1", 40)
	var mu sync.Mutex
	downloads := map[string]int{}
	mux := http.NewServeMux()
	mux.HandleFunc("/{host}/acme/tiny/resolve/{revision}/{file}", func(w http.ResponseWriter, r *http.Request) {
		host, file := r.PathValue("host"), r.PathValue("file")
		data, err := os.ReadFile(filepath.Join(fixture.Dir(tiny), file))
		if err != nil {
			w.WriteHeader(http.StatusNotFound)
			return
		}
		if host == "guest" && r.PathValue("revision") != commit {
			t.Errorf("the guest asked for %s, which may have moved", r.URL)
		}
		if r.Method == http.MethodGet && file == "model.safetensors" && r.Header.Get("Range") == "" { // ranges fetch only the header
			mu.Lock()
			downloads[host]++
			mu.Unlock()
		}
		w.Header().Set("X-Repo-Commit", commit)
		w.Header().Set("Etag", fmt.Sprintf(`"%x"`, sha256.Sum256(data)))
		http.ServeContent(w, r, file, time.Time{}, bytes.NewReader(data))
	})
	hub := httptest.NewServer(mux)
	defer hub.Close()
	host := func(name string) node {
		return node{ranks: 2, env: []string{"HF_ENDPOINT=" + hub.URL + "/" + name, "HF_HOME=" + t.TempDir(), "HF_HUB_CACHE=", "HF_HUB_OFFLINE=", "HF_TOKEN="}}
	}
	for _, agent := range newJob(t, "acme/tiny", sampledLines(fixture.Of(t, tiny), 4)...).startNodes(host("guest"), host("owner")) {
		agent.expect(0)
	}
	mu.Lock()
	defer mu.Unlock()
	if !maps.Equal(downloads, map[string]int{"guest": 1, "owner": 1}) {
		t.Fatalf("the weights were downloaded %v times", downloads)
	}
}
