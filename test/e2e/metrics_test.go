package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/tidwall/gjson"

	"lockstep/test/fixture"
)

// Two tasks of srun share one endpoint, which keeps its counts when the rank that made them is killed.
func TestMetricsOfTasksAddUpThroughACrash(t *testing.T) {
	j, dir := handlerJob(t, `{}`, `{"do":"fail"}`, `{}`, `not JSON`, `{"do":"hold"}`, `{}`), t.TempDir()
	gate, open := closeGate(t)
	var tasks []*process
	for task := range 2 {
		env := strings.Fields(fmt.Sprintf("SLURM_JOB_ID=%d SLURM_STEP_ID=77 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=n1 "+
			"SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0 SLURM_PROCID=%d SLURM_LOCALID=%[2]d", os.Getpid(), task))
		tasks = append(tasks, start(t, append(env, "GATE="+gate), "run", "--handler", pacedHandler, "-i", j.in, "-o", j.out,
			"--metrics-addr", ":0", "--metrics-file", dir+"/job.prom", "--summary", dir+"/summary.json", "--trace", dir+"/trace.json"))
	}
	e := awaitEndpoint(t, tasks...)
	const succeeded, failed = `requests_total{rank="1",status="succeeded"}`, `requests_total{rank="1",status="failed"}`
	before := awaitSamples(t, e.scrape, samples{
		`rank_up{rank="0"}`: 1, `rank_up{rank="1"}`: 1, succeeded: 2, failed: 2, `requests_running{rank="1"}`: 1, `requests_waiting{rank="1"}`: 1,
		"job_requests": 6, "job_requests_remaining": 2,
	})

	fixture.Must(t, syscall.Kill(tasks[1].ownRank(1), syscall.SIGKILL))
	awaitSamples(t, func() samples {
		now := e.scrape()
		for series, was := range before {
			if name, _, _ := strings.Cut(series, "{"); (strings.HasSuffix(name, "_total") || strings.HasSuffix(name, "_count")) && now[series] < was {
				t.Fatalf("%s fell from %v to %v", series, was, now[series])
			}
		}
		before = now
		return now
	}, samples{`rank_restarts_total{rank="0"}`: 1, `rank_restarts_total{rank="1"}`: 1, `rank_up{rank="1"}`: 1, `requests_running{rank="1"}`: 1})
	open()
	if logs := tasks[0].expect(3).log() + tasks[1].expect(3).log(); strings.Count(logs, "serving metrics") != 1 {
		t.Errorf("want one endpoint\n%s", logs)
	}

	if wrong := readSamples(t, dir+"/job.prom").lacks(samples{
		succeeded: 4, failed: 2, `requests_running{rank="1"}`: 0, `requests_waiting{rank="1"}`: 0, "job_requests_remaining": 0,
		`rank_up{rank="0"}`: 0, `rank_up{rank="1"}`: 0, `request_duration_seconds_count{rank="1"}`: 4,
	}); wrong != nil {
		t.Error(wrong)
	}
	summary := gjson.Get(readText(t, dir+"/summary.json"), "[exit_code,job.requests,requests.succeeded,requests.failed,ranks.#.restarts]").Raw
	if summary != "[3,6,4,2,[1,1]]" {
		t.Errorf("the summary has %s", summary)
	}
	lead := readTimeline(t, dir+"/trace.json")[1]
	for _, phase := range []string{"fetch", "broadcast", "compute", "report"} {
		if lead.micros[phase] == 0 {
			t.Errorf("the timeline has no %s: %+v", phase, lead)
		}
	}
}

func TestTokenMetricsMatchTheResponses(t *testing.T) {
	j, file := newJob(t, fixture.Dir(tiny), sampledLines(fixture.Of(t, tiny), 24)...), filepath.Join(t.TempDir(), "job.prom")
	j.start(2, "--max-num-seqs=4", "--metrics-file", file).expect(0)
	want := samples{`kv_cache_usage_ratio{rank="1"}`: 0, `requests_running{rank="1"}`: 0, `request_first_token_seconds_count{rank="1"}`: 24}
	for _, r := range j.results() {
		for name, path := range map[string]string{"prompt": "prompt_tokens", "output": "completion_tokens", "cached": "prompt_tokens_details.cached_tokens"} {
			want[name+`_tokens_total{rank="1"}`] += gjson.GetBytes(r.Response.Body, "usage."+path).Float()
		}
	}
	got := readSamples(t, file)
	if wrong := got.lacks(want); wrong != nil || got[`collective_bytes_total{op="all_gather",rank="0"}`] == 0 {
		t.Error(wrong, got)
	}
}

