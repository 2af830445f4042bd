package metrics

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"lockstep/internal/spin"
	"lockstep/rank"
	"lockstep/text/openai"
)

const (
	succeeded = iota
	failed
	cancelled
)

var (
	statuses      = [...]string{"succeeded", "failed", "cancelled"}
	finishReasons = [...]string{openai.FinishStop, openai.FinishLength}
	latencies     = [...]struct{ name, help string }{
		{"queue", "from its fetch until it began to run"},
		{"first_token", "from its fetch to its first output"},
		{"prefill", "from its start to its first output"},
		{"decode", "from its first output to its last"},
		{"duration", "from its fetch to its last output"},
	}
)

// Report is a host's figures at one moment, each counted from the start of the command.
type Report struct {
	Host     string    `json:"host"`
	Started  time.Time `json:"started"`
	Seconds  float64   `json:"seconds"`
	ExitCode *int      `json:"exit_code,omitempty"` // once it has ended
	Job      *Job      `json:"job,omitempty"`       // on the host of a run's last rank
	Work               // of all the ranks
	Ranks    []Rank    `json:"ranks"`
	GPUs     []GPU     `json:"gpus,omitempty"`
}

// Job is the progress of a file.
type Job struct {
	Requests  int64 `json:"requests"`
	Kept      int64 `json:"kept"` // from an earlier command
	Remaining int64 `json:"remaining"`
}

// Work counts what leads have done.
type Work struct {
	Requests      map[string]int64 `json:"requests,omitempty"`       // by status
	FinishReasons map[string]int64 `json:"finish_reasons,omitempty"` // of a model's successes; "length" if any choice has it
	PromptTokens  int64            `json:"prompt_tokens"`
	CachedTokens  int64            `json:"cached_tokens"`
	OutputTokens  int64            `json:"output_tokens"`
	Preemptions   int64            `json:"preemptions"`
}

// Rank is one rank through all its restarts.
type Rank struct {
	Rank     int    `json:"rank"`
	Up       bool   `json:"up"`
	Restarts int64  `json:"restarts"`
	GPU      string `json:"gpu,omitempty"`
	Verdict
	*Loop       // nil until it has joined a replica, which other programs never do
	Lead  *Lead `json:"lead,omitempty"`
}

// Loop is how a rank has spent its time.
type Loop struct {
	Replica           int                `json:"replica"` // its first rank
	Ticks             int64              `json:"ticks"`
	Phases            map[string]float64 `json:"phase_seconds"`
	PeerSeconds       float64            `json:"peer_busy_seconds"` // the mean of the others in its replica, or its own if it is alone
	CollectiveSeconds float64            `json:"collective_seconds"`
	CollectiveBytes   map[string]int64   `json:"collective_bytes"`
}

func (l *Loop) busy() float64 {
	return l.Phases[rank.Broadcast.String()] + l.Phases[rank.Compute.String()]
}
func (l *Loop) wait() float64 { return l.Phases[rank.Wait.String()] }

// active is the time in which there was work.
func (l *Loop) active() float64 { return l.busy() + l.Phases[rank.Device.String()] + l.wait() }

// Lead is the requests of a rank that leads a replica, or owns a file.
type Lead struct {
	Work
	Results   int64              `json:"results"`  // that this replica reported
	Returned  int64              `json:"returned"` // unfinished, to run again
	Running   int64              `json:"running"`
	Waiting   int64              `json:"waiting"`
	KVUsage   *float64           `json:"kv_cache_usage,omitempty"`
	Latencies map[string]Latency `json:"latency"`
}

// Latency describes the times of successful requests.
type Latency struct {
	Count uint64  `json:"count"`
	Mean  float64 `json:"mean_seconds"`
	Max   float64 `json:"max_seconds"`

	sum     float64
	buckets map[float64]uint64 // cumulative
}

func seconds(ns *atomic.Int64) float64 { return time.Duration(ns.Load()).Seconds() }

func (l *ledger) report() Report {
	opened := l.opened.Load()
	r := Report{Started: time.Unix(0, l.boot.Load()+opened), Seconds: (spin.Now() - time.Duration(opened)).Seconds(), Ranks: []Rank{}, GPUs: l.readGPUs()}
	r.Host, _ = os.Hostname() // it is only a caption
	for i, rank := range l.claimed {
		p := &l.pages[i]
		if p.owns.Load() {
			r.Job = &Job{Requests: p.total.Load(), Kept: p.kept.Load(), Remaining: p.remaining.Load()}
		}
		k := Rank{Rank: rank, Up: p.up.Load(), Restarts: max(p.starts.Load()-1, 0), GPU: p.gpu.load(), Loop: p.loop(), Lead: p.lead()}
		if r.Ranks = append(r.Ranks, k); k.Lead != nil {
			r.add(k.Lead.Work)
		}
	}
	r.sort()
	r.Judge(nil)
	return r
}

