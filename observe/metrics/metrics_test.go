package metrics

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"lockstep/collective"
	"lockstep/device"
	"lockstep/observe/progress"
	"lockstep/rank"
	"lockstep/runner"
	"lockstep/runner/schedule"
	"lockstep/test/fixture"
)

func open(t testing.TB, o Options) *Host {
	o.Log = hclog.NewNullLogger()
	h, err := Open(o)
	fixture.Must(t, err)
	t.Cleanup(h.release)
	return h
}

func recorder(t testing.TB, h *Host, rank int) *Recorder {
	t.Setenv(variable, h.name)
	r, err := NewRecorder(rank)
	fixture.Must(t, err)
	return r
}

// instant is a group whose collectives take no time.
type instant struct{ collective.Group }

func (instant) Size() int                      { return 2 }
func (instant) AllGather(device.Tensor, []int) {}
func (instant) AllReduce(device.Tensor)        {}

// tick is all that a lead counts in one turn, with a timeline: a pass through 80 layers, and a whole request.
func tick(t testing.TB) func() {
	r := recorder(t, open(t, Options{Outlets: Outlets{Trace: filepath.Join(t.TempDir(), "trace")}}), 0)
	g, o := r.Meter(instant{collective.Single()}), r.Observe(collective.Single(), func() schedule.Stats { return schedule.Stats{} })
	busy, results, x := make([]uint32, 1), make([]runner.Result, 1), device.Tensor{Shape: device.Dense(device.F32, 1, 1)}
	return func() {
		o.Lap(rank.Broadcast)
		for range 2 * 80 {
			g.AllGather(x, nil)
			g.AllGather(x, nil)
			g.AllReduce(x)
		}
		o.Lap(rank.Compute)
		busy[0] = o.Busy()
		o.Ticked(busy)
		o.Lap(rank.Compute)

		for _, p := range [...]rank.Phase{rank.Fetch, rank.Prepare, rank.Report} {
			o.Spent(p, o.Now())
		}
		o.Fetched(1)
		o.Started()
		o.Ended(rank.Milestones{Fetched: o.Now(), Started: o.Now(), First: o.Now()}, nil)
		o.Reported(results)
	}
}

func TestATickAllocatesNothing(t *testing.T) {
	if n := testing.AllocsPerRun(1000, tick(t)); n != 0 {
		t.Errorf("a tick makes %v allocations", n)
	}
}

func BenchmarkTick(b *testing.B) {
	for turn := tick(b); b.Loop(); {
		turn()
	}
}

// The first attempt is killed after it has stored two results that it never counted.
func TestAFilesCountsAddUpThroughARestart(t *testing.T) {
	h := open(t, Options{})
	for _, s := range []progress.Snapshot{
		{Total: 20, Kept: 5, Done: 3, Failed: 2}, {Total: 20, Kept: 10}, {Total: 20, Kept: 10, Done: 7, Failed: 3},
	} {
		before := h.Report().Requests
		recorder(t, h, 0).Track(func() progress.Snapshot { return s })()
		for status, n := range h.Report().Requests {
			if n < before[status] {
				t.Errorf("%s fell from %d to %d", status, before[status], n)
			}
		}
	}
	if r := h.Report(); *r.Job != (Job{Requests: 20, Kept: 5}) || r.Requests["succeeded"] != 12 || r.Requests["failed"] != 3 {
		t.Errorf("got %+v and %v", r.Job, r.Requests)
	}
}

func TestOnlyAFailureIsARestartAndItReturnsWhatWasHeld(t *testing.T) {
	h := open(t, Options{})
	h.Started(0, 1, false)
	h.Ended(0)
	h.Started(0, 1, true)
	o := recorder(t, h, 0).Observe(collective.Single(), nil)
	o.Fetched(5)
	o.Started()
	h.Ended(0)
	h.Started(0, 1, false)
	if k := h.Report().Ranks[0]; k.Restarts != 1 || k.Lead.Returned != 5 || k.Lead.Running+k.Lead.Waiting != 0 {
		t.Errorf("got %d restarts and %+v", k.Restarts, k.Lead)
	}
}

