package batchfile

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func shardOf(t testing.TB, o Options, index, count int) Options {
	t.Helper()
	must(t, o.Shard.Set(fmt.Sprintf("%d/%d", index, count)))
	return o
}

// runShards returns the digest of each shard's output.
func runShards(t *testing.T, o Options, count int) (shards [][]string) {
	t.Helper()
	for i := range count {
		part := shardOf(t, o, i, count)
		part.Output = filepath.Join(t.TempDir(), "out.jsonl")
		run(t, part, jobA, 1) // and resume
		run(t, part, jobA, all)
		equal(t, "what ran for a finished shard", len(run(t, part, jobA, all)), 0)
		shards = append(shards, digest(t, read(t, part.Output)))
	}
	return shards
}

func TestShardsTogetherAreTheWholeOutput(t *testing.T) {
	o := newJob(t, append(numbered(9), "", "{", "{", "[]", `{"custom_id":"r1"}`, `{"custom_id":"x",`, requestLine("r2", "again"), requestLine("r7", "again"))...)
	want := digest(t, unbroken(t, o, jobA))
	slices.Sort(want)
	for _, count := range []int{1, 3, 17} { // the last leaves some empty
		got := slices.Concat(runShards(t, o, count)...)
		slices.Sort(got)
		equal(t, fmt.Sprint("the lines of ", count, " shards"), got, want)
	}
}

func TestARequestKeepsItsShard(t *testing.T) {
	places := func(lines []string) map[string]int {
		shardByID := map[string]int{}
		for i, shard := range runShards(t, newJob(t, lines...), 3) {
			for _, l := range shard {
				shardByID[strings.Fields(l)[1]] = i
			}
		}
		return shardByID
	}
	before := places(numbered(6))
	// Outputs on disk depend on these.
	equal(t, "shards", before, map[string]int{"r0": 0, "r1": 1, "r2": 2, "r3": 1, "r4": 2, "r5": 1})

	lines := append(numbered(6)[1:], requests("r0=edited", "new")...)
	slices.Reverse(lines)
	after := places(lines)
	maps.DeleteFunc(after, func(id string, _ int) bool { return id == "new" })
	equal(t, "shards after moving, editing and adding lines", after, before)
}

func TestAnotherShardCannotResume(t *testing.T) {
	o := newJob(t, numbered(20)...)
	for _, most := range []int{2, all} {
		run(t, shardOf(t, o, 0, 2), jobA, most)
		wantRefusal(t, shardOf(t, o, 1, 2), jobA, `shard was "0/2" and is now "1/2"`)
		wantRefusal(t, shardOf(t, o, 0, 3), jobA, `shard was "0/2" and is now "0/3"`)
		wantRefusal(t, o, jobA, `shard was "0/2" and is now unset`)
	}
}

func TestBadShardsAreRefused(t *testing.T) {
	for _, text := range []string{"", "1", "1/", "/2", "2/2", "0/0", "-1/2", "0/-2", "1/2/3", " 1/2", "0.5/2", "0/99999999999"} {
		if new(Shard).Set(text) == nil {
			t.Errorf("%q was accepted", text)
		}
	}
}

func FuzzShard(f *testing.F) {
	f.Add("3/4")
	f.Fuzz(func(t *testing.T, text string) {
		var s, again Shard
		if s.Set(text) == nil && (s.index >= s.count || again.Set(s.String()) != nil || again != s) {
			t.Fatalf("%q gave %+v", text, s)
		}
	})
}
