package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"lockstep/test/fixture"
)

// pacedHandler sleeps on each rank for $PAUSE0 or $PAUSE1 seconds, fails a subtask that
// says "fail", and keeps one that says "hold" for as long as the file $GATE exists.
const pacedHandler = `echo '{"type":"ready"}' >&4
while read -r line <&3; do
  eval "pause=\$PAUSE$RANK"; [ -z "$pause" ] || sleep "$pause"
  case $line in
  *'"hold"'*) while [ -e "$GATE" ]; do sleep 0.05; done; echo '{"type":"done"}' ;;
  *'"fail"'*) echo '{"type":"error","error":"as asked","invalid":true}' ;;
  *) echo '{"type":"done"}' ;;
  esac >&4
done`

// closeGate returns a $GATE, and a way to let it go on.
func closeGate(t *testing.T) (gate string, open func()) {
	gate = filepath.Join(t.TempDir(), "gate")
	fixture.Must(t, os.WriteFile(gate, nil, 0o600))
	return gate, func() { fixture.Must(t, os.Remove(gate)) }
}

// samples is a scrape, by the name and labels of each series, without the prefix.
type samples map[string]float64

func parseSamples(t *testing.T, text string) samples {
	t.Helper()
	s := samples{}
	for line := range strings.Lines(text) {
		if series, value, _ := strings.Cut(strings.TrimSpace(line), " "); series != "#" {
			n, err := strconv.ParseFloat(value, 64)
			fixture.Must(t, err)
			s[strings.TrimPrefix(series, "lockstep_")] = n
		}
	}
	return s
}

// readSamples reads a --metrics-file, in which every series must have the file's name as a label, and drops that.
func readSamples(t *testing.T, path string) samples {
	t.Helper()
	label, s := fmt.Sprintf("{file=%q", filepath.Base(path)), samples{}
	for series, n := range parseSamples(t, readText(t, path)) {
		if !strings.Contains(series, label) {
			t.Fatalf("%s would clash with another job's in the node exporter", series)
		}
		s[strings.NewReplacer(label+",", "{", label+"}", "").Replace(series)] = n
	}
	return s
}

// lacks lists how s differs from want.
func (s samples) lacks(want samples) (differences []string) {
	for series, n := range want {
		if got, found := s[series]; !found || got != n {
			differences = append(differences, fmt.Sprintf("%s is %v (present: %v), want %v", series, got, found, n))
		}
	}
	return differences
}

// awaitSamples waits for a scrape that has want.
func awaitSamples(t *testing.T, scrape func() samples, want samples) (s samples) {
	t.Helper()
	defer func() {
		if t.Failed() {
			t.Log(s.lacks(want))
		}
	}()
	waitFor(t, "the metrics", func() bool { s = scrape(); return s.lacks(want) == nil })
	return s
}

// holdup is the expression of the straggler alert, since the start.
func (s samples) holdup(rank int) (share, seconds float64) {
	of := func(name string) float64 { return s[fmt.Sprintf(`%s_seconds_total{rank="%d"}`, name, rank)] }
	seconds = of("rank_active")
	return (of("rank_busy") - of("rank_peer_busy")) / seconds, seconds
}

func httpGet(t *testing.T, url string) string {
	t.Helper()
	response, err := (&http.Client{Timeout: patience}).Get(url)
	fixture.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	fixture.Must(t, err)
	return string(body)
}

func readText(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	fixture.Must(t, err)
	return string(data)
}

// endpoint is the --metrics-addr of a host.
type endpoint struct {
	t       *testing.T
	address string
}

// awaitEndpoint waits until one of some processes announces it. A bare port must be on loopback.
func awaitEndpoint(t *testing.T, processes ...*process) (e endpoint) {
	t.Helper()
	announcement := regexp.MustCompile(`serving metrics: url=http://(127\.0\.0\.1:\d+)/metrics`)
	waitFor(t, "the metrics' address", func() bool {
		for _, p := range processes {
			if m := announcement.FindStringSubmatch(p.log()); m != nil {
				e = endpoint{t, m[1]}
			} else if p.ended() {
				t.Fatalf("the command has ended\n%s", p.log())
			}
		}
		return e.address != ""
	})
	return e
}

func (e endpoint) text() string { return httpGet(e.t, "http://"+e.address+"/metrics") }

func (e endpoint) scrape() samples { return parseSamples(e.t, e.text()) }

// awaitClearVerdicts waits until both ranks' holdups are far from the threshold, on the side wanted. The start of a job, or
// a busy machine, may blur them for a while. From then on it would take a stall of seconds to change a verdict.
func (e endpoint) awaitClearVerdicts(blamed ...int) {
	e.t.Helper()
	waitFor(e.t, fmt.Sprint("the metrics to blame only ", blamed), func() bool {
		time.Sleep(50 * time.Millisecond) // to spare the processor
		s := e.scrape()
		return !slices.ContainsFunc([]int{0, 1}, func(rank int) bool {
			share, seconds := s.holdup(rank)
			return seconds < 5 || slices.Contains(blamed, rank) && share < 0.7 || !slices.Contains(blamed, rank) && share > 0.1
		})
	})
}

// ownRank is the pid of a rank that is running, and not that of its handler.
func (p *process) ownRank(rank int) int {
	p.t.Helper()
	for pid, env := range p.family() {
		if command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.Contains(string(command), "\x00--metrics-addr") && slices.Contains(env, fmt.Sprint("RANK=", rank)) {
			return pid
		}
	}
	p.t.Fatalf("there is no rank %d\n%s", rank, p.log())
	return 0
}

// track is one rank in a timeline.
type track struct {
	name        string
	micros      map[string]int64 // in each phase
	first, last int64
}

func (k track) waits() int64 { return k.micros["collective_wait"] + k.micros["device_wait"] }

// readTimeline checks that no spans of a thread overlap, which Perfetto would not show, and that the ranks ran at the same time.
func readTimeline(t *testing.T, path string) (tracks [2]track) {
	t.Helper()
	var timeline struct {
		TraceEvents []struct {
			Ph, Name string
			PID, TID int
			TS, Dur  int64
			Args     struct{ Name string }
		}
	}
	fixture.Must(t, json.Unmarshal([]byte(readText(t, path)), &timeline))
	ends := map[int]int64{}
	for _, e := range timeline.TraceEvents {
		switch k := &tracks[e.PID-1]; {
		case e.Name == "process_name":
			*k = track{name: e.Args.Name, micros: map[string]int64{}}
		case e.Ph == "X" && e.TS < ends[e.TID]:
			t.Fatalf("%+v overlaps the span before it", e)
		case e.Ph == "X":
			if ends[e.TID] = e.TS + e.Dur; k.first == 0 {
				k.first = e.TS
			}
			k.micros[e.Name], k.last = k.micros[e.Name]+e.Dur, max(k.last, e.TS+e.Dur)
		}
	}
	if max(tracks[0].first, tracks[1].first) >= min(tracks[0].last, tracks[1].last) {
		t.Fatalf("the tracks are not on one clock: %+v", tracks)
	}
	return tracks
}

// stragglers is the ranks that a status marks, in its last table, which must have ranks 0 and 1 in the given column.
func stragglers(t *testing.T, status string, column int) (ranks []int) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(status), "\n")
	for rank, line := range lines[max(len(lines)-2, 0):] {
		if cells := strings.Fields(line); len(cells) <= column || cells[column] != strconv.Itoa(rank) {
			t.Fatalf("there is no row for rank %d\n%s", rank, status)
		} else if slices.Contains(cells, "straggler") {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}
