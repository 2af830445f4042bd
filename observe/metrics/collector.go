package metrics

import (
	"net/http"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// Sink takes the samples of one scrape.
type Sink struct {
	to     chan<- prometheus.Metric
	labels prometheus.Labels
}

// With returns a Sink whose samples have one more label.
func (s Sink) With(name, value string) Sink {
	labels := prometheus.Labels{name: strings.ToValidUTF8(value, "?")}
	for name, value := range s.labels {
		labels[name] = value
	}
	return Sink{s.to, labels}
}

// Put adds a sample of the metric lockstep_NAME, which is a counter if that ends in _total and otherwise a gauge.
func (s Sink) Put(name, help string, value float64) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	s.to <- prometheus.MustNewConstMetric(prometheus.NewDesc("lockstep_"+name, help, nil, s.labels), kind, value)
}

// Requests adds the samples that ranks and servers both have. finished may be nil.
func (s Sink) Requests(finished map[string]int64, running, waiting int64) {
	for status, n := range finished {
		s.With("status", status).Put("requests_total", "Requests that have ended.", float64(n))
	}
	s.Put("requests_running", "Requests that are running.", float64(running))
	s.Put("requests_waiting", "Requests that are held, and have yet to run.", float64(waiting))
}

// Collector makes its samples when it is scraped.
type Collector func(Sink)

// Describe sends nothing, since which metrics there are depends on the job.
func (Collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (c Collector) Collect(to chan<- prometheus.Metric) { c(Sink{to: to}) }

func newRegistry(collectors ...prometheus.Collector) *prometheus.Registry {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors...)
	return registry
}

// Handler answers scrapes.
func Handler(collectors ...prometheus.Collector) http.Handler {
	return promhttp.HandlerFor(newRegistry(collectors...), promhttp.HandlerOpts{MaxRequestsInFlight: 16})
}

// Collect adds the host's samples. A server counts requests itself, so it leaves out those that Sink.Requests adds.
func (r Report) Collect(s Sink, requests bool) {
	if r.Job != nil {
		s.Put("job_requests", "Requests in the input.", float64(r.Job.Requests))
		s.Put("job_requests_remaining", "Requests of the input that have no result.", float64(r.Job.Remaining))
	}
	for _, k := range r.Ranks {
		s, up := s.With("rank", strconv.Itoa(k.Rank)), 0.0
		if k.Up {
			up = 1
		}
		s.Put("rank_up", "Whether the rank's process exists.", up)
		s.Put("rank_restarts_total", "Starts of the rank after a failure.", float64(k.Restarts))
		if k.GPU != "" {
			s.With("gpu", k.GPU).Put("rank_gpu_info", "The GPU that the rank uses.", 1)
		}
		if k.Loop != nil {
			k.collect(s)
		}
		if k.Lead != nil {
			if k.Lead.collect(s); requests {
				s.Requests(k.Lead.Requests, k.Lead.Running, k.Lead.Waiting)
			}
		}
	}
	for _, g := range r.GPUs {
		s := s.With("gpu", g.UUID)
		for _, reading := range readings {
			if v, known := g.Readings[reading.name]; known {
				s.Put("gpu_"+reading.name, reading.help, v)
			}
		}
		s.Put("gpu_xid_errors_total", "Xid errors since the job started.", float64(g.Xids))
		s.Put("gpu_last_xid", "Code of the last Xid error, or 0.", float64(g.LastXid))
	}
}

func (l *Loop) collect(s Sink) {
	s.Put("ticks_total", "Turns of the rank loop.", float64(l.Ticks))
	for phase, seconds := range l.Phases {
		s.With("phase", phase).Put("phase_seconds_total", "Time in each phase.", seconds)
	}
	s.Put("rank_active_seconds_total", "Time in which there was work.", l.active())
	s.Put("rank_busy_seconds_total", "Time at work, without waits for its GPU or for other ranks.", l.busy())
	s.Put("rank_peer_busy_seconds_total", "Mean busy time of the other ranks of its replica, or its own if there are none.", l.PeerSeconds)
	for op, n := range l.CollectiveBytes {
		s.With("op", op).Put("collective_bytes_total", "Size of the tensors and messages given to collectives.", float64(n))
	}
	s.Put("collective_seconds_total", "Time in collectives, waits included.", l.CollectiveSeconds)
	s.Put("collective_wait_seconds_total", "Time waiting for other ranks or the network, while there was work.", l.wait())
}

func (l *Lead) collect(s Sink) {
	s.Put("replica_results_total", "Requests that the replica has finished, however they ended.", float64(l.Results))
	s.Put("requests_returned_total", "Requests handed back unfinished, after a signal or the failure of a rank.", float64(l.Returned))
	s.Put("prompt_tokens_total", "Prompt tokens, cached ones included.", float64(l.PromptTokens))
	s.Put("cached_tokens_total", "Prompt tokens that were found in the prefix cache.", float64(l.CachedTokens))
	s.Put("output_tokens_total", "Tokens generated.", float64(l.OutputTokens))
	s.Put("preemptions_total", "Sequences that lost their place, and had to wait again.", float64(l.Preemptions))
	for reason, n := range l.FinishReasons {
		s.With("reason", reason).Put("finish_reasons_total", "A model's answers, by why they ended; length if any choice was cut short.", float64(n))
	}
	if l.KVUsage != nil {
		s.Put("kv_cache_usage_ratio", "Share of the KV cache that running sequences hold.", *l.KVUsage)
	}
	for _, latency := range latencies {
		desc := prometheus.NewDesc("lockstep_request_"+latency.name+"_seconds", "Time of a successful request "+latency.help+".", nil, s.labels)
		h := l.Latencies[latency.name]
		s.to <- prometheus.MustNewConstHistogram(desc, h.Count, h.sum, h.buckets)
	}
}