// expectStragglers has the metrics, status and the timeline of a running job blame the same ranks. It interrupts the job, and then calls release.
func (j *job) expectStragglers(p *process, trace string, release func(), want ...int) {
	t := j.t
	t.Helper()
	e := awaitEndpoint(t, p)
	var blamed []int
	for rank, s := 0, e.scrape(); rank < 2; rank++ {
		if share, _ := s.holdup(rank); share > 0.4 {
			blamed = append(blamed, rank)
		}
	}
	if !slices.Equal(blamed, want) {
		t.Errorf("the metrics blame %v, want %v\n%s", blamed, want, e.text())
	}
	for _, target := range []string{j.out, e.address} {
		if status := start(t, nil, "status", target).expect(0).stdout.String(); !slices.Equal(stragglers(t, status, 0), want) {
			t.Errorf("status %s does not blame %v\n%s", target, want, status)
		}
	}
	fixture.Must(t, p.Process.Signal(syscall.SIGINT))
	release() // only now, since ticks at full speed would soon fill the timeline
	p.expect(75)
	tracks := readTimeline(t, trace)
	for rank, own := range tracks {
		slow, other := slices.Contains(want, rank), tracks[1-rank]
		if strings.Contains(own.name, "straggler") != slow || slow && other.waits() < 2*own.waits() {
			t.Errorf("the timeline does not blame %v: %+v", want, tracks)
		}
	}
}

func TestASlowHandlerIsBlamedAndAnEvenOneIsNot(t *testing.T) {
	mostlyWaits(t)
	for name, c := range map[string]struct {
		pauses []string
		blamed []int
	}{"follower": {[]string{"PAUSE0=1"}, []int{0}}, "lead": {[]string{"PAUSE1=1"}, []int{1}}, "even": {[]string{"PAUSE0=1", "PAUSE1=1"}, nil}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			j, trace := handlerJob(t, slices.Repeat([]string{"{}"}, 2000)...), filepath.Join(t.TempDir(), "trace.json")
			p := start(t, c.pauses, "run", "--handler", pacedHandler, "-i", j.in, "-o", j.out, "--nproc-per-node=2", "--metrics-addr=:0", "--trace", trace)
			e := awaitEndpoint(t, p)
			e.awaitClearVerdicts(c.blamed...)
			j.expectStragglers(p, trace, func() {}, c.blamed...)
		})
	}
}

// The signals also meet the rank in its waits, which must not pass for waits on the other.
func TestARankSlowedBySignalsIsBlamed(t *testing.T) {
	mostlyWaits(t)
	slowRankZero(t, (*job).start)
}

func slowRankZero(t *testing.T, start func(j *job, ranks int, flags ...string) *process) {
	j, trace := endlessJob(t), filepath.Join(t.TempDir(), "trace.json")
	p := start(j, 2, "--metrics-addr=:0", "--trace", trace, "--max-num-seqs=4")
	e := awaitEndpoint(t, p)
	j.awaitResults(p, 1)
	pid := p.ownRank(0)
	slowing, stop := context.WithCancel(t.Context())
	var signals sync.WaitGroup
	signals.Go(func() {
		for slowing.Err() == nil {
			_ = syscall.Kill(pid, syscall.SIGSTOP) // if it is gone, the test fails below
			time.Sleep(500 * time.Millisecond)
			_ = syscall.Kill(pid, syscall.SIGCONT)
			time.Sleep(10 * time.Millisecond)
		}
	})
	release := func() { stop(); signals.Wait() }
	defer release()
	e.awaitClearVerdicts(0)
	j.expectStragglers(p, trace, release, 0)
}

func TestStatusWatchesARunWithNoFlagsToItsEnd(t *testing.T) {
	j := handlerJob(t, `{}`, `{"do":"hold"}`, `{}`)
	gate, open := closeGate(t)
	start(t, nil, "status", j.out).expect(1, "no job is running")
	p := start(t, []string{"GATE=" + gate}, "run", "--handler", pacedHandler, "-i", j.in, "-o", j.out, "--nproc-per-node=2")
	j.awaitResults(p, 1)
	frames := filepath.Join(t.TempDir(), "frames")
	watch := startProgram(t, nil, "sh", "-c", `exec "$0" status --watch --interval 100ms "$1" >"$2"`, binary, j.out, frames)
	waitFor(t, "two frames", func() bool {
		data, _ := os.ReadFile(frames) // the shell may be yet to make it
		return strings.Count(string(data), "progress: 1/3 done, 0 failed, about ") >= 2 && strings.Contains(string(data), "requests/s")
	})
	open()
	p.expect(0)
	watch.expect(0, "the job has ended")
}