func (r *Report) sort() {
	slices.SortFunc(r.Ranks, func(a, b Rank) int { return cmp.Compare(a.Rank, b.Rank) })
}

// Merge adds another host of the same job. The verdicts are then for Judge to renew.
func (r *Report) Merge(host Report) error {
	if r.Started.IsZero() {
		*r = host
		return nil
	}
	for _, k := range host.Ranks {
		if slices.ContainsFunc(r.Ranks, func(own Rank) bool { return own.Rank == k.Rank }) {
			return fmt.Errorf("two of these hosts have a rank %d; name each host of one job once", k.Rank)
		}
	}
	r.Host, r.Job, r.Ranks, r.GPUs = r.Host+" "+host.Host, cmp.Or(r.Job, host.Job), append(r.Ranks, host.Ranks...), append(r.GPUs, host.GPUs...)
	r.add(host.Work)
	r.sort()
	return nil
}

// LoopSeconds is how long the ranks have run, without the time to load.
func (r Report) LoopSeconds() (longest float64) {
	for _, k := range r.Ranks {
		if k.Loop != nil {
			longest = max(longest, k.active()+k.Phases[rank.Idle.String()])
		}
	}
	return longest
}

func (w *Work) add(more Work) {
	w.Requests = addCounts(w.Requests, more.Requests)
	w.FinishReasons = addCounts(w.FinishReasons, more.FinishReasons)
	w.PromptTokens += more.PromptTokens
	w.CachedTokens += more.CachedTokens
	w.OutputTokens += more.OutputTokens
	w.Preemptions += more.Preemptions
}

func addCounts(sum, more map[string]int64) map[string]int64 {
	for name, n := range more {
		if sum == nil {
			sum = map[string]int64{}
		}
		sum[name] += n
	}
	return sum
}

func (p *page) loop() *Loop {
	if p.replica.Load() == 0 {
		return nil
	}
	l := &Loop{Replica: int(p.replica.Load()) - 1, Ticks: p.ticks.Load(), PeerSeconds: seconds(&p.peers), Phases: map[string]float64{}, CollectiveBytes: map[string]int64{}}
	for phase := range rank.Phases {
		if phase <= rank.Wait || p.leads.Load() {
			l.Phases[phase.String()] = seconds(&p.phases[phase])
		}
	}
	for op, name := range operations {
		l.CollectiveBytes[name] = p.bytes[op].Load()
	}
	l.CollectiveSeconds = l.wait() + seconds(&p.moving)
	return l
}

func (p *page) lead() *Lead {
	if !p.leads.Load() && !p.counts.Load() {
		return nil
	}
	l := &Lead{
		Work:    Work{PromptTokens: p.prompt.Load(), CachedTokens: p.cached.Load(), OutputTokens: p.output.Load(), Preemptions: p.preemptions.Load()},
		Results: p.results.Load(), Returned: p.returned.Load(), Running: max(p.running.Load(), 0), Latencies: map[string]Latency{},
	}
	l.Waiting = max(p.held.Load()-l.Running, 0)
	if p.counts.Load() {
		l.Requests = map[string]int64{}
		for status, name := range statuses {
			l.Requests[name] = p.requests[status].Load()
		}
	}
	if p.counts.Load() && p.hasCache.Load() {
		l.FinishReasons = map[string]int64{}
		for reason, name := range finishReasons {
			l.FinishReasons[name] = p.finishes[reason].Load()
		}
	}
	if p.hasCache.Load() {
		l.KVUsage = new(float64(p.pagesInUse.Load()) / float64(max(p.pages.Load(), 1)))
	}
	for i, latency := range latencies {
		l.Latencies[latency.name] = p.latencies[i].read()
	}
	return l
}

func (h *histogram) read() Latency {
	l := Latency{sum: float64(h.sum.Load()) / 1e6, Max: float64(h.most.Load()) / 1e6, buckets: map[float64]uint64{}}
	for i := range h.counts {
		if l.Count += uint64(h.counts[i].Load()); i < len(Buckets) {
			l.buckets[Buckets[i]] = l.Count
		}
	}
	l.Mean = l.sum / float64(max(l.Count, 1))
	return l
}
