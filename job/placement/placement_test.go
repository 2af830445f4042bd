package placement

import (
	"fmt"
	"strings"
	"testing"

	"lockstep/internal/limits"
)

// resourcesOn puts ranks on hosts. Each word of a host is the GPUs that one rank sees, as letters, or "-".
func resourcesOn(hosts ...string) (resources []Resources) {
	for i, host := range hosts {
		first := len(resources)
		for sees := range strings.FieldsSeq(host) {
			s := Resources{Host: first, Hostname: fmt.Sprint("host", i), Claim: limits.Claim{Machine: fmt.Sprint(i), CPUs: []int{0, 1, 2, 3}, Rooms: map[string]int{"host": 120}}}
			for _, letter := range strings.Trim(sees, "-") {
				s.GPUs = append(s.GPUs, GPU{UUID: string(letter), Free: 100})
			}
			resources = append(resources, s)
		}
	}
	return resources
}

func TestEachRankGetsAGPUOfItsOwn(t *testing.T) {
	for _, c := range []struct {
		hosts       []string
		share       bool
		gpus, words string
	}{
		{[]string{"abc abc abc", "de de"}, false, "abcde", ""},
		{[]string{"a b", "c"}, false, "abc", ""},
		{[]string{"ab a"}, false, "ba", ""},
		{[]string{"ab cd"}, false, "ac", "2 of the 4 GPUs on host0 stay idle"},
		{[]string{"a", "bc"}, false, "ab", "1 of the 2 GPUs on host1 stay idle"},
		{[]string{"ab ab ab"}, false, "", "3 ranks on host0 need a GPU each, and have 2"},
		{[]string{"ab ab ab"}, true, "aba", ""},
	} {
		resources := resourcesOn(c.hosts...)
		l, notes, err := Divide(resources, c.share)
		gpus, words := "", strings.Join(notes, "")
		for r, part := range l {
			gpus += resources[r].GPUs[part.GPU].UUID
		}
		if err != nil {
			words = err.Error()
		}
		if gpus != c.gpus || !strings.HasPrefix(words, c.words) || c.words == "" && words != "" {
			t.Errorf("%v: got %q, %q", c, gpus, words)
		}
	}
}

func TestAGroupIsCrowdedOnlyByItsOwnRanks(t *testing.T) {
	for _, c := range []struct {
		host     string
		first, n int
		want     bool
	}{{"ab ab ab ab", 0, 4, true}, {"ab ab ab ab", 1, 3, true}, {"ab ab ab ab", 2, 2, false}, {"- -", 0, 2, false}} {
		l, _, err := Divide(resourcesOn(c.host), true)
		for _, part := range l.Group(c.first, c.n) {
			if err != nil || part.Crowded != c.want {
				t.Errorf("%+v: got %+v, %v", c, part, err)
			}
		}
	}
}

func TestGPUsThatNoTaskSeesAreIdleToo(t *testing.T) {
	resources := resourcesOn("a b")
	resources[0].Allotted = 4
	if _, notes, _ := Divide(resources, false); len(notes) != 1 || !strings.HasPrefix(notes[0], "2 of the 4") {
		t.Fatal(notes)
	}
}

func TestReplicaSize(t *testing.T) {
	for _, c := range []struct {
		name         string
		hosts        []string
		model, heads int
		want         int
	}{
		{"one host", []string{"- - - -"}, 10, 9, 4},
		{"even hosts", []string{"- -", "- -"}, 10, 9, 2},
		{"uneven hosts", []string{"- - - -", "- -"}, 10, 9, 2},
		{"hosts with no common divisor", []string{"- - -", "-"}, 10, 9, 1},
		{"a model that a host's ranks cannot each hold", []string{"- - -", "-"}, 70, 9, 2},
		{"a model larger than a host", []string{"- -", "- -"}, 200, 9, 4},
		{"more ranks than heads", []string{"- - - - - -"}, 10, 4, 3},
		{"a model for one GPU", []string{"a b c d"}, 100, 9, 1},
		{"for two", []string{"a b c d"}, 101, 9, 2},
		{"for three, of four", []string{"a b c d"}, 250, 9, 4},
		{"for two, on hosts of three", []string{"a b c", "d e f"}, 150, 9, 3},
		{"for more than there are", []string{"a b", "c d"}, 1000, 9, 4},
	} {
		resources := resourcesOn(c.hosts...)
		l, _, err := Divide(resources, false)
		need := Need{MostRanks: c.heads, Bytes: func(ranks int) int { return c.model / ranks }, Fewest: resources[0].GPUs != nil}
		if got := l.ReplicaSize(need); err != nil || got != c.want {
			t.Errorf("%s: got %d, %v; want %d", c.name, got, err, c.want)
		}
	}
}

func TestMIGInstancesAreNotShardedOver(t *testing.T) {
	for kind, want := range map[string]int{"GPU-": 2, "MIG-": 1} {
		l := Layout{{UUID: kind + "a", DeviceMemory: 100}, {UUID: kind + "b", DeviceMemory: 100}}
		if got := l.ReplicaSize(Need{MostRanks: 9, Bytes: func(ranks int) int { return 101 / ranks }, Fewest: true}); got != want {
			t.Errorf("%s: got %d, want %d", kind, got, want)
		}
	}
}
