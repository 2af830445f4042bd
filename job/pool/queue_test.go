package pool

import (
	"fmt"
	"slices"
	"testing"

	"lockstep/runner"
)

// simulate runs subtasks with those keys on workers that each finish speeds[i] of their
// oldest per round, reading ahead as a pool does. It returns the subtasks that each ran, and the rounds.
func simulate(keys []uint64, slots int, speeds ...int) (ran [][]int, rounds int) {
	q := newQueue(len(speeds))
	for range speeds {
		q.workers = append(q.workers, new(newWorkerLoad(slots, 2*slots)))
	}
	ran = make([][]int, len(speeds))
	for next := 0; next < len(keys) || len(q.tickets) > 0; rounds++ {
		for ; next < len(keys) && q.waiting.Len() < max(fewestAhead, 2*slots*len(speeds)); next++ {
			q.add(runner.Subtask{ID: fmt.Sprint(next), Priority: next}, keys[next])
		}
		q.scarce = next == len(keys)
		q.deal()
		for i, w := range q.workers {
			for _, t := range q.heldBy(w)[:min(speeds[i], w.Held)] {
				ran[i] = append(ran[i], t.Priority)
				q.remove(t, runner.Result{})
			}
		}
	}
	return ran, rounds
}

func TestASmallInputIsDealtEvenly(t *testing.T) {
	for _, key := range []uint64{0, 7} {
		ran, _ := simulate(slices.Repeat([]uint64{key}, 10), 128, 128, 128, 128)
		if len(ran[0]) != 4 || len(ran[1]) != 3 || len(ran[2]) != 3 {
			t.Errorf("with the key %d: %v", key, ran)
		}
	}
}

func TestAShareIsLeftForAWorkerThatIsLate(t *testing.T) {
	q, w := newQueue(2), new(newWorkerLoad(128, 256))
	q.workers = []*workerLoad{w}
	for i := range 10 {
		q.add(runner.Subtask{ID: fmt.Sprint(i)}, 0)
	}
	if q.deal(); w.Held != 5 {
		t.Fatalf("it holds %d of 10", w.Held)
	}
}

func TestUnevenWorkersEndTogether(t *testing.T) {
	const total, slots = 4000, 32
	ran, rounds := simulate(make([]uint64, total), slots, 1, 4)
	// The slow worker may be left with what it runs at once, and not with a backlog too.
	if ideal := total / 5; rounds > ideal+slots || len(ran[1]) < 3*len(ran[0]) {
		t.Fatalf("%d rounds, where %d is ideal; the workers ran %d and %d", rounds, ideal, len(ran[0]), len(ran[1]))
	}
}

func TestPrefixGroupsStayTogether(t *testing.T) {
	const groups, size = 120, 10
	for name, key := range map[string]func(i int) int{
		"sorted":      func(i int) int { return i / size },
		"interleaved": func(i int) int { return i%5 + i/(5*size)*5 },
	} {
		keys := make([]uint64, groups*size)
		for i := range keys {
			keys[i] = uint64(1 + key(i))
		}
		ran, rounds := simulate(keys, 8, 2, 2, 2)
		prefills := 0
		for _, subtasks := range ran {
			seen := map[uint64]bool{}
			for _, i := range subtasks {
				seen[keys[i]] = true
			}
			prefills += len(seen)
		}
		// Only the last groups may be split, so that no worker idles.
		if prefills > groups+6 || rounds > len(keys)/6+2 {
			t.Errorf("%s: %d prefills for %d groups, in %d rounds", name, prefills, groups, rounds)
		}
	}
}
