package schedule

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func statefulScript(t *testing.T, sequences, snapshots int) script {
	return script{newRig(t, Limits{Sequences: sequences, Rows: 64, Groups: fullCache(99), Reserve: 50, Stateful: true, Snapshots: snapshots})}
}

func TestPromptsThatArriveTogetherForkFromASnapshot(t *testing.T) {
	s := statefulScript(t, 4, 1)
	s.add('a', 0, "1111 2222 30", 1)
	s.add('b', 0, "1111 2222 31", 1)
	s.add('c', 0, "4444 4", 1)
	s.expect(
		"a0-8 c0-5", // b cannot read what this pass writes
		"a8-10 b8-10",
	)
	s.ask("1111 2222 5", "a8-9")
}

func TestOthersPassAPromptThatAwaitsALaterSnapshot(t *testing.T) {
	s := statefulScript(t, 4, 2)
	s.add('a', 0, "1111 2222 0", 1)
	s.add('b', 0, "1111 2222 1", 1)
	s.add('c', 0, "1111 3", 1)
	s.add('d', 0, "4", 1)
	s.add('e', 0, "5", 1) // does not get the place of b
	s.expect("a0-4 d0-1", "a4-8 c4-5 e0-1", "a8-9 b8-9")
}

func TestAHitEndsAtASnapshot(t *testing.T) {
	s := statefulScript(t, 1, 2)
	s.ask("1111 2222 3333 0", "a0-13")
	s.ask("1111 2222 4444 0", "a0-8", "a8-13") // shows where prompts part ways
	s.ask("1111 2222 5555 0", "a8-13")
	s.ask("1111 2222 3333 1", "a8-12", "a12-13")
	s.ask("1111 2222 3333 2", "a12-13")
	s.ask("1111 6", "a0-4", "a4-5")
}

func TestAForetoldPrefixIsComputedOnce(t *testing.T) {
	s := statefulScript(t, 1, 1)
	request := plain(0, []int32{1, 1, 1, 1, 2, 2, 2, 2, 0}, 1)
	request.Prompts[0].Shared = 6
	s.Add('a', request)
	s.expect("a0-4", "a4-9")
	s.ask("1111 2233 0", "a4-9")
}

func TestWithoutSnapshotsNoPromptIsCutOrWaits(t *testing.T) {
	s := statefulScript(t, 2, 0)
	s.add('a', 0, "1111 0", 1)
	s.add('b', 0, "1111 1", 1)
	s.expect("a0-5 b0-5")
}

func TestAFollowerLeadsOnceItsLeaderIsAborted(t *testing.T) {
	s := statefulScript(t, 4, 2)
	s.add('a', 0, "1111 2222 0", 1)
	s.add('b', 0, "1111 2222 1", 1)
	s.add('c', 0, "1111 2222 2", 1)
	s.add('d', 0, "1111 3", 1)
	s.expect("a0-4")
	s.Abort('a')
	s.expect("d4-5 b4-8", "b8-9 c8-9")
}

func TestAPreemptedSequenceGoesBackToASnapshot(t *testing.T) {
	s := statefulScript(t, 1, 2)
	s.add('a', 0, "1111 2222 0", 3)
	s.add('b', 0, "1111 3", 1)
	s.expect("a0-4", "a4-9")
	s.add('c', 1, "4", 1)
	s.expect("c0-1", "a4-8", "a8-10", "a10-11", "b4-5")
}

func TestASnapshotThatAWaitingPromptNeedsIsEvictedLast(t *testing.T) {
	s := statefulScript(t, 1, 2)
	for _, page := range []string{"1111", "2222"} {
		s.ask(page+" 0", "a0-5")
		s.ask(page+" 0", "a0-4", "a4-5")
	}
	s.add('b', 0, "3333 0", 1)
	s.add('c', 0, "3333 1", 1)
	s.add('d', 0, "1111 1", 1)
	s.expect("b0-4", "b4-5", "c4-5", "d4-5")
	s.ask("2222 0", "a0-4", "a4-5")
}

// A job has one system prompt, some documents, some questions about each, and some samples of each answer.
func TestEachSharedPageOfAStatefulJobIsComputedOnce(t *testing.T) {
	for seed := range uint64(300) {
		rng := rand.New(rand.NewPCG(seed, 4))
		r := newRig(t, Limits{
			Sequences: 1 + rng.IntN(12), Rows: 1 + rng.IntN(60), Groups: fullCache(2000), Reserve: 1000,
			Stateful: true, Snapshots: 4 + rng.IntN(3), // one for each of the three levels, and one that a pass reads
		})
		// part is whole pages that start unlike their siblings.
		part := func(sibling int) []int32 {
			return append([]int32{int32(sibling)}, randomTokens(rng, (1+rng.IntN(3))*pageSize-1)...)
		}
		system := part(0)
		want, key := len(system), uint64(0)
		for d := range 1 + rng.IntN(6) {
			document := part(d)
			want += len(document)
			for q := range 1 + rng.IntN(4) {
				question, tail := part(q), randomTokens(rng, 1+rng.IntN(pageSize))
				request := plain(0, slices.Concat(system, document, question, tail), 1+rng.IntN(6))
				request.Samples = 1 + rng.IntN(4)
				want += len(question) + request.Samples*(len(tail)+request.Prompts[0].MaxTokens-1)
				r.Add(key, request)
				key++
			}
		}
		r.drain()
		if r.rows != want {
			t.Errorf("seed %d: computed %d rows with %+v, want %d", seed, r.rows, r.limits, want)
		}
	}
}

func TestSnapshotsDoNotFillTheMemory(t *testing.T) {
	const snapshots = 3
	s := statefulScript(t, 40, snapshots)
	rng := rand.New(rand.NewPCG(5, 5))
	for key := range uint64(50) {
		request := plain(0, randomTokens(rng, 9), 1)
		request.Samples = 2
		s.Add(key, request)
		s.drain()
	}
	// Two samples and the snapshot that they read are in use at once.
	if touched := len(s.cache.states.all); touched > snapshots+3 {
		t.Errorf("touched %d slots", touched)
	}
}