func TestJudge(t *testing.T) {
	lead := func(replica int, ticks, tokens, results float64) Pace {
		return Pace{Active: 10, Busy: 10, Peers: 10, Replica: replica, Leads: true, Ticks: ticks, Tokens: tokens, Results: results}
	}
	for name, c := range map[string]struct {
		paces []Pace
		want  []int
	}{
		"twice as slow":        {[]Pace{{Active: 10, Busy: 5, Peers: 10}, {Active: 10, Busy: 10, Peers: 5}}, []int{1}},
		"uneven shards":        {[]Pace{{Active: 10, Busy: 7, Peers: 10}, {Active: 10, Busy: 10, Peers: 7}}, nil},
		"too soon to say":      {[]Pace{{Active: 1, Peers: 1}, {Active: 1, Busy: 1}}, nil},
		"idle":                 {[]Pace{{}, {Leads: true}}, nil},
		"a slow replica":       {[]Pace{lead(0, 20, 200, 1), lead(1, 100, 1000, 5)}, []int{0}},
		"prompts and decoding": {[]Pace{lead(0, 10, 9000, 0), lead(1, 100, 1000, 5)}, nil},
		"a slow handler":       {[]Pace{lead(0, 200, 0, 100), lead(1, 200, 0, 10)}, []int{1}},
		"a few long tasks":     {[]Pace{lead(0, 200, 0, 4), lead(1, 200, 0, 0)}, nil},
		"slowed by a follower": {[]Pace{{Active: 10, Busy: 10, Peers: 2}, {Active: 10, Busy: 2, Peers: 10, Leads: true, Ticks: 20, Tokens: 200}, lead(2, 100, 1000, 5)}, []int{0}},
	} {
		var got []int
		for i, v := range Judge(c.paces) {
			if v.Straggler {
				got = append(got, i)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: marked %v, want %v", name, got, c.want)
		}
	}
}

// scripted hands its callback to the test.
type scripted chan func(gpu, xid int, meaning string)

func (scripted) UUIDs() []string                                        { return []string{"GPU-a", "GPU-b"} }
func (scripted) Read(int) map[Reading]float64                           { return nil }
func (s scripted) Watch(_ context.Context, seen func(int, int, string)) { s <- seen }

func TestAnXidExplainsOnlyTheRankOnItsGPUAndIsCountedOnce(t *testing.T) {
	s := make(scripted)
	o := Options{Outlets: Outlets{Addr: "127.0.0.1:0"}, Neighbours: t.TempDir(), Sensors: func() Sensors { return s }}
	agents := []*Host{open(t, o), open(t, o)}
	for rank, gpu := range s.UUIDs() {
		agents[rank].Started(rank, 1, false)
		recorder(t, agents[rank], rank).Place(0, gpu)
	}
	for _, seen := range []func(int, int, string){<-s, <-s} {
		seen(1, 48, "bad memory")
	}
	if got := []string{agents[0].Ended(0), agents[1].Ended(1)}; !slices.Equal(got, []string{"", "Xid 48 (bad memory) on GPU-b"}) {
		t.Errorf("got %q", got)
	}
	if n := agents[0].ledger.claimGPU("GPU-b").xids.Load(); n != 1 {
		t.Errorf("counted %d errors", n)
	}
	time.Sleep(time.Millisecond) // so that a coarse clock moves
	if agents[1].Started(1, 1, false); agents[1].Ended(1) != "" {
		t.Error("the error explains the death of a later process too")
	}
}

func TestAFileThatCannotBeMadeIsRefusedAtTheStart(t *testing.T) {
	for _, path := range []string{"/proc/summary.json", filepath.Join(t.TempDir(), strings.Repeat("a", 300))} {
		if _, err := Open(Options{Outlets: Outlets{Summary: path}}); err == nil || !strings.Contains(err.Error(), "--summary "+path) {
			t.Errorf("%s: got %v", path, err)
		}
	}
}

func TestEachHostOfAJobHasItsOwnFiles(t *testing.T) {
	dir := t.TempDir()
	h := open(t, Options{Outlets: Outlets{File: dir + "/job.prom"}})
	h.Started(8, 2, false)
	fixture.Must(t, h.Close(0))
	host, err := os.Hostname()
	fixture.Must(t, err)
	if files, _ := filepath.Glob(dir + "/*"); !slices.Equal(files, []string{dir + "/job." + host + ".prom"}) {
		t.Errorf("got %v", files)
	}
}