func TestLaunchCountsTheRestartsOfAnyProgram(t *testing.T) {
	dir := t.TempDir()
	p := start(t, nil, "launch", "--nproc-per-node=2", "--max-restarts=1", "--metrics-addr=:0", "--summary", dir+"/summary.json",
		"sh", "-c", `[ $RANK$TORCHELASTIC_RESTART_COUNT != 10 ] && exec sleep 600`)
	e := awaitEndpoint(t, p)
	awaitSamples(t, e.scrape, samples{`rank_up{rank="0"}`: 1, `rank_up{rank="1"}`: 1, `rank_restarts_total{rank="0"}`: 1, `rank_restarts_total{rank="1"}`: 1})

	j := handlerJob(t, `{}`)
	for phrase, flags := range map[string][]string{
		"address already in use":  {"--metrics-addr", e.address},
		"want :PORT":              {"--metrics-addr", "9400"},
		"give each its own file":  {"--summary", j.in},
		"cannot write in its":     {"--trace", dir + "/missing/trace.json"},
		"want a plain file":       {"--metrics-file", dir},
		"--output-file and --tra": {"--trace", filepath.Dir(j.out) + "/./out.jsonl"},
	} {
		j.handle(pacedHandler, flags...).expect(2, phrase)
	}

	fixture.Must(t, p.Process.Signal(syscall.SIGTERM))
	p.expect(143)
	if got := gjson.Get(readText(t, dir+"/summary.json"), "[exit_code,ranks.#.up]").Raw; got != "[143,[false,false]]" {
		t.Errorf("the summary has %s", got)
	}
}

func (s *service) scrape() samples { return parseSamples(s.t, s.text("GET /metrics", "")) }

// submit queues a task for the handler "paced".
func (s *service) submit(params string) (id string) {
	return strings.TrimSpace(s.output(0, "task", "submit", "--handler", "paced", params))
}

func TestAServersCountersAddUpAndItsStatusBlames(t *testing.T) {
	gate, open := closeGate(t)
	t.Setenv("GATE", gate)
	t.Setenv("PAUSE0", "1")
	s := startServer(t, "--handler", pacedHandler, "--capability=paced", "--nproc-per-node=2", "--prefetch=0").ready()
	for _, params := range []string{`{}`, `{"do":"fail"}`, `{}`, `{}`} {
		s.submit(params)
	}
	awaitSamples(t, s.scrape, samples{`requests_total{status="succeeded"}`: 3, `requests_total{status="failed"}`: 1})
	s.await("status to blame rank 0", func() bool {
		time.Sleep(200 * time.Millisecond) // it takes a heartbeat
		status := s.output(0, "status")
		return strings.Contains(status, "HOLDUP") && slices.Equal(stragglers(t, status, 1), []int{0})
	})

	running, queued := s.submit(`{"do":"hold"}`), s.submit(`{"do":"hold"}`)
	awaitSamples(t, s.scrape, samples{
		"requests_running": 1, "requests_waiting": 1, `leases{pipeline="",stage="run"}`: 1, `queue_depth{pipeline="",stage="run"}`: 1, `workers{state="busy"}`: 1,
	})
	s.output(0, "task", "cancel", queued, running)
	open()
	awaitSamples(t, s.scrape, samples{
		`requests_total{status="succeeded"}`: 3, `requests_total{status="failed"}`: 1, `requests_total{status="cancelled"}`: 2,
		"requests_running": 0, "requests_waiting": 0, `leases{pipeline="",stage="run"}`: 0, `queue_depth{pipeline="",stage="run"}`: 0,
		`stage_run_seconds_count{pipeline="",stage="run"}`: 4, `rank_up{rank="0"}`: 1, `rank_up{rank="1"}`: 1, `rank_restarts_total{rank="1"}`: 0,
	})

	s.key = "not-a-key-of-this-server"
	if status, answer := s.try("GET /metrics", ""); status != http.StatusUnauthorized {
		t.Errorf("with a wrong key: %d %s", status, answer)
	}
}

func TestAWorkersCountersAddUp(t *testing.T) {
	gate, open := closeGate(t)
	t.Setenv("GATE", gate)
	s := startServer(t)
	e := awaitEndpoint(t, s.worker("--handler", pacedHandler, "--capability=paced", "--nproc-per-node=2", "--metrics-addr=:0"))
	s.submit(`{}`)
	s.submit(`{"do":"fail"}`)
	held := s.submit(`{"do":"hold"}`)
	count := func(status string) string { return fmt.Sprintf(`requests_total{rank="1",status=%q}`, status) }
	awaitSamples(t, e.scrape, samples{count("succeeded"): 1, count("failed"): 1, `requests_running{rank="1"}`: 1})
	s.output(0, "task", "cancel", held)
	awaitSamples(t, e.scrape, samples{count("succeeded"): 1, count("failed"): 1, count("cancelled"): 1, `requests_running{rank="1"}`: 0, `requests_waiting{rank="1"}`: 0})
	open()
}
